import test from "ava";
import { runMuster, spawnMuster, tempDir } from "../../support/process.ts";
import { startServer } from "../../support/server.ts";

test("a second server on one database is refused until the first has gone", async (t) => {
  const first = await startServer();
  t.teardown(() => first.dispose());
  const args = ["server", "--data-dir", tempDir(), "--port", "0", "--http-port", "0", "--mongodb-uri", first.mongoUri];

  const refused = await runMuster(args);
  t.is(refused.code, 1);
  t.regex(refused.stderr, /Another Muster server.* is using the database test_.*no change streams.*use a replica set/);
  t.deepEqual((await first.admin.request("hosts/list", {})).items, []);

  await first.stop("SIGKILL");
  const second = spawnMuster(args);
  t.teardown(() => second.stop());
  t.true(await second.waitFor("is ready"));
});
