import type { WebSocket } from "ws";
import { MusterError } from "../../schemas/errors.ts";
import type { StreamMessage, StreamRequest } from "../../schemas/protocol/stream.ts";
import type { ControllerApi } from "../transport/controller-api.ts";
import { openStreamSocket, readMessage } from "./stream-socket.ts";

export type Ready = Extract<StreamMessage, { type: "ready" }>;

/** Any of the listed servers will do, since one relays a stream to the server that has the host. */
async function connectToAnyServer(controller: ControllerApi, task_id: string, open: StreamRequest): Promise<WebSocket> {
  const { places: servers } = await controller.request("streams/locate", { task_id });
  const { ca, key_id, secret } = controller.profile;
  let failure: unknown;
  for (const { host, http_port: httpPort } of servers) {
    try {
      const server = { host: host ?? new URL(controller.url).hostname, httpPort, ca };
      return await openStreamSocket(server, { key_id, secret, task_id, open });
    } catch (error) {
      failure = error;
    }
  }
  throw failure;
}

/**
 * Connects to a task's host, through a server that `streams/locate` names. `onReady` is called before any later
 * message is handed out, which a promise could not ensure.
 */
export async function openStream(
  controller: ControllerApi,
  task_id: string,
  open: StreamRequest,
  onReady: (socket: WebSocket, ready: Ready) => void,
): Promise<void> {
  const socket = await connectToAnyServer(controller, task_id, open);
  await new Promise<void>((resolve, reject) => {
    socket.once("close", () => reject(new MusterError("unavailable", "The server closed the connection.")));
    socket.once("message", (data: Buffer) => {
      const first = readMessage(data);
      if (first.type === "ready") return resolve(onReady(socket, first));
      if (first.type === "end") reject(new MusterError(first.code, first.message));
      socket.terminate();
    });
  });
}
