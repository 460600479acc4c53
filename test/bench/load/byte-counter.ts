import { EventEmitter, once } from "node:events";
import { type AddressInfo, connect, createServer } from "node:net";
import { pipeline } from "node:stream";
import type { Scope } from "../harness/scope.ts";

/** A TCP relay on loopback that counts the bytes of both directions. */
export async function startByteCounter(scope: Scope, serverPort: number) {
  const replies = new EventEmitter();
  let bytes = 0;
  const relay = createServer({ noDelay: true }, (client) => {
    const server = connect({ host: "127.0.0.1", port: serverPort, noDelay: true });
    for (const socket of [client, server]) socket.on("data", (chunk) => (bytes += chunk.length));
    server.on("data", () => replies.emit("reply"));
    pipeline(client, server, client, () => {});
  }).listen(0, "127.0.0.1");
  scope.defer(() => relay.close());
  await once(relay, "listening");
  return {
    url: `mqtts://127.0.0.1:${(relay.address() as AddressInfo).port}`,
    /** The count so far, once the server has sent something so many more times. */
    async bytesAfter(count: number): Promise<number> {
      for (let seen = 0; seen < count; seen++) await once(replies, "reply");
      return bytes;
    },
  };
}
