import type { Socket } from "node:net";
import type { Duplex } from "node:stream";
import { setTimeout as sleep } from "node:timers/promises";
import { createServer, type SecureContextOptions } from "node:tls";
import type { Client } from "aedes";
import { limits } from "../schemas/limits.ts";
import type { Gateway } from "../schemas/protocol/gateway.ts";
import { addressOf, listen } from "../system/listen.ts";
import { socketKey, UnauthenticatedSockets } from "../system/unauthenticated-sockets.ts";
import { createAuthorizingAedes } from "./authorizer.ts";
import { Link, SERVER_STOPPED } from "./link.ts";

/** TCP's own probes end the dead connections of clients that turned MQTT's keepalive off. */
const TCP_KEEPALIVE_MS = 300_000;
const DRAIN_STEP_MS = 50;
const LEAST_PER_DRAIN_STEP = 25;
const STRANGER_HELD_BYTES = 2 * limits.joinPacketBytes;

export interface BrokerOptions {
  host: string;
  port: number;
  tls: SecureContextOptions;
  gateway: Gateway;
  /** Hears of failures to accept a connection, such as running out of file descriptors. */
  onError(error: Error): void;
}

export interface Broker {
  port: number;
  /** Serves MQTT on a stream that came by another way, such as a WebSocket. `socket` is the connection beneath it. */
  accept(stream: Duplex, socket: Socket): void;
  /** Applies to new connections. */
  useCertificate(tls: SecureContextOptions): void;
  /** Takes no more connections, and lets each go once it has its answers. A crowd is let go over `spreadMs`. */
  drain(spreadMs: number): Promise<void>;
  close(): Promise<void>;
}

/** MQTT on TLS. The broker carries bytes and enforces scopes; the gateway decides who gets in and what they get. */
export async function startBroker({ host, port, tls, gateway, onError }: BrokerOptions): Promise<Broker> {
  const links = new WeakMap<Client, Link>();
  const open = new Set<Link>();
  const strangers = new UnauthenticatedSockets(limits.joinConnectionMs);
  const aedes = await createAuthorizingAedes(gateway, (client) => links.get(client) as Link);

  const server = createServer({
    ...tls,
    handshakeTimeout: limits.handshakeMs,
    noDelay: true,
    keepAlive: true,
    keepAliveInitialDelay: TCP_KEEPALIVE_MS,
  });
  server.on("connection", (socket) => strangers.add(socket));
  server.on("tlsClientError", (_error, socket) => socket.destroy());
  server.on("secureConnection", (socket) => serve(socket, socket));

  function serve(stream: Duplex, socket: Socket, onVerified?: () => void): void {
    const key = socketKey(socket);
    const client = aedes.handle(stream);
    const link = new Link(stream, addressOf(socket), () => {
      strangers.forget(key);
      onVerified?.();
    });
    links.set(client, link);
    open.add(link);
    stream.on("close", () => open.delete(link));
  }

  function accept(stream: Duplex, socket: Socket): void {
    strangers.add(socket.setKeepAlive(true, TCP_KEEPALIVE_MS));
    // A WebSocket holds a whole frame back, so a stranger's limit has to be kept beneath it.
    let heldBytes = 0;
    const meter = (chunk: Buffer): void => {
      heldBytes += chunk.length;
      if (heldBytes > STRANGER_HELD_BYTES) socket.destroy();
    };
    socket.on("data", meter);
    serve(stream, socket, () => socket.off("data", meter));
    stream.on("data", () => (heldBytes = 0));
  }

  async function drain(spreadMs: number): Promise<void> {
    server.close();
    const links = [...open];
    const perStep = Math.max(LEAST_PER_DRAIN_STEP, (links.length * DRAIN_STEP_MS) / (spreadMs || DRAIN_STEP_MS));
    const finishing: Promise<void>[] = [];
    while (links.length > 0) {
      if (finishing.length > 0) await sleep(DRAIN_STEP_MS);
      for (const link of links.splice(0, Math.ceil(perStep))) finishing.push(link.finish());
    }
    await Promise.all(finishing);
  }

  async function close(): Promise<void> {
    server.close();
    strangers.dropAll();
    for (const link of open) link.close(SERVER_STOPPED);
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
