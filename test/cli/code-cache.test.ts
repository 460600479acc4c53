import * as fs from "node:fs";
import { join } from "node:path";
import test from "ava";
import { finished, spawnMuster, tempDir } from "../support/process.ts";

test("a cache of compiled code is used again, and a damaged one is replaced", async (t) => {
  const env = { XDG_CACHE_HOME: tempDir() };
  const run = async () => t.like(await finished(spawnMuster(["completion", "bash"], { env })), { code: 0, stderr: "" });
  await run();
  const folder = join(env.XDG_CACHE_HOME, "muster/code");
  const path = join(folder, fs.readdirSync(folder)[0]);
  const [whole, { ino }] = [fs.readFileSync(path), fs.statSync(path)];
  await run();
  t.is(fs.statSync(path).ino, ino);

  for (const damaged of [Buffer.alloc(0), whole.subarray(0, 1000), Buffer.from(whole).fill(7, 5000, 9000)]) {
    fs.writeFileSync(path, damaged);
    await run();
    t.false(fs.readFileSync(path).equals(damaged));
  }
});
