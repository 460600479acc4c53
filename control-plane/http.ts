import { createServer as createPlainServer } from "node:http";
import { createServer as createTlsServer, type Server as TlsServer } from "node:https";
import { createSecureContext, type SecureContextOptions } from "node:tls";
import { getRequestListener } from "@hono/node-server";
import { Hono } from "hono";
import { SERVER_NAME } from "../schemas/trust.ts";
import { listen } from "../system/listen.ts";

export interface HttpOptions {
  host: string;
  port: number;
  /** The certificate from the fleet's CA. Without it the port speaks plain HTTP, which suits loopback alone. */
  tls: SecureContextOptions | undefined;
  /** An operator's own certificate, shown to every client but Muster's own. */
  browserTls: SecureContextOptions | undefined;
  app: Hono;
}

export interface HttpFace {
  port: number;
  useCertificate(tls: SecureContextOptions): void;
  close(): void;
}

export function healthRoutes(databaseReachable: () => Promise<boolean>): Hono {
  return new Hono()
    .get("/healthz", (context) => context.text("ok\n"))
    .get("/readyz", async (context) =>
      (await databaseReachable()) ? context.text("ready\n") : context.text("MongoDB is out of reach\n", 503),
    );
}

export async function startHttp({ host, port, tls, browserTls, app }: HttpOptions): Promise<HttpFace> {
  const listener = getRequestListener(app.fetch, { overrideGlobalObjects: false });
  let fleetContext = tls && createSecureContext(tls);
  const server = tls
    ? createTlsServer(
        {
          ...(browserTls ?? tls),
          SNICallback: (name, done) => done(null, name === SERVER_NAME ? fleetContext : undefined),
        },
        listener,
      )
    : createPlainServer(listener);
  return {
    port: await listen(server, host, port, "--http-port"),
    useCertificate(renewed) {
      if (!tls) return;
      fleetContext = createSecureContext(renewed);
      if (!browserTls) (server as TlsServer).setSecureContext(renewed);
    },
    close() {
      server.close();
      server.closeAllConnections();
    },
  };
}
