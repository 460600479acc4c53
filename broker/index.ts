import type { Socket } from "node:net";
import type { Duplex } from "node:stream";
import { setTimeout as sleep } from "node:timers/promises";
import { createServer, type SecureContext, type SecureContextOptions, type TLSSocket } from "node:tls";
import type { Client } from "aedes";
import { limits } from "../schemas/limits.ts";
import type { Gateway } from "../schemas/protocol/gateway.ts";
import { FLEET_HTTP } from "../schemas/protocol/tls.ts";
import { addressOf, listen } from "../system/listen.ts";
import { socketKey, UnauthenticatedSockets } from "../system/unauthenticated-sockets.ts";
import { createAuthorizingAedes } from "./authorizer.ts";
import { BrokerConnection, SERVER_STOPPED } from "./connection.ts";

/** TCP's own probes end the dead connections of clients that turned MQTT's keepalive off. */
const TCP_KEEPALIVE_MS = 300_000;
/** ALPN names, best first. curl, in the install line, can ask only for the last. */
const PROTOCOLS = [FLEET_HTTP, "mqtt", "http/1.1"];
const DRAIN_STEP_MS = 50;
const LEAST_PER_DRAIN_STEP = 25;
const UNAUTHENTICATED_BUFFER_BYTES = 2 * limits.joinPacketBytes;

export interface BrokerOptions {
  host: string;
  port: number;
  tls: SecureContextOptions;
  /** Another certificate for a client that offers these ALPN names, as while the CA is being replaced. */
  contextFor?(protocols: string[]): SecureContext | undefined;
  gateway: Gateway;
  /** Takes over a TLS connection on which the client has asked for HTTP. */
  serveHttp(socket: Socket): void;
  /** Called when a connection cannot be accepted, as when file descriptors run out. */
  onError(error: Error): void;
}

export interface Broker {
  port: number;
  /** Serves MQTT on a stream that came by another way, such as a WebSocket. `socket` is the connection beneath it. */
  accept(stream: Duplex, socket: Socket): void;
  /** Applies to new connections. */
  useCertificate(tls: SecureContextOptions): void;
  /** Stops accepting, and closes each connection once it has its replies. Many closes are spread over `spreadMs`. */
  drain(spreadMs: number): Promise<void>;
  close(): Promise<void>;
}

/** MQTT on TLS. The broker carries bytes and enforces scopes; the gateway decides who gets in and what they get. */
export async function startBroker(options: BrokerOptions): Promise<Broker> {
  const { host, port, tls, gateway, serveHttp, onError } = options;
  const connections = new WeakMap<Client, BrokerConnection>();
  const open = new Set<BrokerConnection>();
  const unauthenticated = new UnauthenticatedSockets(limits.joinConnectionMs);
  const aedes = await createAuthorizingAedes(gateway, (client) => connections.get(client) as BrokerConnection);

  const server = createServer({
    ...tls,
    handshakeTimeout: limits.handshakeMs,
    ALPNCallback(this: TLSSocket, { protocols }) {
      const context = options.contextFor?.(protocols);
      if (context) this.setKeyCert(context);
      return PROTOCOLS.find((name) => protocols.includes(name)) ?? protocols[0];
    },
    noDelay: true,
    keepAlive: true,
    keepAliveInitialDelay: TCP_KEEPALIVE_MS,
  });
  server.on("connection", (socket) => unauthenticated.add(socket));
  server.on("tlsClientError", (_error, socket) => socket.destroy());
  server.on("secureConnection", (socket) => {
    if (socket.alpnProtocol !== FLEET_HTTP && socket.alpnProtocol !== "http/1.1") return serve(socket, socket);
    unauthenticated.forget(socketKey(socket));
    serveHttp(socket);
  });

  function serve(stream: Duplex, socket: Socket, onVerified?: () => void): void {
    const key = socketKey(socket);
    const client = aedes.handle(stream);
    const connection = new BrokerConnection(stream, addressOf(socket), () => {
      unauthenticated.forget(key);
      onVerified?.();
    });
    socket.on("data", (chunk: Buffer) => connection.reportProgress(chunk.length));
    connections.set(client, connection);
    open.add(connection);
    stream.on("close", () => open.delete(connection));
  }

  function accept(stream: Duplex, socket: Socket): void {
    unauthenticated.add(socket.setKeepAlive(true, TCP_KEEPALIVE_MS));
    // A WebSocket buffers a whole frame, so the size limit before authentication is enforced on the socket beneath.
    let heldBytes = 0;
    const meter = (chunk: Buffer): void => {
      heldBytes += chunk.length;
      if (heldBytes > UNAUTHENTICATED_BUFFER_BYTES) socket.destroy();
    };
    socket.on("data", meter);
    serve(stream, socket, () => socket.off("data", meter));
    stream.on("data", () => (heldBytes = 0));
  }

  async function drain(spreadMs: number): Promise<void> {
    server.close();
    const remaining = [...open];
    const perStep = Math.max(LEAST_PER_DRAIN_STEP, (remaining.length * DRAIN_STEP_MS) / (spreadMs || DRAIN_STEP_MS));
    const finishing: Promise<void>[] = [];
    while (remaining.length > 0) {
      if (finishing.length > 0) await sleep(DRAIN_STEP_MS);
      for (const connection of remaining.splice(0, Math.ceil(perStep))) finishing.push(connection.finish());
    }
    await Promise.all(finishing);
  }

  async function close(): Promise<void> {
    server.close();
    unauthenticated.dropAll();
    for (const connection of open) connection.close(SERVER_STOPPED);
    await new Promise<void>((resolve) => aedes.close(resolve));
  }

  try {
    const boundPort = await listen(server, host, port, "--port");
    server.on("error", onError);
    return { port: boundPort, accept, useCertificate: (next) => server.setSecureContext(next), drain, close };
  } catch (error) {
    await close();
    throw error;
  }
}
