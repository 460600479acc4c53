// Node's TLS server, as one of the `kinds` below.
import { once } from "node:events";
import { createServer } from "node:tls";
import { Aedes } from "aedes";
import { generate, parser } from "mqtt-packet";
import { serveSteps, settings } from "../harness/steps.js";

const ANSWERS = {
  connect: generate({ cmd: "connack", returnCode: 0 }),
  subscribe: generate({ cmd: "suback", messageId: 1, granted: [0] }),
};

let handled = 0;

/** Parses a heartbeat, and makes the packet that answers it as Muster would. */
function answerTo({ topic, payload }) {
  const { request_id, devices } = JSON.parse(payload);
  if (devices.length > 0) handled++;
  const reply = { request_id, ok: true, result: { heartbeat_ms: 3_600_000, state: "active" } };
  return { cmd: "publish", topic: topic.replace(/heartbeat$/, "reply"), payload: JSON.stringify(reply), qos: 0 };
}

/** A subscriber in the broker's process answers each heartbeat, after `store` if there is one. */
async function stockAedes(store) {
  // By default it delivers 100 messages at a time, and answers would wait behind the heartbeats that wait for them.
  const aedes = await Aedes.createBroker({ concurrency: 0 });
  function subscriber(packet, done) {
    const answer = () => aedes.publish(answerTo(packet), done);
    if (store) void store(packet).then(answer);
    else answer();
  }
  await new Promise((resolve) => aedes.subscribe(settings.filter, subscriber, resolve));
  return aedes.handle;
}

const kinds = {
  /** The greeting tells the client that this side of the handshake is over too. */
  bare: () => (socket) => {
    handled++;
    socket.on("error", () => {}).resume();
    socket.write("\n");
  },
  floor: () => (socket) => {
    const packets = parser().on("packet", (packet) =>
      socket.write(packet.payload ? generate(answerTo(packet)) : ANSWERS[packet.cmd]),
    );
    socket.on("error", () => {}).on("data", (bytes) => packets.parse(bytes));
  },
  answering: () => stockAedes(),
  async writing() {
    const hosts = (await import("./database.js")).db.collection("hosts");
    return stockAedes(({ topic, payload }) =>
      hosts.updateOne({ _id: topic }, { $set: { seen_at: new Date(), ...JSON.parse(payload) } }, { upsert: true }),
    );
  },
};

const server = createServer({ ...settings.tls, noDelay: true }, await kinds[settings.kind]());
await once(server.listen({ host: "127.0.0.1", port: settings.port, backlog: 16_384 }), "listening");
serveSteps({ handled: () => handled });
