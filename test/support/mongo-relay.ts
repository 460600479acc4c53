import { once } from "node:events";
import { type AddressInfo, connect, createServer, type Socket } from "node:net";

/** Stands between a server and a test's MongoDB, on loopback, and can make the database seem stopped or frozen. */
export async function startMongoRelay(mongoUri: string) {
  const [, address, database] = /^mongodb:\/\/([^/]+)\/(.*)$/.exec(mongoUri);
  const [host, port] = decodeURIComponent(address).split(/:(?=\d+$)/);
  const sockets = new Set<Socket>();
  let mode = "up";
  let held: (() => void)[] = [];

  const listener = createServer((server) => {
    if (mode === "stopped") return void server.destroy();
    const mongo = port ? connect(Number(port), host) : connect(host);
    for (const [from, to] of [
      [server, mongo],
      [mongo, server],
    ]) {
      const pass = (step: () => void) => (mode === "frozen" ? held.push(step) : step());
      sockets.add(from.setNoDelay(true).on("error", () => {}));
      from.on("data", (bytes) => pass(() => to.write(bytes)));
      from.on("close", () => pass(() => sockets.delete(from) && to.end()));
    }
  }).listen(0, "127.0.0.1");
  await once(listener, "listening");

  function stop() {
    mode = "stopped";
    for (const socket of sockets) socket.destroy();
  }
  return {
    uri: `mongodb://127.0.0.1:${(listener.address() as AddressInfo).port}/${database}`,
    stop,
    /** What is sent meanwhile arrives late, as it does when a frozen process thaws. */
    freeze() {
      mode = "frozen";
    },
    resume() {
      mode = "up";
      for (const step of held) step();
      held = [];
    },
    close() {
      listener.close();
      stop();
    },
  };
}
