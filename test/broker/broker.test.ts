import { once } from "node:events";
import { connect } from "node:net";
import test from "ava";
import { generate } from "mqtt-packet";
import { limits } from "../../schemas/limits.ts";
import { until } from "../support/process.ts";
import {
  asController,
  asHost,
  asJoiner,
  codeOf,
  connack,
  enrollHost,
  hostOf,
  hostWithDevice,
  newIdentity,
  random,
  rawSocket,
  ready,
  times,
  watching,
} from "../support/raw-client.ts";
import { ownServer, sharedServer } from "../support/shared-server.ts";

const server = await sharedServer(test, { args: ["--heartbeat-seconds", "600"] });
const hello = (fields = {}) => ({ cmd: "connect", clientId: `join-${random()}`, ...fields });
const helloFrom = ({ host_id, secret }) =>
  hello({ clientId: host_id, username: host_id, password: Buffer.from(secret) });
const publish = (topic, body, fields = {}) => ({ cmd: "publish", topic, payload: JSON.stringify(body), ...fields });

/** A packet's first byte and declared length, with no body. */
function header(type, length) {
  const bytes = [type << 4];
  for (let rest = length; rest > 0; rest >>= 7) bytes.push((rest & 0x7f) | (rest > 0x7f ? 0x80 : 0));
  return Buffer.from(bytes);
}

async function plainSocket() {
  const socket = connect(server.port, "127.0.0.1")
    .on("error", () => {})
    .resume();
  await once(socket, "connect");
  return { socket, closed: new Promise((resolve) => socket.once("close", resolve)) };
}

test("a packet that declares too great a length closes the connection before its body is sent", async (t) => {
  const host = await enrollHost(server);
  for (const [greeting, oversize] of [
    [undefined, header(1, 255 * 1024 * 1024)],
    [hello(), header(3, limits.joinPacketBytes + 1)],
    [helloFrom(host), header(3, limits.packetBytes + 1)],
    [helloFrom(host), header(8, limits.joinPacketBytes + 1)],
  ]) {
    const raw = await rawSocket(server);
    if (greeting) {
      raw.write(greeting);
      t.is((await raw.next("connack")).returnCode, 0);
    }
    raw.socket.write(oversize);
    await raw.closed;
  }
});

test("a CONNECT over its own small limit is not even answered", async (t) => {
  const raw = await rawSocket(server);
  raw.write(hello({ clientId: "x".repeat(limits.connectPacketBytes) }));
  await raw.closed;
  t.deepEqual(raw.packets, []);
});

test("a verified host may send a packet that is too large for an unauthenticated client", async (t) => {
  const { link } = await hostWithDevice(server);
  t.is(codeOf(await link.ask("heartbeat", { ...ready(), padding: "x".repeat(limits.packetBytes - 200) })), "ok");
});

test("garbage closes the connection, inside TLS or outside it", async (t) => {
  const garbage = ["GET / HTTP/1.1\r\n\r\n".repeat(9), Buffer.alloc(999, 0xff), Buffer.alloc(999)];
  for (const open of [plainSocket, () => rawSocket(server)]) {
    for (const bytes of garbage) {
      const { socket, closed } = await open();
      socket.write(bytes);
      await closed;
    }
  }
  t.is((await enrollHost(server)).state, "active");
});

test("silent sockets keep nobody out, and are closed, before TLS, before CONNECT or in the midst of it", async (t) => {
  const silent = [...(await times(100, plainSocket)), ...(await times(20, () => rawSocket(server)))];
  silent.at(-1).socket.write(header(1, 100));
  t.is((await enrollHost(server)).state, "active");
  await Promise.all(silent.map(({ closed }) => closed));
});

test("a client id must be well formed and name the account that logs in", async (t) => {
  const { key_id } = server.admin.profile;
  for (const clientId of ["", "join-short", `join-${"a".repeat(65)}`, `join-${random()}/#`, key_id, "__proto__"]) {
    const raw = await rawSocket(server);
    raw.write(hello({ clientId }));
    t.is((await raw.next("connack")).returnCode, 4, clientId);
  }
  for (const clientId of [key_id, `${key_id}-a/b`, `${key_id}-+`, "k_other-1", `${key_id}-${"a".repeat(999)}`]) {
    t.is(await connack(asController(server, { clientId })), 4, clientId);
  }
  t.is(await connack(asController(server, { password: random() })), 4);
});

test("MQTT 3.1 works, and MQTT 5 is told that it does not", async (t) => {
  t.is(await connack(asController(server, { protocolId: "MQIsdp", protocolVersion: 3 })), 0);
  const raw = await rawSocket(server);
  raw.write(hello({ protocolVersion: 5 }));
  t.is((await raw.next("connack")).returnCode, 1);
});

test("a refused filter beside an allowed one is not kept, even for a persistent session", async (t) => {
  const [eavesdropper, victim] = [await enrollHost(server), await hostWithDevice(server)];
  for (const _ of [1, 2]) {
    const link = await asHost(server, eavesdropper, { clean: false });
    t.false(link.client.connackPacket.sessionPresent);
    const filters = [`${link.scope}event`, `${victim.link.scope}#`, "#", "muster/v1/hosts/+/reply", "$SYS/#"];
    t.deepEqual(await link.subscribe(...filters), [0, 128, 128, 128, 128]);
    await victim.link.call("heartbeat", ready());
    await link.call("heartbeat", ready());
    t.deepEqual(link.messages, []);
    await link.end();
  }
});

test("not even a controller can listen to joins, hosts or other controllers", async (t) => {
  const link = await asController(server);
  const filters = ["#", "muster/v1/#", "muster/v1/join/#", "muster/v1/+/+/reply", "muster/v1/controllers/+/reply"];
  t.deepEqual(
    await link.subscribe(...filters),
    filters.map(() => 128),
  );
});

test("publishing to $SYS or a fleet topic closes the sender and touches nobody else", async (t) => {
  const victim = await hostWithDevice(server);
  const watcher = await watching(server, "hosts/h_forged");
  for (const open of [asJoiner, asController]) {
    for (const topic of ["$SYS/x/new/clients", "muster/v1/fleet/hosts/h_forged"]) {
      const sender = await open(server);
      sender.client.publish(topic, victim.host_id, { retain: true });
      await sender.closed;
    }
  }
  t.is(codeOf(await victim.link.ask("heartbeat", ready())), "ok");
  await watcher.call("server/info");
  t.is(watcher.messages.length, 1);
});

test("a request is neither retained nor echoed to a subscriber of its topic", async (t) => {
  const link = await asJoiner(server);
  await link.subscribe(`${link.scope}#`);
  link.client.publish(`${link.scope}register`, JSON.stringify(newIdentity()), { retain: true });
  await link.subscribe(`${link.scope}register`);
  await link.call("register", newIdentity());
  t.deepEqual(link.messages, []);
});

test("a will is dropped", async (t) => {
  const host = await enrollHost(server);
  const will = { topic: `muster/v1/hosts/${host.host_id}/rotate`, payload: JSON.stringify({ secret: random(24) }) };
  (await asHost(server, host, { will })).client.stream.destroy();
  await until(async () => !(await hostOf(server, host)).online);
  t.is(await connack(asHost(server, host)), 0);
});

test("a request sent before CONNECT, or behind one that fails, does nothing", async (t) => {
  const host = await enrollHost(server);
  const rotate = publish(`muster/v1/hosts/${host.host_id}/rotate`, { secret: random(24) });
  for (const packets of [[rotate], [helloFrom({ ...host, secret: random(24) }), rotate]]) {
    const raw = await rawSocket(server);
    raw.write(...packets);
    await raw.closed;
  }
  t.is((await hostOf(server, host)).revision, 1);
});

test("a request sent right behind a good CONNECT is answered", async (t) => {
  const host = await enrollHost(server);
  const scope = `muster/v1/hosts/${host.host_id}/`;
  const raw = await rawSocket(server);
  const subscribe = { cmd: "subscribe", messageId: 1, subscriptions: [{ topic: `${scope}reply`, qos: 1 }] };
  raw.write(helloFrom(host), subscribe, publish(`${scope}heartbeat`, { request_id: "1", ...ready() }));
  t.like(JSON.parse((await raw.next("publish")).payload), { request_id: "1", ok: true });
});

test("a second CONNECT, or QoS 2, closes the connection", async (t) => {
  const greeting = hello();
  const atQos2 = publish(`muster/v1/join/${greeting.clientId}/register`, newIdentity(), { qos: 2, messageId: 1 });
  for (const packet of [hello(), atQos2]) {
    const raw = await rawSocket(server);
    raw.write(greeting);
    await raw.next("connack");
    raw.write(packet);
    await raw.closed;
    t.is(raw.packets.length, 1);
  }
});

test("a burst of requests at mixed QoS is answered once each, in order", async (t) => {
  const { link, device_id } = await hostWithDevice(server);
  const order = [];
  await times(3000, async (n) => {
    const reply = await link.ask("heartbeat", n % 500 ? ready(device_id) : ready(), n % 7 ? 0 : 1);
    order.push(reply.ok && n);
  });
  t.deepEqual(order, await times(3000, (n) => n));
  t.deepEqual(link.messages, []);
});

test("subscriptions are bounded in number and length", async (t) => {
  const link = await asJoiner(server);
  t.deepEqual(await link.subscribe(link.scope + "x".repeat(limits.filterLength)), [128]);
  const granted = await link.subscribe(...(await times(limits.filtersPerConnection, (n) => link.scope + n)));
  t.is(granted.indexOf(128), limits.filtersPerConnection - 1);
});

test("an unauthenticated client that does not wait for its replies is told to slow down", async (t) => {
  const link = await asJoiner(server);
  const request = { ...newIdentity(), padding: "x".repeat(2000) };
  const codes = (await times(400, () => link.ask("register", request))).map(codeOf);
  t.deepEqual([...new Set(codes)].sort(), ["ok", "rate_limited"]);
});

test.serial("a flood of bad requests takes turns with other hosts", async (t) => {
  const [noisy, quiet] = await times(2, () => hostWithDevice(server));
  await noisy.link.client.unsubscribeAsync(`${noisy.link.scope}reply`);
  const packet = generate(publish(`${noisy.link.scope}heartbeat`, "not an object"));
  noisy.link.client.stream.write(Buffer.alloc(packet.length * 80_000, packet));
  let flooding = true;
  void noisy.link.subscribe(`${noisy.link.scope}reply`).then(() => (flooding = false));
  let turns = 0;
  for (; flooding; turns++) await quiet.link.call("heartbeat", ready(quiet.device_id));
  t.true(turns > 3, `${turns} turns`);
});

test("a server stops cleanly with silent sockets open, and leaves its hosts offline", async (t) => {
  const own = await ownServer(t, server);
  const { host_id } = await hostWithDevice(own);
  const silent = await rawSocket(own);
  t.is(await own.stop(), 0);
  await silent.closed;
  const { state, history } = await own.db.collection("hosts").findOne({ _id: host_id });
  t.deepEqual([state.presence, history.at(-1).cause], ["offline", "the server stopped"]);
});
