import { once } from "node:events";
import { type AddressInfo, connect, createServer, type Socket } from "node:net";

/** In BSON: a command's name, a string's length, and the collection's name. */
const COMMAND = /(find|delete)\0.{4}([\w.]+)\0/s;

/** Whether a request to MongoDB opens a change stream, or asks one for more. */
export const readsChangeStream = (request: Buffer): boolean =>
  request.includes("$changeStream") || request.includes("$cmd.aggregate");

/** Stands between a server and a test's MongoDB, on loopback, and can make the database seem stopped or frozen. */
export async function startMongoRelay(mongoUri: string) {
  const [, address, database] = /^mongodb:\/\/([^/]+)\/(.*)$/.exec(mongoUri);
  const [host, port] = decodeURIComponent(address).split(/:(?=\d+$)/);
  const sockets = new Set<Socket>();
  let mode = "up";
  let held: (() => void)[] = [];
  let beforeFind = (_collection: string): unknown => undefined;
  let afterDelete = beforeFind;

  const listener = createServer((server) => {
    if (mode === "stopped") return void server.destroy();
    const mongo = port ? connect(Number(port), host) : connect(host);
    let replyDelay: unknown;
    for (const [from, to] of [
      [server, mongo],
      [mongo, server],
    ]) {
      const pass = (step: () => void) => (mode === "frozen" ? held.push(step) : step());
      sockets.add(from.setNoDelay(true).on("error", () => {}));
      from.on("data", (bytes) => {
        if (mode === "no change streams" && from === server && readsChangeStream(bytes))
          return void held.push(() => to.write(bytes));
        const [, command, collection] = (from === server && COMMAND.exec(bytes.toString("latin1"))) || [];
        const delay = from === mongo ? replyDelay : command === "find" && beforeFind(collection);
        replyDelay = command === "delete" && afterDelete(collection);
        const forward = () => pass(() => to.write(bytes));
        // The driver sends nothing more on a connection until it has its answer, so this reorders nothing.
        if (delay instanceof Promise) void delay.then(forward);
        else forward();
      });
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
    /** Change streams get no answer. All other reads and writes go through. */
    blockChangeStreams() {
      mode = "no change streams";
    },
    /** Each read of a collection waits for any promise that this returns. */
    delayReads(delay: typeof beforeFind) {
      beforeFind = delay;
    },
    /** The same for the reply to each deletion, which itself goes ahead. */
    delayDeletionReplies(delay: typeof afterDelete) {
      afterDelete = delay;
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
