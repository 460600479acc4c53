import test from "ava";
import { connect } from "../../../client/index.ts";
import { limits } from "../../../schemas/limits.ts";
import { SIMULATED_POOL, simulatedInstancePrefix } from "../../../schemas/simulation.ts";
import { newKey } from "../../support/consoles.ts";
import { until } from "../../support/process.ts";
import {
  asController,
  board,
  deviceOf,
  enrollHost,
  hostOf,
  hostWithDevice,
  ready,
  times,
  watching,
} from "../../support/raw-client.ts";
import { controllerServerCaughtUp } from "../../support/replication.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test, { args: ["--heartbeat-seconds", "600"] });
const topicsOf = ({ messages }) => messages.map(({ topic }) => topic.replace("muster/v1/fleet/", ""));
const label = ({ host_id }, set) => server.admin.request("hosts/label", { host_id, set });

test.serial("a subscriber gets what exists, then synced, then each change", async (t) => {
  const host = await hostWithDevice(server);
  // Otherwise a change could arrive after a snapshot that held it already.
  await controllerServerCaughtUp(server);
  const watcher = await watching(server, "#");
  t.deepEqual(topicsOf(watcher), [`hosts/${host.host_id}`, `devices/${host.device_id}`, "synced"]);
  const { last_seen_at } = watcher.messages[0].body;
  t.deepEqual(watcher.messages[0].body, { ...(await hostOf(server, host)), last_seen_at });
  const revoked = await server.admin.request("hosts/revoke", host);
  await until(() => watcher.messages.length === 5);
  t.deepEqual(watcher.messages[3].body, revoked);
  t.like(watcher.messages[4].body, { device_id: host.device_id, online: false });
  const { blocked: _, ...stored } = await deviceOf(server, host.device_id);
  t.deepEqual(watcher.messages[4].body, stored);
  await watcher.end();
});

test.serial("a subscriber to one entity hears of no other, and of nothing once it unsubscribes", async (t) => {
  const [one, other] = await times(2, () => enrollHost(server));
  await controllerServerCaughtUp(server);
  const watcher = await watching(server, `hosts/${one.host_id}`);
  await label(other, { a: "1" });
  await watcher.client.unsubscribeAsync(`muster/v1/fleet/hosts/${one.host_id}`);
  await label(one, { a: "1" });
  await watcher.call("server/info");
  t.deepEqual(topicsOf(watcher), [`hosts/${one.host_id}`, "synced"]);
  await watcher.end();
});

test.serial("revisions never go backwards while snapshots race with changes, and the last is the newest", async (t) => {
  const { link, host_id } = await hostWithDevice(server);
  const ids = (await times(600, (n) => link.call("devices/enroll", board(`${n}`)))).map(({ device_id }) => device_id);
  let churning = true;
  const churn = (async () => {
    while (churning) for (const report of [ready(...ids), ready()]) await link.call("heartbeat", report);
  })();
  const watchers = [];
  for (const _ of [1, 2, 3]) watchers.push(await watching(server, "devices/+"));
  churning = false;
  await churn;
  const stored = await server.db.collection("devices").find({ host_id }).toArray();
  for (const watcher of watchers) {
    const lastOf = () => new Map(watcher.messages.map(({ body }) => [body.device_id, body.revision]));
    await until(() => {
      const heard = lastOf();
      return stored.every(({ _id, revision }) => heard.get(_id) >= revision);
    });
    const latest = new Map();
    const backwards = watcher.messages.filter(({ body: { device_id, revision } }) => {
      const before = latest.get(device_id) ?? 0;
      latest.set(device_id, revision);
      return revision < before;
    });
    t.deepEqual(backwards, []);
    t.true(stored.every(({ _id, revision }) => latest.get(_id) === revision));
    await watcher.end();
  }
});

test.serial("a subscriber that stops reading is dropped, and holds up nobody", async (t) => {
  const bulky = (prefix) => Object.fromEntries(Array.from({ length: 64 }, (_, n) => [prefix + n, "x".repeat(256)]));
  const host = await hostWithDevice(server, { labels: bulky("own") }, { labels: bulky("token") });
  await times(99, (n) => host.link.call("devices/enroll", board(`${n}`)));
  const [stalled, healthy] = [await watching(server, "devices/+"), await watching(server, `hosts/${host.host_id}`)];
  stalled.client.stream.unpipe();
  // Each round sends 100 devices of over 32 KiB. Twice the limit leaves room for the kernel's buffers.
  const rounds = Math.ceil((2 * limits.unsentBytes) / (100 * 32 * 1024));
  for (let round = 1; round <= rounds; round++) {
    const { revision } = await label(host, { round: `${round}` });
    // A server whose change stream lags would fold several rounds into one.
    await until(() => healthy.messages.at(-1).body.revision === revision);
  }
  stalled.client.stream.resume();
  await stalled.closed;
  t.is(typeof (await asController(server).then((link) => link.call("server/info").finally(link.end))).join, "string");
  await healthy.end();
});

test.serial("watch() and requests carry on across a restart of the server", async (t) => {
  const host = await enrollHost(server);
  await controllerServerCaughtUp(server);
  const controller = await connect(server.profilePath);
  const events = controller.watch(["hosts"], { id: host.host_id });
  const next = async () => (await events.next()).value;
  t.like([await next(), await next()], [{ kind: "hosts", entity: { host_id: host.host_id } }, { kind: "synced" }]);
  await server.stop("SIGKILL");
  await t.throwsAsync(controller.request("hosts/get", host), { code: "unavailable" });
  const [resumed] = await Promise.all([
    next(),
    controller.request("hosts/get", host, { retryMs: 60_000 }),
    server.start(),
  ]);
  t.like([resumed, await next()], [{ kind: "hosts" }, { kind: "synced" }]);
  await controller.request("hosts/label", { host_id: host.host_id, set: { after: "restart" } });
  t.deepEqual((await next()).entity.labels, { after: "restart" });
  await controller.close();
  t.true((await events.next()).done);
});

test.serial("watch() ends when its signal aborts, and refuses an id that could never match", async (t) => {
  const stop = new AbortController();
  const kinds = [];
  for await (const { kind } of server.admin.watch(["hosts"], { signal: stop.signal })) {
    kinds.push(kind);
    stop.abort();
  }
  t.deepEqual(kinds, ["hosts"]);
  await t.throwsAsync(server.admin.watch(["hosts"], { id: "lab/#/1" }).next(), { code: "invalid_request" });
});

test.serial(
  "a subscriber is told of what it was sent and has left its pools or been deleted, and of nothing else",
  async (t) => {
    const inPool = (pool, fields = {}) => hostWithDevice(server, fields, { labels: { pool } });
    const simulated = { instance_id: `${simulatedInstancePrefix("00000000")}0` };
    const hosts = await Promise.all([inPool("near"), inPool("far"), inPool(SIMULATED_POOL, simulated)]);
    for (const { link } of hosts) t.teardown(link.end);
    const [leaving, unseen, deleted] = hosts;
    const { client } = await newKey(t, server, "confined", "viewer", { pools: ["near", SIMULATED_POOL] });
    const gone = [];
    const stop = new AbortController();
    t.teardown(() => stop.abort());
    const events = client.watch(["hosts", "devices"], { signal: stop.signal, onGone: (id) => gone.push(id) });
    while ((await events.next()).value.kind !== "synced");
    void (async () => {
      for await (const _ of events);
    })();

    for (const { host_id } of [unseen, leaving])
      await server.admin.request("hosts/label", { host_id, set: { pool: "away" } });
    await server.admin.request("simulation/remove", {});
    await until(() => gone.length >= 4);
    t.deepEqual(gone.sort(), [leaving, deleted].flatMap(({ host_id, device_id }) => [host_id, device_id]).sort());
  },
);
