// What an outside program would use: stock MQTT.js and bare TLS sockets, and nothing of Muster's own client.
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { connect } from "node:tls";
import mqtt from "mqtt";
import { generate, parser } from "mqtt-packet";
import { until } from "./process.ts";

const DEFAULT_HEARTBEAT_MS = 15_000;

export const random = (bytes = 16) => randomBytes(bytes).toString("hex");
export const newIdentity = () => ({ instance_id: random(), secret: random(24) });
export const times = (count, make) => Promise.all(Array.from({ length: count }, (_, index) => make(index)));
/** The error code of a reply, or "ok". */
export const codeOf = (reply) => (reply.ok ? "ok" : reply.error.code);
/** The CONNACK code that an attempt to connect gets. */
export const connack = (attempt) =>
  attempt.then(
    (client) => client.end().then(() => 0),
    (error) => error.code,
  );

export function tally(values) {
  const counts = {};
  for (const value of values) counts[value] = (counts[value] ?? 0) + 1;
  return counts;
}

async function open(server, folder, options) {
  const client = mqtt.connect(server.url, {
    ca: server.ca,
    protocolVersion: 4,
    reconnectPeriod: 0,
    connectTimeout: 100_000,
    ...options,
  });
  const closed = new Promise<void>((resolve) => client.once("close", resolve));
  client.on("error", () => {});
  await Promise.race([once(client, "connect"), closed.then(() => Promise.reject(new Error("closed before CONNACK")))]);
  const scope = `muster/v1/${folder}/${options.clientId}/`;
  const messages = [];
  const waiting = new Map();
  let requests = 0;
  client.on("message", (topic, payload) => {
    const body = JSON.parse(payload.toString());
    const resolve = topic === `${scope}reply` && waiting.get(body.request_id);
    if (resolve) resolve(body);
    else messages.push({ topic, body });
    if (resolve) waiting.delete(body.request_id);
  });
  await client.subscribeAsync(`${scope}reply`);

  /** Publishes these very bytes, and resolves with the whole reply that has this id. */
  const send = (operation, payload, requestId = null, qos = 0) =>
    new Promise((resolve) => {
      waiting.set(requestId, resolve);
      client.publish(scope + operation, payload, { qos });
      void closed.then(() => resolve({ ok: false, error: { code: "closed" } }));
    });
  const ask = (operation, fields = {}, qos = 0) => {
    const request_id = `${++requests}`;
    const reply = send(operation, JSON.stringify({ request_id, ...fields }), request_id, qos);
    if (operation === "heartbeat") void repeatHeartbeat(fields, reply);
    return reply;
  };
  let lastHeartbeat: unknown;
  /** Keeps a host online however slowly its test runs. A test that is about silence shortens the server's interval. */
  async function repeatHeartbeat(fields, reply) {
    lastHeartbeat = reply;
    const { result, error } = await reply;
    const intervalMs = error?.try_elsewhere ? DEFAULT_HEARTBEAT_MS : (result?.heartbeat_ms ?? 0);
    if (intervalMs < DEFAULT_HEARTBEAT_MS) return;
    setTimeout(() => lastHeartbeat === reply && client.connected && ask("heartbeat", fields), intervalMs).unref();
  }
  return {
    client,
    scope,
    closed,
    /** All but the replies that were waited for. */
    messages,
    send,
    ask,
    /** The result of a request that must succeed. A server that is starved may turn it away for a while. */
    async call(operation, fields = {}) {
      const reply = await until(() => ask(operation, fields).then((each) => !each.error?.try_elsewhere && each));
      if (!reply.ok) throw new Error(`${operation}: ${JSON.stringify(reply.error)}`);
      return reply.result;
    },
    /** Resolves with SUBACK's codes. */
    subscribe: (...filters) =>
      new Promise((resolve) =>
        client.subscribe(filters, (error, _granted, packet) => resolve((packet ?? error.packet).granted)),
      ),
    end: () => client.endAsync(true),
  };
}

export const asJoiner = (server, options = {}) => open(server, "join", { clientId: `join-${random()}`, ...options });

export const asHost = (server, { host_id, secret }, options = {}) =>
  open(server, "hosts", { clientId: host_id, username: host_id, password: secret, ...options });

export function asController(server, options = {}) {
  const { key_id, secret } = server.admin.profile;
  const clientId = `${key_id}-${random(4)}`;
  return open({ ca: server.ca, url: server.controllerUrl ?? server.url }, "controllers", {
    clientId,
    username: key_id,
    password: secret,
    ...options,
  });
}

/** One request on a connection of its own. Resolves with the whole reply. */
export async function join(server, operation, fields) {
  const joiner = await asJoiner(server);
  return joiner.ask(operation, fields).finally(joiner.end);
}

/** Connects first, so that all the requests leave at the same moment. */
export async function race(server, operation, requests) {
  const joiners = await times(requests.length, () => asJoiner(server));
  return Promise.all(joiners.map((joiner, index) => joiner.ask(operation, requests[index]).finally(joiner.end)));
}

async function admit(server, operation, fields) {
  const request = { ...newIdentity(), ...fields };
  const reply = await join(server, operation, request);
  if (!reply.ok) throw new Error(`${operation}: ${JSON.stringify(reply.error)}`);
  return { ...request, ...reply.result };
}

export const newToken = (server, terms = {}) => server.admin.request("tokens/create", terms);
export const registerHost = (server, fields = {}) => admit(server, "register", fields);
export const enrollHost = async (server, fields = {}, terms = {}) =>
  admit(server, "enroll", { token: (await newToken(server, terms)).token, ...fields });

export const hostOf = (server, { host_id }) => server.admin.request("hosts/get", { host_id });
export const deviceOf = (server, device_id) => server.admin.request("devices/get", { device_id });
export const tokenOf = (server, { token_id }) => server.admin.request("tokens/resolve", { reference: token_id });

export const board = (local_ref, fields = {}) => ({ local_ref, driver: { type: "serial" }, ...fields });
export const ready = (...ids) => ({ devices: ids.map((device_id) => ({ device_id, status: "ready" })) });

/** A connected host with one device, which a heartbeat has put online. */
export async function hostWithDevice(server, fields = {}, terms = {}) {
  const host = await enrollHost(server, fields, terms);
  const link = await asHost(server, host);
  const { device_id } = await link.call("devices/enroll", board("usb-1"));
  await link.call("heartbeat", ready(device_id));
  // The link is hidden from JSON, so that the host can be passed as a request's fields.
  return Object.defineProperty({ ...host, device_id }, "link", { value: link });
}

/** A controller that has subscribed to fleet topics, and has had their snapshot. */
export async function watching(server, ...filters) {
  const watcher = await asController(server);
  await watcher.subscribe(...[...filters, "synced"].map((filter) => `muster/v1/fleet/${filter}`));
  await until(() => watcher.messages.some(({ topic }) => topic === "muster/v1/fleet/synced"));
  return watcher;
}

/** Every document in the database, as one text. It leaves out the times that servers rewrite unasked. */
export async function dump(server) {
  const collections = (await server.db.collections())
    .filter(({ collectionName }) => collectionName !== "heard")
    .sort((a, b) => a.collectionName.localeCompare(b.collectionName));
  return JSON.stringify(await Promise.all(collections.map((each) => each.find().sort({ _id: 1 }).toArray())));
}

/** A TLS socket that speaks MQTT only as far as the test does. */
export async function rawSocket(server) {
  const socket = connect({ host: "127.0.0.1", port: server.port, ca: server.ca });
  await once(socket, "secureConnect");
  const packets = [];
  const reader = parser().on("packet", (packet) => packets.push(packet));
  socket.on("data", (bytes) => reader.parse(bytes)).on("error", () => {});
  return {
    socket,
    packets,
    closed: new Promise((resolve) => socket.once("close", resolve)),
    /** Writes the packets in one go. */
    write: (...list) => socket.write(Buffer.concat(list.map((packet) => generate(packet)))),
    next: (cmd) => until(() => packets.find((packet) => packet.cmd === cmd), `a ${cmd} packet`),
  };
}
