import test from "ava";
import { parseJoinString } from "../../../schemas/protocol/join-string.ts";
import { asKey, newKey, newSession, post } from "../../support/callers.ts";
import { startMongoRelay } from "../../support/mongo-relay.ts";
import { spawnMuster, tempDir, until } from "../../support/process.ts";
import { asHost, deviceOf, hostOf, hostWithDevice, ready, watching } from "../../support/raw-client.ts";
import { labOn } from "../../support/raw-host.ts";
import { startReplicaSet } from "../../support/replica-set.ts";
import { startPair, startServer } from "../../support/server.ts";
import { relayedSiblingOf, siblingOf } from "./support.ts";

const mongo = await startReplicaSet();
const one = await startServer({ mongoUri: mongo.uri });
const other = await startServer({ sibling: one });
test.after.always(() => Promise.all([one.dispose(), other.dispose()]).then(mongo.stop));

test("a dead server's hosts show offline until they reappear elsewhere", async (t) => {
  const killed = await siblingOf(t, one);
  const host = await hostWithDevice(killed);
  await killed.stop("SIGKILL");
  await until(async () => !(await hostOf(one, host)).online && !(await deviceOf(one, host.device_id)).online);
  await (await asHost(other, host)).call("heartbeat", ready(host.device_id));
  t.true((await deviceOf(one, host.device_id)).online);
});

test("a frozen server is taken for dead, and on its return has the hosts that stayed but not those that left", async (t) => {
  const frozen = await siblingOf(t, one);
  const [staying, leaving] = await Promise.all([hostWithDevice(frozen), hostWithDevice(frozen)]);
  await staying.link.subscribe(`${staying.link.scope}event`);
  const listed = async () => (await one.admin.request("server/info", {})).urls.includes(frozen.url);
  await until(listed);

  frozen.process.child.kill("SIGSTOP");
  await until(async () => !(await listed()) && !(await deviceOf(one, staying.device_id)).online);
  await (await asHost(other, leaving)).call("heartbeat", ready(leaving.device_id));
  frozen.process.child.kill("SIGCONT");

  await leaving.link.closed;
  await until(() => staying.link.messages.some(({ body }) => body.type === "probe"));
  await until(async () => (await staying.link.ask("heartbeat", ready(staying.device_id))).ok);
  await until(listed);
  for (const host of [staying, leaving]) {
    t.like(await hostOf(one, host), { online: true, conflict: null });
    t.true((await deviceOf(one, host.device_id)).online);
  }
});

/** Resolves once a server's change stream has brought it all that is stored by now. */
async function streamReaches(server) {
  const key = await newKey(one, "viewer");
  const link = await asKey(server, key);
  await one.admin.request("keys/revoke", { key_id: key.key_id });
  await link.closed;
}

test("a logout is answered, though its own server hears of it from the change stream first", async (t) => {
  const { relay, server } = await relayedSiblingOf(t, one);
  const session = await newSession(server, await newKey(one, "viewer"));
  const deleted = () => until(async () => !(await one.db.collection("logins").findOne({ _id: session.key_id })));
  relay.delayDeletionReplies((name) => name === "logins" && deleted().then(() => streamReaches(server)));
  t.true((await post(server, session, "dashboard/logout")).ok);
});

for (const [collection, operation] of [
  ["hosts", "hosts/drain"],
  ["devices", "devices/quarantine"],
]) {
  test(`a task that follows ${operation} does not overtake it on a server that is slow to read`, async (t) => {
    const { relay, server } = await relayedSiblingOf(t, one);
    const lab = labOn(t, server);
    const host = await lab.host();
    const claim = host.claim(300_000);
    const watcher = await watching(server, "tasks/+");
    let release: () => void;
    const released = new Promise<void>((resolve) => (release = resolve));
    relay.delayReads((name) => name === collection && released);
    await one.admin.request(operation, { host_id: host.host_id, device_id: host.ids[0] });
    const task = await one.admin.request("tasks/submit", { action: lab.action, selector: "" });

    await streamReaches(server);
    // A write takes long enough for any read of the task to end.
    await server.admin.request("tokens/create", {});
    release();

    await until(() => watcher.messages.some(({ body }) => body.task_id === task.task_id));
    await host.claim();
    t.is(await claim, null);
    t.like(await lab.get(task), { state: "queued", revision: 1 });
  });
}

test("a pair stands in for one server, with hosts and controllers really apart", async (t) => {
  const pair = await startPair({ mongoUri: `${mongo.uri}_pair` });
  t.teardown(() => pair.dispose());
  const info = await until(() => pair.admin.request("server/info", {}).then((each) => each.servers[1] && each));
  t.deepEqual(parseJoinString(info.join).urls, [pair.url]);
  t.is(pair.admin.url, pair.controllerUrl);
  t.not(pair.controllerUrl, pair.url);
});

// It runs alone, since the first server must start before the second gives up on a read.
test.serial("of two servers that start together with CAs of their own, only one serves", async (t) => {
  const mongoUri = `${mongo.uri}_race`;
  const relay = await startMongoRelay(mongoUri);
  t.teardown(relay.close);
  // The first is kept unlisted until the second reads the tasks, which is after it has looked for other servers.
  const first = await startServer({ mongoUri });
  t.teardown(() => first.dispose());
  const listed = first.db.collection("servers");
  first.process.child.kill("SIGSTOP");
  await listed.deleteMany({});
  relay.delayReads((name) => name === "tasks" && first.process.child.kill("SIGCONT") && until(() => listed.findOne()));
  const place = ["--data-dir", tempDir(), "--port", "0", "--http-port", "0"];
  const second = spawnMuster(["server", ...place, "--mongodb-uri", `${relay.uri}?directConnection=true`]);
  t.teardown(() => second.stop());
  await second.waitFor(/another CA|is ready/);
  t.regex(second.stderr(), /another CA/);
  t.is(await second.exited, 1);
  t.is(await listed.countDocuments(), 1);
});
