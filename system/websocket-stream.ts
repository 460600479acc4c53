import type { Socket } from "node:net";
import type { Duplex } from "node:stream";
import { createWebSocketStream, type WebSocket } from "ws";

/** An open WebSocket as a stream of bytes, which lives exactly as long as the socket beneath it. */
export function streamOver(webSocket: WebSocket, socket: Socket): Duplex {
  const stream = createWebSocketStream(webSocket);
  // Without this, each of the several writes that make up an MQTT packet would wait for the last, and travel alone.
  stream._writev = (writes, done) => {
    socket.cork();
    for (const [index, { chunk }] of writes.entries())
      webSocket.send(chunk, index === writes.length - 1 ? done : undefined);
    socket.uncork();
  };
  socket.once("close", () => stream.destroy());
  return stream;
}
