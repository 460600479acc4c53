import type { WebSocket } from "ws";
import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { webSocketUrl } from "../../schemas/protocol/http.ts";
import type { StreamMessage, StreamRequest } from "../../schemas/protocol/stream.ts";
import { never, onAbort, unlessAborted } from "../../system/async.ts";
import type { ControllerApi } from "../transport/controller-api.ts";
import { firstAnswer } from "../transport/first-answer.ts";
import { openStreamSocket, readMessage, sendMessage } from "./stream-socket.ts";

export type Ready = Extract<StreamMessage, { type: "ready" }>;

const TIMING = { headStartMs: 1000, timeoutMs: limits.handshakeMs };

/** Any server passes a stream on to the one that has the host. A client that can reach that one saves the hop. */
async function connectToAnyServer(controller: ControllerApi, task_id: string, signal: AbortSignal): Promise<WebSocket> {
  const { places } = await unlessAborted(controller.request("streams/locate", { task_id }, { signal }), signal);
  const { url: own, direct, profile } = controller;
  const nearHost = places.flatMap(({ host, http_port }) =>
    host && direct ? webSocketUrl(`${host}:${http_port}`) : [],
  );
  const failures = new Map<string, unknown>();
  const first = await firstAnswer([...nearHost, own], failures, {
    ...TIMING,
    signal,
    reach: (url, attempt) => openStreamSocket({ url, ca: profile.ca }, attempt),
    discard: (socket) => socket.terminate(),
  });
  if (!first) throw signal.reason ?? failures.get(own);
  return first.answer;
}

/**
 * Connects to a task's host, through a server's relay. `onReady` is called before any later
 * message is handed out, which a promise could not ensure. Until then, the signal ends the attempt with its reason.
 */
export async function openStream(
  controller: ControllerApi,
  task_id: string,
  open: StreamRequest,
  onReady: (socket: WebSocket, ready: Ready) => void,
  signal = never(),
): Promise<void> {
  const socket = await connectToAnyServer(controller, task_id, signal);
  const { key_id, secret } = controller.profile;
  sendMessage(socket, { key_id, secret, task_id, open });
  await new Promise<void>((resolve, reject) => {
    const stopListening = onAbort(signal, () => socket.terminate());
    socket.once("close", () => {
      stopListening();
      reject(signal.reason ?? new MusterError("unavailable", "The server closed the connection."));
    });
    socket.once("message", (data: Buffer) => {
      stopListening();
      if (signal.aborted) return;
      const first = readMessage(data);
      if (first.type === "ready") return resolve(onReady(socket, first));
      if (first.type === "end") reject(new MusterError(first.code, first.message));
      socket.terminate();
    });
  });
}
