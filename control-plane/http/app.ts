import type { Socket } from "node:net";
import type { HttpBindings } from "@hono/node-server";
import { type Handler, Hono } from "hono";
import { asyncApiDocument } from "../../schemas/api-docs/asyncapi.ts";
import { openApiDocument } from "../../schemas/api-docs/openapi.ts";
import { ConnectionRefused, MusterError } from "../../schemas/errors.ts";
import { type Credential, httpStatusOf, parseBearer } from "../../schemas/protocol/http.ts";
import { addressOf } from "../../system/listen.ts";
import { version } from "../../system/version.ts";
import type { Operator } from "../model/operator.ts";
import { releaseRoutes } from "../releases/served-release.ts";
import { type ErrorHandler, toWire } from "../requests/error-handler.ts";
import type { FreshnessGate } from "../requests/freshness-gate.ts";

export type HttpCaller = { kind: "host"; hostId: string } | { kind: "controller"; operator: Operator };

export type AuthenticatedCaller = { caller: HttpCaller; release(): void };

export interface HttpEnvironment {
  /** `markAuthenticated` exempts a connection from being closed to make room for others. */
  Bindings: HttpBindings & { markAuthenticated(socket: Socket): void };
  Variables: { caller: HttpCaller };
}

export type HttpApp = Hono<HttpEnvironment>;

interface Parts {
  /** Rejects with ConnectionRefused. Until `release` is called, it calls `close` if the credential is revoked. */
  authenticate(credential: Credential, address: string, close: () => void): Promise<AuthenticatedCaller>;
  databaseReachable(): Promise<boolean>;
  /** Why the database is down, if that is known. Anyone may read it. */
  outageCause?(): string | undefined;
  freshness: FreshnessGate;
  handleError: ErrorHandler;
}

export function isHostId(id = ""): boolean {
  return id.startsWith("h_");
}

function refusal({ reason, message }: ConnectionRefused): MusterError {
  if (reason === "revoked") return new MusterError("revoked", message);
  return new MusterError("invalid_token", `${message} Send the header "Authorization: Bearer ID.SECRET".`);
}

/** These need no credential, so each is generated only once. */
function servedOnceMade(make: () => object): Handler {
  let text: string | undefined;
  return (context) => {
    text ??= JSON.stringify(make());
    return context.body(text, 200, { "content-type": "application/json" });
  };
}

/** The health checks, the API's descriptions, the release, and authentication for `/v1/`. The caller adds the other routes. */
export function httpApp({ authenticate, databaseReachable, outageCause, freshness, handleError }: Parts): HttpApp {
  return new Hono<HttpEnvironment>()
    .get("/healthz", (context) => context.text("ok\n"))
    .get("/readyz", async (context) => {
      if (freshness.draining) return context.text("stopping\n", 503);
      const ready = (await freshness.waitUntilFresh()) && (await databaseReachable());
      if (ready) return context.text("ready\n");
      const cause = outageCause?.();
      return context.text(`MongoDB is out of reach\n${cause ? `${cause}\n` : ""}`, 503);
    })
    .get(
      "/openapi.json",
      servedOnceMade(() => openApiDocument(version)),
    )
    .get(
      "/asyncapi.json",
      servedOnceMade(() => asyncApiDocument(version)),
    )
    .route("/", releaseRoutes())
    .use("/v1/*", async (context, next) => {
      const credential = parseBearer(context.req.header("authorization"));
      if (!credential) throw new ConnectionRefused("bad_credential");
      const { socket } = context.env.incoming;
      await freshness.requireFresh();
      const { caller, release } = await authenticate(credential, addressOf(socket), () => socket.destroy());
      context.env.markAuthenticated(socket);
      context.set("caller", caller);
      await next().finally(release);
    })
    .notFound(() => {
      throw new MusterError("not_found", "There is nothing at this path for this method.");
    })
    .onError((error, context) => {
      const failure = error instanceof ConnectionRefused ? refusal(error) : handleError(error);
      const { code, retryAfterMs } = failure;
      if (httpStatusOf[code] === 401) context.header("www-authenticate", "Bearer");
      if (retryAfterMs) context.header("retry-after", `${Math.ceil(retryAfterMs / 1000)}`);
      const recipient = isHostId(parseBearer(context.req.header("authorization"))?.id) ? "host" : "controller";
      return context.json({ error: toWire(failure, recipient) }, httpStatusOf[code]);
    });
}
