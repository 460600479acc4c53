import type { IncomingMessage } from "node:http";
import type { Socket } from "node:net";
import type { Duplex } from "node:stream";
import { WebSocketServer } from "ws";
import { limits } from "../../schemas/limits.ts";
import { isLoopback } from "../../schemas/protocol/http.ts";
import { streamOver } from "../../system/websocket-stream.ts";

/** Takes over a connection that has asked for an upgrade. */
export type Upgrade = (request: IncomingMessage, socket: Socket, head: Buffer) => void;

/** Room for an MQTT packet's own header, so that the broker's limit is the one that applies. */
const HEADER_BYTES = 16;

/**
 * Joining takes no credential, so another site's page must not reach a private server through a visitor's browser.
 * A plain HTTP page could get here under its own name by pointing that at 127.0.0.1.
 */
export function comesFromOwnPage({ headers: { origin, host } }: IncomingMessage): boolean {
  if (origin === undefined) return true;
  const page = URL.parse(origin);
  if (!page || page.host !== URL.parse(`${page.protocol}//${host}`)?.host) return false;
  return page.protocol === "https:" || isLoopback(page.hostname);
}

/** MQTT over WebSocket: hands each connection on as a plain stream of bytes, with the socket beneath it. */
export function mqttUpgrade(accept: (stream: Duplex, socket: Socket) => void): Upgrade {
  const server = new WebSocketServer({
    noServer: true,
    clientTracking: false,
    maxPayload: limits.packetBytes + HEADER_BYTES,
    handleProtocols: (offered) => offered.has("mqtt") && "mqtt",
    verifyClient: ({ req }, done) => done(comesFromOwnPage(req), 403),
  });
  return (request, socket, head) =>
    server.handleUpgrade(request, socket, head, (webSocket) => accept(streamOver(webSocket, socket), socket));
}
