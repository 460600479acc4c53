import type { Socket } from "node:net";
import type { TLSSocket } from "node:tls";
import type { WebSocket } from "ws";
import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { StreamHello, StreamMessage } from "../../schemas/protocol/stream.ts";
import { NO_CLOSE_FRAME, STAMP_BYTES, STREAM_PATH, STREAM_PING_MS } from "../../schemas/protocol/stream-constants.ts";
import { withTimeLimit } from "../../system/async.ts";
import { isSyntaxError, reportUnless } from "../../system/bugs.ts";
import { Liveness } from "../transport/liveness.ts";
import { bytesReceived, connectVerified, type Route } from "../transport/pinning.ts";

const CHECK_MS = 3000;
const PATIENCE_MS = 2000;
/** With no word from the server for this many checks, and no other connection either, it is gone. */
const SILENT_CHECKS = (3 * STREAM_PING_MS) / CHECK_MS;

function connect(route: Route, cancel: AbortSignal): Promise<{ socket: WebSocket; tls: TLSSocket }> {
  const timedOut = (): Error => new MusterError("unavailable", `The server at ${route.url} did not answer in time.`);
  return withTimeLimit(limits.handshakeMs, timedOut, cancel, async (signal) => {
    const { openWebSocket } = await import("../transport/websocket.ts");
    const tls = await connectVerified(route, "http", signal);
    const maxPayload = limits.streamFrameBytes + STAMP_BYTES;
    const socket = await openWebSocket({ url: route.url, socket: tls, path: STREAM_PATH }, signal, { maxPayload });
    return { socket: socket.on("error", () => tls.destroy()), tls };
  });
}

/** Shows that a stream could be opened by this route. */
export async function probeStreams(route: Route, signal: AbortSignal): Promise<void> {
  (await connect(route, signal)).socket.terminate();
}

/** Opens a WebSocket to the relay, which the caller must send a hello. It is closed if the server falls silent. */
export async function openStreamSocket(route: Route, signal: AbortSignal): Promise<WebSocket> {
  const { socket, tls } = await connect(route, signal);
  const liveness = new Liveness({
    socket: tls,
    ping: () => socket.ping(),
    probe: (limit) => probeStreams(route, limit),
    onDead: () => socket.terminate(),
    paused: () => socket.isPaused,
  });
  let [heard, silences] = [0, 0];
  const watchdog = setInterval(() => {
    silences = bytesReceived(tls) === heard && !socket.isPaused ? silences + 1 : 0;
    heard = bytesReceived(tls);
    if (silences >= SILENT_CHECKS) socket.terminate();
    else liveness.check(PATIENCE_MS);
  }, CHECK_MS).unref();
  return socket.once("close", () => clearInterval(watchdog));
}

export function sendMessage(socket: WebSocket, message: StreamMessage | StreamHello): void {
  socket.send(JSON.stringify(message));
}

/** Parses a text message. A malformed one is returned as an `end` message. */
export function readMessage(data: Buffer): StreamMessage {
  try {
    const message = JSON.parse(data.toString()) as StreamMessage | null;
    if (typeof message?.type === "string") return message;
  } catch (error) {
    reportUnless(error, isSyntaxError);
  }
  return { type: "end", code: "invalid_request", message: "The other end sent a message that cannot be read." };
}

/** Joins a WebSocket to a TCP connection that allows half-open use. Neither is read faster than the other takes it. */
export function pipeToTcp(socket: WebSocket, tcp: Socket, onEnd?: (reason: MusterError) => void): void {
  const sent = (): void => {
    if (socket.bufferedAmount < limits.streamWindowBytes) tcp.resume();
  };
  const hangUp = (): void => {
    socket.resume();
    socket.close();
  };
  tcp.on("data", (data: Buffer) => {
    socket.send(data, sent);
    if (socket.bufferedAmount >= limits.streamWindowBytes) tcp.pause();
  });
  tcp.on("end", () => sendMessage(socket, { type: "eof" })).on("drain", () => socket.resume());
  tcp.on("error", () => tcp.destroy()).on("close", hangUp);
  socket.on("message", (data: Buffer, binary) => {
    if (binary) {
      if (tcp.writable && !tcp.write(data)) socket.pause();
      return;
    }
    const message = readMessage(data);
    if (message.type === "eof") tcp.end();
    if (message.type !== "end") return;
    onEnd?.(new MusterError(message.code, message.message));
    tcp.destroySoon();
  });
  socket.on("close", (code) => (code === NO_CLOSE_FRAME ? tcp.destroy() : tcp.destroySoon()));
  if (tcp.destroyed) hangUp();
  else tcp.resume();
}
