import { isUtf8 } from "node:buffer";
import { MusterError } from "../../schemas/errors.ts";
import { describeFaults } from "../../schemas/fields.ts";
import { isSyntaxError, reportUnless } from "../../system/bugs.ts";
import type { Route } from "./routes.ts";

/** Reporting every error in a list of 10,000 empty objects would block the server. Zod's own `validate` sets this. */
const FIRST_FAULT: object = { abortEarly: true };

export function parseBody(payload: Buffer): Record<string, unknown> {
  let body: unknown;
  try {
    body = isUtf8(payload) ? JSON.parse(payload.toString()) : undefined;
  } catch (error) {
    // The parser's message would quote the payload, which may hold a secret.
    reportUnless(error, isSyntaxError);
  }
  if (typeof body === "object" && body !== null && !Array.isArray(body)) return body as Record<string, unknown>;
  throw new MusterError("invalid_request", "The payload must be one JSON object, in UTF-8.");
}

export function validate<Caller>({ request }: Route<Caller>, body: object): unknown {
  const parsed = request.safeParse(body, FIRST_FAULT);
  if (!parsed.success) throw new MusterError("invalid_request", describeFaults(parsed.error));
  return parsed.data;
}
