import type { Socket } from "node:net";
import type { WebSocket } from "ws";
import { STREAM_PING_MS } from "../../schemas/protocol/stream-constants.ts";

const TICK_MS = 1000;
/** More than a tick's pings and pongs come to. */
const BUSY_BYTES = 256;
/** Silence is counted in ticks, so that a frozen server does not time its peers out. */
const SILENT_TICKS = 60;

/** Shows the peer of a stream that its connection works, and closes one whose peer pinged once and has fallen silent. */
export function keepAlive(webSocket: WebSocket, socket: Socket): void {
  let [ticks, silentTicks, bytesRead, peerPings] = [0, 0, 0, false];
  webSocket.once("ping", () => (peerPings = true));
  const timer = setInterval(() => {
    const arrived = socket.bytesRead - bytesRead;
    bytesRead = socket.bytesRead;
    silentTicks = arrived > 0 || webSocket.isPaused ? 0 : silentTicks + 1;
    if (peerPings && silentTicks >= SILENT_TICKS) return webSocket.terminate();
    if (webSocket.bufferedAmount > 0) return;
    if (++ticks % (STREAM_PING_MS / TICK_MS) === 0) webSocket.ping();
    // The peer's own ping may be stuck behind its data. A pong that nobody asked for needs no answer.
    else if (arrived > BUSY_BYTES || webSocket.isPaused) webSocket.pong();
  }, TICK_MS).unref();
  webSocket.once("close", () => clearInterval(timer));
}
