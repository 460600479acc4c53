import { once } from "node:events";
import type { Duplex } from "node:stream";
import type { TLSSocket } from "node:tls";
import { WebSocket } from "ws";
import { MusterError, messageOf } from "../../schemas/errors.ts";
import { ignoring, isLibraryError } from "../../system/bugs.ts";
import { streamOver } from "../../system/websocket-stream.ts";

/** Upgrades a connection that is already pinned. */
export async function openWebSocket(url: string, socket: TLSSocket, signal: AbortSignal): Promise<Duplex> {
  const webSocket = new WebSocket(url, "mqtt", { createConnection: () => socket, perMessageDeflate: false });
  try {
    await once(webSocket, "open", { signal });
    return streamOver(webSocket, socket);
  } catch (error) {
    webSocket.on("error", ignoring(isLibraryError)).terminate();
    socket.destroy();
    const cause = signal.aborted ? "no answer in time" : messageOf(error);
    throw new MusterError(
      "unavailable",
      `Cannot open ${url} (${cause}). Check that it leads to the server's HTTP port.`,
    );
  }
}
