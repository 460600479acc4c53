import type { IncomingMessage } from "node:http";
import { type Context, Hono } from "hono";
import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { LOGIN_PATH, operationPath } from "../../schemas/protocol/http.ts";
import { isLibraryError, reportUnless } from "../../system/bugs.ts";
import type { Keys } from "../access/keys.ts";
import type { Operator } from "../model/operator.ts";
import type { FreshnessGate } from "../requests/freshness-gate.ts";
import { parseBody, validate } from "../requests/parsing.ts";
import { isLongPoll, type Routes } from "../requests/routes.ts";
import type { HttpEnvironment } from "./app.ts";

async function readUpTo(incoming: IncomingMessage, maxBytes: number): Promise<Buffer> {
  const chunks: Buffer[] = [];
  let bytes = 0;
  try {
    for await (const chunk of incoming.iterator({ destroyOnReturn: false })) {
      bytes += chunk.length;
      if (bytes > maxBytes) break;
      chunks.push(chunk);
    }
  } catch (error) {
    reportUnless(error, isLibraryError);
    throw new MusterError("invalid_request", "The request broke off.");
  }
  if (bytes > maxBytes)
    throw new MusterError("invalid_request", `A request can be at most ${maxBytes} bytes. Send less.`);
  return Buffer.concat(chunks);
}

/** An empty body stands for no fields. */
async function fieldsOf({ env }: Context<HttpEnvironment>, maxBytes: number): Promise<Record<string, unknown>> {
  if (env.incoming.headers.expect) env.outgoing.writeContinue();
  const body = await readUpTo(env.incoming, maxBytes);
  return body.length === 0 ? {} : parseBody(body);
}

/** The controllers' operations over HTTP, through the same routes as over MQTT, and the dashboard's login. */
export function operationRoutes(routes: Routes<Operator>, keys: Keys, freshness: FreshnessGate): Hono<HttpEnvironment> {
  const app = new Hono<HttpEnvironment>();
  for (const [name, route] of routes) {
    app.post(operationPath(name), async (context) => {
      const caller = context.get("caller");
      if (caller.kind === "host") throw new MusterError("forbidden", `${name} needs a key. A host cannot call it.`);
      const request = validate(route, await fieldsOf(context, limits.packetBytes));
      const outcome = Promise.resolve(route.handle(request, caller.operator));
      const result = await (isLongPoll(request) ? freshness.interruptible(outcome) : outcome);
      await freshness.requireFreshForReply();
      return context.json(result as object);
    });
  }
  return app.post(LOGIN_PATH, async (context) => {
    const { code } = await fieldsOf(context, limits.connectPacketBytes);
    if (typeof code !== "string") throw new MusterError("invalid_request", "code: must be the code from a login link.");
    return context.json(await keys.logIn(code));
  });
}
