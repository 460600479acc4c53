import test from "ava";
import { until } from "../../support/process.ts";
import {
  asHost,
  asJoiner,
  codeOf,
  connack,
  deviceOf,
  enrollHost,
  hostOf,
  hostWithDevice,
  join,
  newToken,
  random,
  ready,
  times,
  watching,
} from "../../support/raw-client.ts";
import { apart, controllerServerCaughtUp } from "../../support/replication.ts";
import { ownServer, sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test, { args: ["--heartbeat-seconds", "600"] });

/** Waits until the host and its device are both online, or both offline. */
const presenceBecomes = (on, host, online) =>
  until(
    async () => (await hostOf(on, host)).online === online && (await deviceOf(on, host.device_id)).online === online,
  );

test("a host heartbeats with its own secret, and nothing but joining works without one", async (t) => {
  const host = await enrollHost(server);
  const link = await asHost(server, host);
  const { servers: _ofCluster, ...reply } = (await link.ask("heartbeat", ready(), 1)).result;
  t.deepEqual(reply, { heartbeat_ms: 600_000, state: "active" });
  t.is(codeOf(await link.ask("tokens/create")), "invalid_request");
  for (const secret of [random(24), "", undefined]) t.is(await connack(asHost(server, { ...host, secret })), 4);
  t.is(await connack(asHost(server, { ...host, host_id: "h_unknown" })), 4);
  const joiner = await asJoiner(server);
  t.is(codeOf(await joiner.ask("heartbeat", ready())), "invalid_request");
  joiner.client.publish(`${link.scope}heartbeat`, JSON.stringify(ready()));
  await joiner.closed;
});

test("one host's credential is refused for another host, of which nothing is read or changed", async (t) => {
  const [a, b] = await times(2, () => hostWithDevice(server));
  const before = [await hostOf(server, b), await deviceOf(server, b.device_id)];
  t.is(await connack(asHost(server, { ...b, secret: a.secret })), 4);
  t.is(await connack(asHost(server, a, { clientId: b.host_id })), 4);
  t.is(await connack(asHost(server, a, { clientId: `${a.host_id}-as-controller` })), 4);
  t.deepEqual(await a.link.subscribe(`${b.link.scope}reply`, "muster/v1/fleet/#"), [128, 128]);
  a.link.client.publish(`${b.link.scope}heartbeat`, JSON.stringify(ready()));
  await a.link.closed;
  t.deepEqual([await hostOf(server, b), await deviceOf(server, b.device_id)], before);
  t.is(codeOf(await b.link.ask("heartbeat", ready(b.device_id))), "ok");
});

test("a host and its devices are offline as soon as its connection closes, and online when it returns", async (t) => {
  const host = await hostWithDevice(server);
  await host.link.end();
  await presenceBecomes(server, host, false);
  t.like((await hostOf(server, host)).history.at(-1), { event: "disconnect", to: "offline" });
  await (await asHost(server, host)).call("heartbeat", ready(host.device_id));
  await presenceBecomes(server, host, true);
});

test("three missed heartbeats make a host offline, and the next one brings it back", async (t) => {
  const own = await ownServer(t, server, "--heartbeat-seconds", "1");
  const host = await hostWithDevice(own);
  await presenceBecomes(own, host, false);
  const [connected, silent] = (await hostOf(own, host)).history.slice(-2);
  t.like(silent, { event: "silence", cause: "missed 3 heartbeats" });
  t.true(Date.parse(silent.at) - Date.parse(connected.at) > 2900);
  await host.link.call("heartbeat", ready(host.device_id));
  t.deepEqual([(await hostOf(own, host)).online, (await deviceOf(own, host.device_id)).online], [true, true]);
});

test("after the server is killed, nothing is online until its host returns", async (t) => {
  const own = await ownServer(t, server);
  const host = await hostWithDevice(own);
  await own.stop("SIGKILL");
  await own.start();
  t.deepEqual([(await hostOf(own, host)).online, (await deviceOf(own, host.device_id)).online], [false, false]);
  await (await asHost(own, host)).call("heartbeat", ready(host.device_id));
  await presenceBecomes(own, host, true);
});

test.serial("a heartbeat that changes nothing writes and publishes nothing", async (t) => {
  const host = await hostWithDevice(server);
  await controllerServerCaughtUp(server);
  const watcher = await watching(server, "hosts/+", "devices/+");
  watcher.messages.length = 0;
  await server.db.command({ profile: 2 });
  await times(100, () => host.link.call("heartbeat", ready(host.device_id)));
  // Soon after its start, a server reads the removed devices once.
  const filter = { appName: /^muster /, ns: /\.(hosts|devices)$/, "command.filter.$or.removed": { $ne: true } };
  const operations = () => server.db.collection("system.profile").countDocuments(filter);
  t.is(await operations(), 0);
  await host.link.call("heartbeat", ready());
  t.not(await operations(), 0);
  await server.db.command({ profile: 0 });
  await until(() => watcher.messages.length > 0);
  t.deepEqual(
    watcher.messages.map(({ body }) => [body.device_id, body.online]),
    [[host.device_id, false]],
  );
  await watcher.end();
});

test("a revoked host is cut off and refused everything, and its records are kept", async (t) => {
  const host = await hostWithDevice(server);
  t.like(await server.admin.request("hosts/revoke", host), { state: "revoked", online: false });
  if (apart(server)) await host.link.closed;
  t.is(codeOf(await host.link.ask("heartbeat", ready())), "closed");
  t.is(await connack(asHost(server, host)), 5);
  t.is(await connack(asHost(server, { ...host, secret: random(24) })), 4);
  t.is(codeOf(await join(server, "register", host)), "revoked");
  t.is(codeOf(await join(server, "enroll", host)), "revoked");
  t.is(codeOf(await join(server, "enroll", { ...host, token: (await newToken(server)).token })), "revoked");
  await t.throwsAsync(server.admin.request("hosts/approve", host), { code: "revoked" });
  await presenceBecomes(server, host, false);
  const { history } = await server.admin.request("hosts/revoke", host);
  t.deepEqual(
    history.map(({ event }) => event),
    ["enroll", "connect", "revoke", "revoke"],
  );
});

test("a revocation that races with connecting leaves no connection open", async (t) => {
  await times(20, async () => {
    const host = await enrollHost(server);
    const [link] = await Promise.all([
      asHost(server, host).catch(() => {}),
      server.admin.request("hosts/revoke", host),
    ]);
    await link?.closed;
    t.like(await hostOf(server, host), { state: "revoked", online: false });
  });
});

test("rotation replaces the secret, can be repeated, and answers an operator's request", async (t) => {
  const host = await hostWithDevice(server);
  await host.link.subscribe(`${host.link.scope}event`);
  await server.admin.request("hosts/rotate", host);
  await until(() => host.link.messages.some(({ body }) => body.type === "probe"));
  t.true((await host.link.call("heartbeat", ready())).rotate);
  const secret = random(24);
  for (const _ of [1, 2]) t.is(codeOf(await host.link.ask("rotate", { secret })), "ok");
  t.is((await host.link.call("heartbeat", ready())).rotate, undefined);
  await host.link.end();
  t.is(await connack(asHost(server, host)), 4);
  t.is(await connack(asHost(server, { ...host, secret })), 0);
});

test("a duplicate host is refused while the first still answers, and the host shows the conflict", async (t) => {
  const host = await hostWithDevice(server);
  await host.link.subscribe(`${host.link.scope}event`);
  host.link.client.on("message", (topic) => topic.endsWith("/event") && host.link.ask("heartbeat", ready()));
  for (const _ of [1, 2]) t.is(await connack(asHost(server, host)), 2);
  t.is(codeOf(await host.link.ask("heartbeat", ready())), "ok");
  const { conflict, online, history } = await hostOf(server, host);
  t.deepEqual([conflict.address, online], ["127.0.0.1", true]);
  t.is(history.filter(({ event }) => event === "conflict").length, 1);
});

test("a host that returns after a dead link takes over, and stays online", async (t) => {
  const host = await hostWithDevice(server);
  const link = await asHost(server, host);
  await link.call("heartbeat", ready(host.device_id));
  await host.link.closed;
  t.like(await hostOf(server, host), { online: true, conflict: null });
  t.true((await deviceOf(server, host.device_id)).online);
});

test("of simultaneous connections of one host, exactly one stays open, and revocation finds it", async (t) => {
  const host = await enrollHost(server);
  const links = (await times(2, () => asHost(server, host).catch(() => {}))).filter(Boolean);
  const codes = await Promise.all(links.map(async (link) => codeOf(await link.ask("heartbeat", ready()))));
  t.is(codes.filter((code) => code === "ok").length, 1);
  await server.admin.request("hosts/revoke", host);
  await Promise.all(links.map((link) => link.closed));
});

test("a heartbeat that repeats an earlier one, byte for byte, is acted on like any other", async (t) => {
  const { link, device_id } = await hostWithDevice(server);
  const [present, absent] = [ready(device_id), ready()].map((fields) => JSON.stringify({ ...fields, request_id: "b" }));
  const seen = [];
  for (const payload of [present, present, absent, absent, present, present]) {
    t.true((await link.send("heartbeat", payload, "b")).ok);
    seen.push((await deviceOf(server, device_id)).online);
  }
  t.deepEqual(seen, [true, true, false, false, true, true]);
});
