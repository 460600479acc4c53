// Node's TLS server: bare, or with a stock Aedes whose subscriber parses each heartbeat in the same process.
import { once } from "node:events";
import { createServer } from "node:tls";
import { Aedes } from "aedes";
import { serveSteps, settings } from "../harness/steps.js";

let handled = 0;

async function stockAedes() {
  const aedes = await Aedes.createBroker();
  function parse({ payload }, done) {
    if (JSON.parse(payload).devices.length > 0) handled++;
    done();
  }
  await new Promise((resolve) => aedes.subscribe(settings.filter, parse, resolve));
  return aedes.handle;
}

/** The greeting tells the client that this side of the handshake is over too. */
function greet(socket) {
  handled++;
  socket.on("error", () => {}).resume();
  socket.write("\n");
}

const server = createServer({ ...settings.tls, noDelay: true }, settings.filter ? await stockAedes() : greet);
await once(server.listen({ host: "127.0.0.1", port: settings.port, backlog: 16_384 }), "listening");
serveSteps({ handled: () => handled });
