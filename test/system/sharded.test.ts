import { dirname, join } from "node:path";
import test from "ava";
import { freePort, runMuster, spawnProgram, tempDir } from "../support/process.ts";
import { startReplicaSet } from "../support/replica-set.ts";

test("a server refuses a sharded cluster, with the reason", async (t) => {
  const config = await startReplicaSet({ args: ["--configsvr"] });
  t.teardown(config.stop);
  const port = await freePort();
  const place = ["--bind_ip", "127.0.0.1", "--port", `${port}`, "--nounixsocket"];
  const mongos = spawnProgram(join(dirname(config.program), "mongos"), [
    ...place,
    "--configdb",
    `test/127.0.0.1:${config.members[0].port}`,
  ]);
  t.teardown(() => mongos.stop("SIGKILL"));
  await mongos.waitFor("Waiting for connections");

  const flags = ["--data-dir", tempDir(), "--port", "0", "--http-port", "0"];
  const { code, stderr } = await runMuster(["server", ...flags, "--mongodb-uri", `mongodb://127.0.0.1:${port}/muster`]);
  t.is(code, 1);
  t.regex(stderr, /This is a sharded cluster.*Use a replica set/);
});
