import { once } from "node:events";
import type { Socket } from "node:net";
import { WebSocket } from "ws";
import { MusterError, messageOf } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { StreamHello, StreamMessage } from "../../schemas/protocol/stream.ts";
import { NO_CLOSE_FRAME, STAMP_BYTES, STREAM_PATH, STREAM_PING_MS } from "../../schemas/protocol/stream-constants.ts";
import { isSyntaxError, reportUnless } from "../../system/bugs.ts";
import { connectPinned } from "../transport/pinning.ts";

const MISSED_PINGS = 3;

export interface StreamServer {
  host: string;
  httpPort: number;
  ca: string;
}

/** Opens a WebSocket over pinned TLS and says hello. It is closed if the server falls silent. */
export async function openStreamSocket(
  { host, httpPort, ca }: StreamServer,
  hello: StreamHello,
  cancel?: AbortSignal,
): Promise<WebSocket> {
  const origin = `wss://${host}:${httpPort}`;
  const signal = AbortSignal.any([AbortSignal.timeout(limits.handshakeMs), ...(cancel ? [cancel] : [])]);
  const tls = await connectPinned(origin, ca, signal);
  const socket = new WebSocket(origin + STREAM_PATH, {
    createConnection: () => tls,
    perMessageDeflate: false,
    maxPayload: limits.streamFrameBytes + STAMP_BYTES,
  });
  socket.on("error", () => tls.destroy());
  await once(socket, "open", { signal }).catch((error: unknown) => {
    socket.terminate();
    throw new MusterError("unavailable", `Cannot open a WebSocket to ${origin} (${messageOf(error)}).`);
  });
  let [heard, silences] = [0, 0];
  const watchdog = setInterval(() => {
    silences = tls.bytesRead === heard && !socket.isPaused ? silences + 1 : 0;
    heard = tls.bytesRead;
    if (silences >= MISSED_PINGS) socket.terminate();
  }, STREAM_PING_MS).unref();
  socket.once("close", () => clearInterval(watchdog));
  socket.send(JSON.stringify(hello));
  return socket;
}

export function sendMessage(socket: WebSocket, message: StreamMessage): void {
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
