import { dirname, join } from "node:path";
import test from "ava";
import { freePort, runMuster, spawnProgram, tempDir } from "../../support/process.ts";
import { startReplicaSet } from "../../support/replica-set.ts";

test("a server and a restore refuse a sharded cluster, with the reason", async (t) => {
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

  const backup = join(import.meta.dirname, "../../fixtures/stored/format-1/fleet.backup");
  for (const command of [
    ["server", "--port", "0", "--http-port", "0"],
    ["restore", backup],
  ]) {
    const flags = ["--data-dir", tempDir(), "--mongodb-uri", `mongodb://127.0.0.1:${port}/muster`];
    const { code, stderr } = await runMuster([...command, ...flags]);
    t.is(code, 1);
    t.regex(stderr, /This is a sharded cluster.*Use a replica set/);
  }
});
