import { once } from "node:events";
import type { Duplex } from "node:stream";
import type { TLSSocket } from "node:tls";
import { type ClientOptions, WebSocket } from "ws";
import { authorityOf, isIngress } from "../../schemas/protocol/http.ts";
import { ignoring, isLibraryError } from "../../system/bugs.ts";
import { streamOver } from "../../system/websocket-stream.ts";
import { causeOf, HopFailed } from "./hops.ts";

/** Upgrades a connection to `url` that is already verified. */
export async function openWebSocket(
  { url, socket, path }: { url: string; socket: TLSSocket; path: string },
  signal: AbortSignal,
  options: Pick<ClientOptions, "maxPayload" | "protocol"> = {},
): Promise<WebSocket> {
  const webSocket = new WebSocket(`wss://${authorityOf(url)}${path}`, options.protocol, {
    ...options,
    createConnection: () => socket,
    perMessageDeflate: false,
  });
  try {
    await once(webSocket, "open", { signal });
    return webSocket;
  } catch (error) {
    webSocket.on("error", ignoring(isLibraryError)).terminate();
    socket.destroy();
    const cause = causeOf(error, signal);
    if (!isIngress(url)) throw new HopFailed("server", url, cause, "Check that it leads to the server's HTTP port.");
    const advice = `Check that the server is running, and that the ingress passes WebSockets at ${path} on to it.`;
    throw new HopFailed("ingress", url, cause, advice);
  }
}

export async function openMqttWebSocket(url: string, socket: TLSSocket, signal: AbortSignal): Promise<Duplex> {
  const { pathname, search } = new URL(url);
  return streamOver(
    await openWebSocket({ url, socket, path: pathname + search }, signal, { protocol: "mqtt" }),
    socket,
  );
}
