import { copyFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { rawStream } from "../../support/consoles.ts";
import { runMuster, tempDir, until } from "../../support/process.ts";
import { newLab } from "../../support/real-host.ts";
import { startReplicaSet } from "../../support/replica-set.ts";
import { startServer } from "../../support/server.ts";
import { serverUrlOf } from "../cluster/support.ts";
import { authoritiesIn, dependents, fingerprintsIn, hasNewCa, QUICK_HEARTBEATS, verifyAt } from "./support.ts";

const mongo = await startReplicaSet({ members: 1 });
const first = await startServer({ mongoUri: mongo.uri, args: QUICK_HEARTBEATS });
const second = await startServer({ sibling: first, args: QUICK_HEARTBEATS });
const servers = [first, second];
test.after.always(() => Promise.all(servers.map((server) => server.dispose())).then(mongo.stop));

const ask = ({ admin }, operation) => admin.request(operation, {}, { retryMs: 60_000 });
const allHold = (...fingerprints) =>
  until(() => servers.every(({ dataDir }) => fingerprintsIn(dataDir).join() === fingerprints.join()));

async function retireOnceAllHaveIt(server) {
  await until(async () => (await ask(server, "ca/status")).servers_behind.length === 0);
  await ask(server, "ca/retire");
}

test.serial("two servers that rotate at once make one CA, and pass consoles to each other throughout", async (t) => {
  const lab = await newLab(t, first);
  const hostsUrl = await serverUrlOf(first, lab.hostId);
  const far = servers.find(({ url }) => url !== hostsUrl);
  const board = await far.admin.reserve({ device_id: lab.deviceId });
  async function openConsoleFromAfar(viewer) {
    const { key_id, secret } = far.admin.profile;
    const open = { type: "console", viewer, offset: 0 };
    const { socket, messages } = await rawStream(far, { key_id, secret, task_id: board.id, open });
    await until(() => messages.length > 0);
    t.not(messages[0].type, "end");
    socket.close();
  }

  const [old] = authoritiesIn(first.dataDir);
  const results = await Promise.all(servers.map((server) => ask(server, "ca/rotate")));
  t.is(results.filter(({ started }) => started).length, 1);
  await allHold(old.fingerprint, results[0].fingerprint);
  for (const { url } of servers) await verifyAt(url, old.certificate);
  await hasNewCa(first, lab.hostId);
  await until(async () => Object.keys(await dependents(first, "keys")).length === 0);
  await openConsoleFromAfar("during");

  await retireOnceAllHaveIt(second);
  await allHold(results[0].fingerprint);
  for (const { url } of servers) await t.throwsAsync(verifyAt(url, old.certificate), { name: "WrongServer" });
  await openConsoleFromAfar("after");
  await board.release();
});

test.serial("a server that was down catches up, unless it missed the retirement too", async (t) => {
  const stale = tempDir();
  copyFileSync(join(second.dataDir, "ca-key.pem"), join(stale, "ca-key.pem"));
  const [old] = fingerprintsIn(stale);
  await second.stop("SIGKILL");
  const { fingerprint } = await ask(first, "ca/rotate");
  await first.stop("SIGKILL");
  await second.start();
  await first.start();
  await allHold(old, fingerprint);

  await first.admin.request("ca/retire", { force: true }, { retryMs: 60_000 });
  await allHold(fingerprint);
  const { code, stderr } = await runMuster(["server", "--data-dir", stale, "--mongodb-uri", first.mongoUri]);
  t.is(code, 1);
  t.regex(stderr, /has been retired.*ca-key\.pem/);
});
