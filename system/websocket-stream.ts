import type { Socket } from "node:net";
import type { Duplex } from "node:stream";
import { createWebSocketStream, type WebSocket } from "ws";

const FRAME_BYTES = 16 * 1024;

/** Joins small writes, since a browser spends more on each frame than on what is in it. */
function framesOf(writes: { chunk: Buffer }[]): Buffer[] {
  const frames: Buffer[][] = [];
  let room = 0;
  for (const { chunk } of writes) {
    if (chunk.length >= room) {
      frames.push([]);
      room = FRAME_BYTES;
    }
    frames.at(-1)?.push(chunk);
    room -= chunk.length;
  }
  return frames.map((chunks) => Buffer.concat(chunks));
}

/** An open WebSocket as a stream of bytes, which lives exactly as long as the socket beneath it. */
export function streamOver(webSocket: WebSocket, socket: Socket): Duplex {
  const stream = createWebSocketStream(webSocket);
  // Without this, each of the several writes that make up an MQTT packet would wait for the last, and travel alone.
  stream._writev = (writes, done) => {
    const frames = framesOf(writes);
    socket.cork();
    for (const [index, frame] of frames.entries())
      webSocket.send(frame, index === frames.length - 1 ? done : undefined);
    socket.uncork();
  };
  socket.once("close", () => stream.destroy());
  return stream;
}
