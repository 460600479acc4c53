import type { IncomingMessage } from "node:http";
import type { Socket } from "node:net";
import type { Duplex } from "node:stream";
import { createWebSocketStream, WebSocketServer } from "ws";
import { limits } from "../../schemas/limits.ts";

/** Takes over a connection that has asked for an upgrade. */
export type Upgrade = (request: IncomingMessage, socket: Socket, head: Buffer) => void;

/** Room for an MQTT packet's own header, so that the broker's limit is the one that applies. */
const HEADER_BYTES = 16;

/** MQTT over WebSocket: hands each connection on as a plain stream of bytes, with the socket beneath it. */
export function mqttUpgrade(accept: (stream: Duplex, socket: Socket) => void): Upgrade {
  const server = new WebSocketServer({
    noServer: true,
    clientTracking: false,
    maxPayload: limits.packetBytes + HEADER_BYTES,
    handleProtocols: (offered) => offered.has("mqtt") && "mqtt",
  });
  return (request, socket, head) =>
    server.handleUpgrade(request, socket, head, (webSocket) => {
      const stream = createWebSocketStream(webSocket);
      socket.once("close", () => stream.destroy());
      accept(stream, socket);
    });
}
