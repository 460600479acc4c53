import test from "ava";
import { FailoverMonitor } from "../../../client/transport/failover-monitor.ts";
import { asKey, newKey } from "../../support/callers.ts";
import { until } from "../../support/process.ts";
import { asHost, connack, enrollHost, hostWithDevice, ready, watching } from "../../support/raw-client.ts";
import { http, labOn } from "../../support/raw-host.ts";
import { newLab } from "../../support/real-host.ts";
import { startReplicaSet } from "../../support/replica-set.ts";
import { startServer } from "../../support/server.ts";
import { acquainted, controllerOf, joinedOnlyBy, relayedSiblingOf, whereIs } from "./support.ts";

const mongo = await startReplicaSet();
const sound = await startServer({ mongoUri: mongo.uri });
test.after.always(() => sound.dispose().then(mongo.stop));

const refusalOf = (link, fields) => until(async () => (await link.ask("heartbeat", fields)).error);

/** How many looks it takes a lookout to find the sound server, when the one that is cut off comes first. */
async function looksToPass(cutOff, probes) {
  let looks = 0;
  let chosen: string;
  const connection = { open: true, failure: "silent", closed: new Promise(() => {}), request: async () => {} };
  connection.abandon = () => (connection.open = false);
  const servers = { several: true, besides: () => ++looks && [cutOff.url, sound.url], prefer: (url) => (chosen = url) };
  new FailoverMonitor(connection, servers, sound.ca, probes);
  connection.onFailure();
  await until(() => !connection.open);
  return chosen === sound.url && looks;
}

// A frozen link resumes the change stream where it was. One that stays down until the driver gives up leaves a gap.
for (const [fault, outage] of [
  ["freeze", "a pause"],
  ["stop", "a gap"],
]) {
  test(`a server keeps its connections through ${outage} in its news, and gives the revoked nothing`, async (t) => {
    const { relay, server } = await relayedSiblingOf(t, sound);
    const lab = labOn(t, server);
    const [doomed, innocent, key] = await Promise.all([lab.host(), lab.host(), newKey(sound, "viewer")]);
    const [spy, watcher] = await Promise.all([asKey(server, key), watching(server, "hosts/+")]);
    await spy.subscribe("muster/v1/fleet/hosts/+", "muster/v1/fleet/synced");
    await until(() => spy.messages.some(({ topic }) => topic.endsWith("synced")));
    const claim = doomed.link.ask("claim", { device_id: doomed.ids[0], wait_ms: 60_000 });

    // The tests of this file share a fleet, so the spy may rightly have seen another's label.
    const secret = `secret-${fault}`;
    relay[fault]();
    await sound.admin.request("hosts/label", { host_id: innocent.host_id, set: { news: "early" } });
    await sound.admin.request("hosts/revoke", { host_id: doomed.host_id });
    await sound.admin.request("keys/revoke", { key_id: key.key_id });
    await sound.admin.request("hosts/label", { host_id: innocent.host_id, set: { news: secret } });
    const { task_id } = await sound.admin.request("tasks/submit", { action: lab.action, selector: "" });

    t.like(await refusalOf(innocent.link, ready(...innocent.ids)), { code: "unavailable", try_elsewhere: true });
    t.like(await claim, { error: { code: "unavailable" } });
    t.is(await connack(asHost(server, doomed)), 3);
    t.is((await http(server, "GET", "/readyz")).status, 503);
    t.is((await http(server, "POST", "/v1/hosts/list")).status, 503);
    t.true(doomed.link.client.connected && spy.client.connected);
    if (fault === "stop") await server.process.waitFor("MongoDB is not answering");

    relay.resume();
    await Promise.all([doomed.link.closed, spy.closed]);
    await until(() => watcher.messages.some(({ body }) => body.labels?.news === secret));
    t.false(JSON.stringify(spy.messages).includes(secret));
    await innocent.link.call("heartbeat", ready(...innocent.ids));
    t.is((await innocent.claim(60_000)).task_id, task_id);
  });
}

test("an agent and a controller leave a server that is cut off, for one that they have only learnt of", async (t) => {
  const { relay, server } = await relayedSiblingOf(t, sound);
  await acquainted(sound, server);
  const lab = await newLab(t, joinedOnlyBy(server, sound));
  const controller = await controllerOf(t, server);
  const watch = controller.watch(["hosts"]);
  while ((await watch.next()).value.kind !== "synced");
  t.is(await whereIs(sound, lab.hostId), server.url);

  relay.stop();
  await until(async () => (await whereIs(sound, lab.hostId)) === sound.url);
  t.like(await lab.sh("echo moved"), { state: "succeeded", stdout: "moved\n" });
  t.falsy((await controller.request("hosts/get", { host_id: lab.hostId })).conflict);
  t.is(controller.url, sound.url);
  const { host_id } = await enrollHost(sound);
  for await (const { entity } of watch) if (entity?.host_id === host_id) break;
  // A controller's look goes past a server that is cut off too, and a host's next look does.
  t.deepEqual(await Promise.all([looksToPass(server, 2), looksToPass(server, 1)]), [1, 2]);
});

test("nobody gives up a connection while the whole database is away", async (t) => {
  const place = { ...sound, mongoUri: `${mongo.uri}_away` };
  const sides = await Promise.all([relayedSiblingOf(t, place), relayedSiblingOf(t, place)]);
  const [{ server }, { server: other }] = sides;
  await acquainted(server, other);
  const [lab, bystander] = await Promise.all([newLab(t, server), hostWithDevice(server)]);
  const db = sound.db.client.db(server.db.databaseName);
  const logins = async () => (await db.collection("hosts").findOne({ _id: lab.hostId })).connection;
  const before = await logins();

  for (const { relay } of sides) relay.freeze();
  await refusalOf(bystander.link, ready(bystander.device_id));
  // This fails only after several looks for another server, which the agent makes at the same time.
  await t.throwsAsync(server.admin.request("hosts/list", {}), { code: "unavailable" });
  t.is(server.admin.url, server.url);
  t.is(lab.agent.output().includes("keeps trying"), false);
  t.is(await logins(), before);
});
