import test from "ava";
import { CarriedChanges } from "../../../control-plane/cluster/carried-changes.ts";
import { ChangeFeed } from "../../../control-plane/cluster/change-feed.ts";
import { Database } from "../../../control-plane/storage/database.ts";
import { EntityStore } from "../../../control-plane/storage/entity-store.ts";
import { newId } from "../../../control-plane/storage/ids.ts";
import { limits } from "../../../schemas/limits.ts";
import { until } from "../../support/process.ts";
import { asHost, hostWithDevice, ready, watching } from "../../support/raw-client.ts";
import { labOn, leaseOf } from "../../support/raw-host.ts";
import { startReplicaSet } from "../../support/replica-set.ts";
import { startServer } from "../../support/server.ts";
import { anotherDatabase } from "../../support/stored.ts";
import { untilAllListed } from "./support.ts";

const mongo = await startReplicaSet();
const one = await startServer({ mongoUri: mongo.uri });
const other = await startServer({ sibling: one });
await untilAllListed(one, other);
test.after.always(() => Promise.all([one.dispose(), other.dispose()]).then(mongo.stop));

/** How many servers sent MongoDB a command of this kind that names one of the ids, while `work` ran. */
async function serversThatSent(op, work) {
  await one.db.command({ profile: 2 });
  const ids = await work();
  // The other server has dealt with every earlier change once it knows of this one.
  const { task_id } = await one.admin.request("tasks/submit", { action: "marker", selector: "" });
  await other.admin.request("tasks/logs", { task_id, wait_ms: 0 });
  const followed = other.admin.request("tasks/logs", { task_id, wait_ms: 20_000 });
  await one.admin.request("tasks/cancel", { task_id });
  await followed;
  await one.db.command({ profile: 0 });
  const profile = one.db.collection("system.profile");
  const commands = await profile.find({ ns: /\.(hosts|devices|tasks)$/, op: { $in: op } }).toArray();
  await profile.drop();
  const naming = commands.filter(({ command }) => ids.some((id) => JSON.stringify(command).includes(id)));
  return new Set(naming.map(({ appName }) => appName)).size;
}

test.serial("a server reads nothing of another's hosts, devices and tasks", async (t) => {
  const lab = labOn(t, one);
  const readers = await serversThatSent(["query"], async () => {
    const host = await lab.host();
    const { task_id } = await lab.submit();
    const { lease_id } = await host.claim(20_000);
    for (const _ of [1, 2]) await host.link.call("renew", { task_id, lease_id });
    await host.link.call("result", { task_id, lease_id, outcome: "succeeded" });
    await host.link.call("heartbeat", { devices: [{ device_id: host.ids[0], status: "fault" }] });
    await host.link.call("heartbeat", ready(host.ids[0]));
    return [host.host_id, host.ids[0], task_id];
  });
  t.is(readers, 1);
});

test.serial("a server reads nothing of a host that has left it for another", async (t) => {
  const host = await hostWithDevice(one);
  await host.link.end();
  await until(async () => !(await one.admin.request("hosts/get", { host_id: host.host_id })).online);
  const readers = await serversThatSent(["query"], async () => {
    t.teardown((await asHost(other, host)).end);
    return [host.host_id];
  });
  t.is(readers, 1);
});

test.serial("a server that has lost a race for a task still takes the next, which no other can", async (t) => {
  const lab = labOn(t, one);
  const hosts = [await lab.host(), await labOn(t, other).host({ device: { actions: [lab.action] } })];
  for (let round = 0; round < 5; round++) {
    const claims = hosts.map((host) => host.claim(60_000));
    const first = await lab.submit();
    await Promise.race(claims);
    const second = await lab.submit();
    const offers = await Promise.all(claims);
    t.deepEqual(offers.map(({ task_id }) => task_id).sort(), [first.task_id, second.task_id]);
    await Promise.all(hosts.map((host, index) => host.finish(leaseOf(offers[index]))));
  }
});

test.serial("only the server that set a deadline acts on it", async (t) => {
  const actors = await serversThatSent(["query", "update", "bulkWrite"], async () => {
    const waiting = { action: "none", selector: "", start_within_ms: 1000 };
    const tasks = await Promise.all([1, 2, 3, 4].map(() => one.admin.request("tasks/submit", waiting)));
    for (const { task_id } of tasks)
      await until(async () => (await one.admin.request("tasks/get", { task_id })).cause === "not_started");
    return tasks.map(({ task_id }) => task_id);
  });
  t.is(actors, 1);
});

test.serial("a subscriber hears of another server's hosts and devices", async (t) => {
  const host = await hostWithDevice(one);
  const { messages } = await watching(other, "+/+");
  const hears = (wanted) => until(() => messages.some(({ body }) => wanted(body)));
  await host.link.call("heartbeat", { devices: [{ device_id: host.device_id, status: "fault", fault: "smoke" }] });
  await hears(({ device_id, fault }) => device_id === host.device_id && fault === "smoke");
  await host.link.end();
  t.true(await hears(({ host_id, device_id, online }) => host_id === host.host_id && !device_id && !online));
});

test.serial("what an operator does to a device just as its host moves holds on the new server", async (t) => {
  const lab = labOn(t, one);
  const host = await lab.host();
  const [device_id] = host.ids;
  await one.admin.request("devices/quarantine", { device_id });
  await host.link.end();
  const link = await asHost(other, host);
  t.teardown(link.end);
  await one.admin.request("devices/label", { device_id, set: { shelf: "moved" } });
  await one.admin.request("devices/release", { device_id });
  await link.call("heartbeat", ready(device_id));
  const { task_id } = await one.admin.request("tasks/submit", { action: lab.action, selector: "shelf=moved" });
  t.like(await link.call("claim", { device_id, wait_ms: 20_000 }), { assignment: { task_id } });
});

/** Two stores on one collection. `deliver` hands the second what the change stream has carried so far. */
async function twoStores(t) {
  const uri = anotherDatabase(mongo.uri);
  const [writer, reader] = [await Database.open(uri, "writer"), await Database.open(uri, "reader")];
  const [written, store] = [await EntityStore.open(writer, "task", []), await EntityStore.open(reader, "task", [])];
  const [cache, arrived, heard] = [new Map(), [], []];
  store.onChange((doc) => {
    heard.push(doc.revision);
    if (doc.state === "ended") cache.delete(doc._id);
    else cache.set(doc._id, doc);
  });
  const carried = new CarriedChanges(store, (id) => cache.get(id));
  const handlers = { tasks: (change) => void arrived.push(change) };
  const feed = new ChangeFeed(reader, { handlers, changes: "addressed", catchUp: async () => {} }, t.fail);
  await feed.start();
  t.teardown(() => feed.stop().then(() => Promise.all([writer.close(), reader.close()])));
  const _id = newId("t");
  await written.insert({ _id, state: "new", created_at: new Date(), revision: 1, history: [] });
  async function deliver(count) {
    await until(() => arrived.length >= count);
    await Promise.all(arrived.splice(0, count).map((change) => carried.add(change, async () => {})));
  }
  return { _id, written, store, cache, heard, carried, arrived, deliver };
}

test.serial("changes that are applied from the stream give what is stored, with no read", async (t) => {
  const { _id, written, store, cache, deliver } = await twoStores(t);
  store.find = () => t.fail("it read");
  await deliver(1);
  for (let round = 0; round < limits.historyEntries; round++) {
    const note = round % 2 ? undefined : { "a.b": [round], at: new Date() };
    const history = Array.from({ length: 1 + (round % 3) }, (_, index) => ({ cause: `${round} ${index}` }));
    await written.update(_id, () => ({ note, history }));
    await deliver(1);
    const applied = Object.entries(cache.get(_id)).filter(([, value]) => value !== undefined);
    t.deepEqual(Object.fromEntries(applied), await written.get(_id));
  }
});

test.serial("a change that arrives after a later one of this server's is dropped", async (t) => {
  const { _id, store, cache, heard, deliver } = await twoStores(t);
  await store.update(_id, () => ({ state: "ended" }));
  await deliver(1);
  t.deepEqual([heard, cache.size], [[2], 0]);
});

test.serial("a change that is still waiting when the stream has a gap is dropped", async (t) => {
  const { heard, carried, arrived } = await twoStores(t);
  await carried.add(await until(() => arrived[0]), async () => carried.dropPending());
  t.deepEqual(heard, []);
});

test.serial("a change that cannot be applied from the stream is read", async (t) => {
  const { _id, written, cache, deliver } = await twoStores(t);
  await written.updateAll({ _id }, { "nested.field": 1 });
  await written.updateAll({ _id }, { "nested.field": 2 });
  await deliver(3);
  t.like(cache.get(_id), { nested: { field: 2 }, revision: 3 });
});
