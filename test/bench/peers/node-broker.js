// Node's TLS server, as one of the `kinds` below.
import { once } from "node:events";
import { createServer } from "node:tls";
import { Aedes } from "aedes";
import { generate, parser } from "mqtt-packet";
import { serveSteps, settings } from "../harness/steps.js";

const ANSWERS = {
  connect: generate({ cmd: "connack", returnCode: 0 }),
  subscribe: generate({ cmd: "suback", messageId: 1, granted: [0] }),
  pingreq: generate({ cmd: "pingresp" }),
};

let handled = 0;

function parse({ payload }) {
  if (JSON.parse(payload).devices.length > 0) handled++;
}

async function stockAedes(subscriber) {
  const aedes = await Aedes.createBroker();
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
      packet.payload ? parse(packet) : socket.write(ANSWERS[packet.cmd]),
    );
    socket.on("error", () => {}).on("data", (bytes) => packets.parse(bytes));
  },
  parsing: () =>
    stockAedes((packet, done) => {
      parse(packet);
      done();
    }),
  async writing() {
    const hosts = (await import("./database.js")).db.collection("hosts");
    return stockAedes(async ({ topic, payload }, done) => {
      await hosts.updateOne(
        { _id: topic },
        { $set: { seen_at: new Date(), ...JSON.parse(payload) } },
        { upsert: true },
      );
      handled++;
      done();
    });
  },
};

const server = createServer({ ...settings.tls, noDelay: true }, await kinds[settings.kind]());
await once(server.listen({ host: "127.0.0.1", port: settings.port, backlog: 16_384 }), "listening");
serveSteps({ handled: () => handled });
