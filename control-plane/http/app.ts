import type { HttpBindings } from "@hono/node-server";
import { Hono } from "hono";
import { ConnectionRefused, MusterError } from "../../schemas/errors.ts";
import { type Credential, httpStatusOf, parseBearer } from "../../schemas/http.ts";
import { addressOf } from "../../system/listen.ts";
import type { Operator } from "../access/operator.ts";
import type { Explain } from "../requests/failures.ts";

export type HttpCaller = { kind: "host"; hostId: string } | { kind: "controller"; operator: Operator };

export interface HttpEnvironment {
  Bindings: HttpBindings;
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
  explain: Explain;
}

function refusal({ reason, message }: ConnectionRefused): MusterError {
  if (reason === "revoked") return new MusterError("revoked", message);
  return new MusterError("invalid_token", `${message} Send the header "Authorization: Bearer ID.SECRET".`);
}

/** The health checks, and the gate in front of `/v1/`. The caller adds the routes behind it. */
export function httpApp({ authenticate, databaseReachable, explain }: Parts): HttpApp {
  return new Hono<HttpEnvironment>()
    .get("/healthz", (context) => context.text("ok\n"))
    .get("/readyz", async (context) =>
      (await databaseReachable()) ? context.text("ready\n") : context.text("MongoDB is out of reach\n", 503),
    )
    .use("/v1/*", async (context, next) => {
      const credential = parseBearer(context.req.header("authorization"));
      if (!credential) throw new ConnectionRefused("bad_credential");
      const { socket } = context.env.incoming;
      const { caller, ended } = await authenticate(credential, addressOf(socket), () => socket.destroy());
      context.set("caller", caller);
      await next().finally(ended);
    })
    .notFound(() => {
      throw new MusterError("not_found", "There is nothing at this path for this method.");
    })
    .onError((error, context) => {
      const { code, message, retryAfterMs } = error instanceof ConnectionRefused ? refusal(error) : explain(error);
      return context.json({ error: { code, message, retry_after_ms: retryAfterMs } }, httpStatusOf[code]);
    });
}
