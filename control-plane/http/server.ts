import { createServer as createHttpServer, type IncomingMessage, type ServerResponse } from "node:http";
import { createServer as createTcpServer, type Socket } from "node:net";
import {
  createSecureContext,
  createServer as createTlsServer,
  type SecureContext,
  type SecureContextOptions,
  type TLSSocket,
} from "node:tls";
import { getRequestListener } from "@hono/node-server";
import { limits } from "../../schemas/limits.ts";
import { FLEET_HTTP, SERVER_NAME } from "../../schemas/protocol/tls.ts";
import { listen } from "../../system/listen.ts";
import { socketKey, UnauthenticatedSockets } from "../../system/unauthenticated-sockets.ts";
import type { HttpApp } from "./app.ts";
import type { Upgrade } from "./websocket.ts";

const TLS_HANDSHAKE_RECORD = 0x16;
/** Longer than any request may wait for its answer. */
const IDLE_MS = limits.longestWaitMs + 30_000;
/** Longer than clients and proxies keep an idle connection, so that none sends a request just as it is closed. */
const KEEP_ALIVE_MS = 75_000;
const USE_HTTPS = "HTTP/1.1 400 Bad Request\r\nconnection: close\r\n\r\nThis port speaks HTTPS. Use https://.\n";

export interface HttpOptions {
  host: string;
  port: number;
  /** The certificate from the fleet's CA, which Muster's own clients always ask for. */
  tls: SecureContextOptions;
  /** Another certificate for a client that offers these ALPN names, as while the CA is being replaced. */
  contextFor?(protocols: string[]): SecureContext | undefined;
  /** An operator's own certificate, shown to all other clients. */
  browserTls: SecureContextOptions | undefined;
  /** Whether to serve plain HTTP beside HTTPS, which suits loopback alone. */
  plain: boolean;
  app: HttpApp;
  /** WebSocket endpoints, by path. */
  upgrades: Record<string, Upgrade>;
}

export interface HttpServer {
  port: number;
  /** Serves HTTP on a connection whose TLS handshake another port has made. */
  accept(socket: Socket): void;
  useCertificate(tls: SecureContextOptions): void;
  /** Resolves once no request is in progress. */
  idle(): Promise<void>;
  close(): void;
}

/** One port for HTTPS and, on loopback, plain HTTP. A connection's first byte says which it is. */
export async function startHttp(options: HttpOptions): Promise<HttpServer> {
  const { host, port, tls, browserTls, plain, app, upgrades } = options;
  const unauthenticated = new UnauthenticatedSockets();
  const markAuthenticated = (socket: Socket): void => unauthenticated.forget(socketKey(socket));
  const respond = getRequestListener((request, env) => app.fetch(request, { markAuthenticated, ...env }), {
    overrideGlobalObjects: false,
  });
  const underWay = new Set<ServerResponse>();
  const listener = (request: IncomingMessage, response: ServerResponse): void => {
    underWay.add(response.once("close", () => underWay.delete(response)));
    void respond(request, response);
  };
  // No limit on a whole request's time: an upload takes as long as it takes, so long as it moves.
  const http = createHttpServer(
    { requestTimeout: 0, headersTimeout: limits.handshakeMs, keepAliveTimeout: KEEP_ALIVE_MS },
    listener,
  ).setTimeout(IDLE_MS);
  http.on("checkContinue", listener);
  http.on("upgrade", (request, socket: Socket, head) => {
    const path = request.url?.split("?")[0] ?? "";
    socket.on("error", () => socket.destroy());
    // Each WebSocket endpoint limits its own unauthenticated connections.
    markAuthenticated(socket);
    if (Object.hasOwn(upgrades, path)) upgrades[path]?.(request, socket, head);
    else socket.end("HTTP/1.1 404 Not Found\r\nconnection: close\r\n\r\n", () => socket.destroy());
  });

  let fleetContext = createSecureContext(tls);
  const secure = createTlsServer({
    ...(browserTls ?? tls),
    handshakeTimeout: limits.handshakeMs,
    SNICallback: (name, done) => done(null, name === SERVER_NAME ? fleetContext : undefined),
    ALPNCallback(this: TLSSocket, { protocols }) {
      if (!protocols.includes(FLEET_HTTP)) return protocols.find((name) => !name.startsWith("h2"));
      const context = options.contextFor?.(protocols) ?? (browserTls && fleetContext);
      if (context) this.setKeyCert(context);
      return FLEET_HTTP;
    },
  });
  secure.on("secureConnection", (socket) => http.emit("connection", socket));
  secure.on("tlsClientError", (_error, socket) => socket.destroy());

  const sockets = new Set<Socket>();
  function track(socket: Socket): void {
    sockets.add(socket);
    unauthenticated.add(socket);
    socket.on("close", () => sockets.delete(socket)).on("error", () => socket.destroy());
  }
  const tcp = createTcpServer({ noDelay: true }, (socket) => {
    const silence = setTimeout(() => socket.destroy(), limits.connectMs).unref();
    track(socket);
    socket.once("data", (first: Buffer) => {
      const encrypted = first[0] === TLS_HANDSHAKE_RECORD;
      if (!encrypted && !plain) return void socket.end(USE_HTTPS);
      clearTimeout(silence);
      socket.pause().unshift(first);
      (encrypted ? secure : http).emit("connection", socket);
      if (!encrypted) socket.resume();
    });
  });

  const boundPort = await listen(tcp, host, port, "--http-port");
  // Node starts to enforce `headersTimeout` at this event.
  http.emit("listening");
  return {
    port: boundPort,
    accept(socket) {
      track(socket);
      http.emit("connection", socket);
    },
    useCertificate(renewed) {
      fleetContext = createSecureContext(renewed);
      if (!browserTls) secure.setSecureContext(renewed);
    },
    async idle() {
      await Promise.all([...underWay].map((response) => new Promise((resolve) => response.once("close", resolve))));
    },
    close() {
      tcp.close();
      http.close();
      for (const socket of sockets) socket.destroy();
    },
  };
}
