import test from "ava";
import { FailoverMonitor } from "../../../client/transport/failover-monitor.ts";
import { asKey, newKey } from "../../support/callers.ts";
import { until } from "../../support/process.ts";
import { asHost, connack, enrollHost, hostWithDevice, ready, watching } from "../../support/raw-client.ts";
import { http, labOn } from "../../support/raw-host.ts";
import { newLab } from "../../support/real-host.ts";
import { startReplicaSet } from "../../support/replica-set.ts";
import { startServer } from "../../support/server.ts";
import { controllerOf, joinedOnlyBy, relayedSiblingOf, serverUrlOf, untilAllListed } from "./support.ts";

const mongo = await startReplicaSet();
const healthy = await startServer({ mongoUri: mongo.uri });
test.after.always(() => healthy.dispose().then(mongo.stop));

const refusalOf = (link, fields) => until(async () => (await link.ask("heartbeat", fields)).error);

/** How many searches a failover monitor needs to find the healthy server, when the one that is cut off comes first. */
async function searchesToSkip(cutOff, probes) {
  let searches = 0;
  let chosen: string;
  const connection = { open: true, failure: "silent", closed: new Promise(() => {}), request: async () => {} };
  connection.abandon = () => (connection.open = false);
  const servers = {
    several: true,
    besides: () => ++searches && [cutOff.url, healthy.url],
    prefer: (url) => (chosen = url),
  };
  connection.ca = healthy.ca;
  new FailoverMonitor(connection, servers, probes);
  connection.onFailure();
  await until(() => !connection.open);
  return chosen === healthy.url && searches;
}

// A frozen link resumes the change stream where it was. One that stays down until the driver gives up leaves a gap.
for (const [fault, outage] of [
  ["freeze", "a pause"],
  ["stop", "a gap"],
]) {
  test(`a server keeps its connections through ${outage} in its change stream, and gives revoked clients nothing`, async (t) => {
    const { relay, server } = await relayedSiblingOf(t, healthy);
    const lab = labOn(t, server);
    const [revoked, unaffected, key] = await Promise.all([lab.host(), lab.host(), newKey(healthy, "viewer")]);
    const [eavesdropper, watcher] = await Promise.all([asKey(server, key), watching(server, "hosts/+")]);
    await eavesdropper.subscribe("muster/v1/fleet/hosts/+", "muster/v1/fleet/synced");
    await until(() => eavesdropper.messages.some(({ topic }) => topic.endsWith("synced")));
    const claim = revoked.link.ask("claim", { device_id: revoked.ids[0], wait_ms: 60_000 });

    // The tests of this file share a fleet, so the eavesdropper may rightly have seen another's label.
    const secret = `secret-${fault}`;
    relay[fault]();
    await healthy.admin.request("hosts/label", { host_id: unaffected.host_id, set: { note: "early" } });
    await healthy.admin.request("hosts/revoke", { host_id: revoked.host_id });
    await healthy.admin.request("keys/revoke", { key_id: key.key_id });
    await healthy.admin.request("hosts/label", { host_id: unaffected.host_id, set: { note: secret } });
    const { task_id } = await healthy.admin.request("tasks/submit", { action: lab.action, selector: "" });

    t.like(await refusalOf(unaffected.link, ready(...unaffected.ids)), { code: "unavailable", try_elsewhere: true });
    t.like(await claim, { error: { code: "unavailable" } });
    t.is(await connack(asHost(server, revoked)), 3);
    t.is((await http(server, "GET", "/readyz")).status, 503);
    t.is((await http(server, "POST", "/v1/hosts/list")).status, 503);
    t.true(revoked.link.client.connected && eavesdropper.client.connected);
    if (fault === "stop") await server.process.waitFor("MongoDB is not answering");

    relay.resume();
    await Promise.all([revoked.link.closed, eavesdropper.closed]);
    await until(() => watcher.messages.some(({ body }) => body.labels?.note === secret));
    t.false(JSON.stringify(eavesdropper.messages).includes(secret));
    // An eviction that was under way can still mark the host offline. Like an agent, it goes on reporting.
    const assignment = await until(async () => {
      await unaffected.link.call("heartbeat", ready(...unaffected.ids));
      return unaffected.claim(2000);
    });
    t.is(assignment.task_id, task_id);
  });
}

test("an agent and a controller leave a server that is cut off, for one that they have only learnt of", async (t) => {
  const { relay, server } = await relayedSiblingOf(t, healthy);
  await untilAllListed(healthy, server);
  const lab = await newLab(t, joinedOnlyBy(server, healthy));
  const controller = await controllerOf(t, server);
  const watch = controller.watch(["hosts"]);
  while ((await watch.next()).value.kind !== "synced");
  t.is(await serverUrlOf(healthy, lab.hostId), server.url);

  relay.stop();
  await until(async () => (await serverUrlOf(healthy, lab.hostId)) === healthy.url);
  t.like(await lab.sh("echo moved"), { state: "succeeded", stdout: "moved\n" });
  t.falsy((await controller.request("hosts/get", { host_id: lab.hostId })).conflict);
  t.is(controller.url, healthy.url);
  const { host_id } = await enrollHost(healthy);
  for await (const { entity } of watch) if (entity?.host_id === host_id) break;
  // A controller's first search skips another server that is cut off, and a host's second search does.
  t.deepEqual(await Promise.all([searchesToSkip(server, 2), searchesToSkip(server, 1)]), [1, 2]);
});

test("nobody gives up a connection while the whole database is away", async (t) => {
  const place = { ...healthy, mongoUri: `${mongo.uri}_away` };
  const sides = await Promise.all([relayedSiblingOf(t, place), relayedSiblingOf(t, place)]);
  const [{ server }, { server: other }] = sides;
  await untilAllListed(server, other);
  const [lab, rawHost] = await Promise.all([newLab(t, server), hostWithDevice(server)]);
  const db = healthy.db.client.db(server.db.databaseName);
  const logins = async () => (await db.collection("hosts").findOne({ _id: lab.hostId })).connection;
  const before = await logins();

  for (const { relay } of sides) relay.freeze();
  await refusalOf(rawHost.link, ready(rawHost.device_id));
  // This fails only after several searches for another server, which the agent makes at the same time.
  await t.throwsAsync(server.admin.request("hosts/list", {}), { code: "unavailable" });
  t.is(server.admin.url, server.url);
  t.is(lab.agent.output().includes("keeps trying"), false);
  t.is(await logins(), before);
});
