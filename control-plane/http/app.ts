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
import { type Explain, toWire } from "../requests/failures.ts";
import type { FreshnessGate } from "../requests/freshness-gate.ts";

export type HttpCaller = { kind: "host"; hostId: string } | { kind: "controller"; operator: Operator };

export interface HttpEnvironment {
  /** `vouchFor` says that a connection has shown a credential, so it is never closed to make room. */
  Bindings: HttpBindings & { vouchFor(socket: Socket): void };
  Variables: { caller: HttpCaller };
}

export type HttpApp = Hono<HttpEnvironment>;

interface Parts {
  /** Rejects with ConnectionRefused. It calls `close` if the credential is revoked before `ended` is called. */
  authenticate(
    credential: Credential,
    address: string,
    close: () => void,
  ): Promise<{ caller: HttpCaller; ended(): void }>;
  databaseReachable(): Promise<boolean>;
  gate: FreshnessGate;
  explain: Explain;
}

export function isHostId(id = ""): boolean {
  return id.startsWith("h_");
}

function refusal({ reason, message }: ConnectionRefused): MusterError {
  if (reason === "revoked") return new MusterError("revoked", message);
  return new MusterError("invalid_token", `${message} Send the header "Authorization: Bearer ID.SECRET".`);
}

/** Anyone may ask for these, so each is worked out only once. */
function servedOnceMade(make: () => object): Handler {
  let text: string | undefined;
  return (context) => {
    text ??= JSON.stringify(make());
    return context.body(text, 200, { "content-type": "application/json" });
  };
}

/** The health checks, the API's descriptions, and the gate in front of `/v1/`. The caller adds the routes behind it. */
export function httpApp({ authenticate, databaseReachable, gate, explain }: Parts): HttpApp {
  return new Hono<HttpEnvironment>()
    .get("/healthz", (context) => context.text("ok\n"))
    .get("/readyz", async (context) => {
      if (gate.draining) return context.text("stopping\n", 503);
      const ready = (await gate.opens()) && (await databaseReachable());
      return ready ? context.text("ready\n") : context.text("MongoDB is out of reach\n", 503);
    })
    .get(
      "/openapi.json",
      servedOnceMade(() => openApiDocument(version)),
    )
    .get(
      "/asyncapi.json",
      servedOnceMade(() => asyncApiDocument(version)),
    )
    .use("/v1/*", async (context, next) => {
      const credential = parseBearer(context.req.header("authorization"));
      if (!credential) throw new ConnectionRefused("bad_credential");
      const { socket } = context.env.incoming;
      await gate.letIn();
      const { caller, ended } = await authenticate(credential, addressOf(socket), () => socket.destroy());
      context.env.vouchFor(socket);
      context.set("caller", caller);
      await next().finally(ended);
    })
    .notFound(() => {
      throw new MusterError("not_found", "There is nothing at this path for this method.");
    })
    .onError((error, context) => {
      const failure = error instanceof ConnectionRefused ? refusal(error) : explain(error);
      const { code, retryAfterMs } = failure;
      if (httpStatusOf[code] === 401) context.header("www-authenticate", "Bearer");
      if (retryAfterMs) context.header("retry-after", `${Math.ceil(retryAfterMs / 1000)}`);
      const recipient = isHostId(parseBearer(context.req.header("authorization"))?.id) ? "host" : "controller";
      return context.json({ error: toWire(failure, recipient) }, httpStatusOf[code]);
    });
}
