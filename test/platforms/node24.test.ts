import { join } from "node:path";
import test from "ava";
import { finished, freePort, MAIN, spawnProgram, tempDir } from "../support/process.ts";
import { EXEC, fileWith } from "../support/real-host.ts";
import { fakeMachine } from "../support/sysfs.ts";
import { fetchPlatform } from "./platform.ts";

test("on Node 24, a server, an agent and the commands work, and print no warning", async (t) => {
  const node = join(await fetchPlatform("node24"), "bin/node");
  t.regex((await finished(spawnProgram(node, ["--version"]))).stdout, /^v24\./);
  const dataDir = tempDir();
  const start = (...words) =>
    spawnProgram(node, [MAIN, ...words], { env: { ...fakeMachine().env, MUSTER_DATA_DIR: dataDir } });
  const devices = [{ name: "board", driver: "simulated" }];
  const config = fileWith(JSON.stringify({ devices, actions: [EXEC, { name: "reserve", builtin: "reserve" }] }));
  const up = start("up", "--config", config, "--port", `${await freePort()}`, "--http-port", `${await freePort()}`);
  t.teardown(() => up.stop());
  await up.waitFor("is online");

  const image = fileWith("firmware\n");
  // The second round runs from the code that the first has compiled.
  for (const _ of [1, 2]) {
    const cat = ["--file", `image=${image}`, "--", "sh", "-c", 'cat "$MUSTER_FILE_IMAGE"'];
    t.like(await finished(start("run", "exec", "--device", "board", ...cat)), { code: 0, stdout: "firmware\n" });
    t.like(await finished(start("reserve", "board", "--", "true")), { code: 0 });
    t.like(await finished(start("devices", "list")), { code: 0, stderr: "" });
  }
  t.is(await up.stop(), 0);
  t.notRegex(up.output(), /Warning|"bug"/);
});
