import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { finished, spawnProgram, tempDir } from "../../support/process.ts";

// Needs util-linux's prlimit. A limit on file size cuts a write short, as a full disk does.
test("a write that is cut short fails, and leaves the old file and nothing else", async (t) => {
  const folder = tempDir();
  const path = join(folder, "state.json");
  writeFileSync(path, "old");
  const script = `
    process.on("SIGXFSZ", () => {});
    const { writeDurably } = await import("${new URL("../../../system/durable-file.ts", import.meta.url)}");
    await writeDurably(process.argv[1], "x".repeat(500)).catch((error) => console.log(error.code));`;
  const node = [process.execPath, "--import=tsx", "--input-type=module", "--eval", script, path];
  const limited = spawnProgram("prlimit", ["--fsize=100", ...node], { env: { TSX_DISABLE_CACHE: "1" } });
  t.is((await finished(limited)).stdout, "EFBIG\n");
  t.is(readFileSync(path, "utf8"), "old");
  t.deepEqual(readdirSync(folder), ["state.json"]);
});
