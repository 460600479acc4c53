import type { WebSocket } from "ws";
import { MusterError } from "../../schemas/errors.ts";
import type { StreamMessage, StreamRequest } from "../../schemas/protocol/stream.ts";
import { never, onAbort, unlessAborted } from "../../system/async.ts";
import type { ControllerApi } from "../transport/controller-api.ts";
import { openStreamSocket, readMessage } from "./stream-socket.ts";

export type Ready = Extract<StreamMessage, { type: "ready" }>;

/** Any of the listed servers will do, since one relays a stream to the server that has the host. */
async function connectToAnyServer(
  controller: ControllerApi,
  task_id: string,
  open: StreamRequest,
  signal: AbortSignal,
): Promise<WebSocket> {
  const { places: servers } = await unlessAborted(
    controller.request("streams/locate", { task_id }, { signal }),
    signal,
  );
  const { ca, key_id, secret } = controller.profile;
  let failure: unknown;
  for (const { host, http_port: httpPort } of servers) {
    try {
      const server = { host: host ?? new URL(controller.url).hostname, httpPort, ca };
      return await openStreamSocket(server, { key_id, secret, task_id, open }, signal);
    } catch (error) {
      signal.throwIfAborted();
      failure = error;
    }
  }
  throw failure;
}

/**
 * Connects to a task's host, through a server that `streams/locate` names. `onReady` is called before any later
 * message is handed out, which a promise could not ensure. Until then, the signal ends the attempt with its reason.
 */
export async function openStream(
  controller: ControllerApi,
  task_id: string,
  open: StreamRequest,
  onReady: (socket: WebSocket, ready: Ready) => void,
  signal = never(),
): Promise<void> {
  const socket = await connectToAnyServer(controller, task_id, open, signal);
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
