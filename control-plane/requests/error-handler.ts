import type { Logger } from "pino";
import { type ErrorCode, MusterError, NotServing } from "../../schemas/errors.ts";
import type { WireError } from "../../schemas/protocol/envelope.ts";
import { isOutage, reportUnlessOutage } from "../storage/outages.ts";

const OUTAGE_LOG_INTERVAL_MS = 10_000;
const HOST_RETRY_AFTER_BUG_MS = 5000;

/** Turns whatever a handler threw into what the caller is told, and logs the failures that are the server's own. */
export type ErrorHandler = (error: unknown) => MusterError;

export function codeOf(error: unknown): ErrorCode {
  if (error instanceof MusterError) return error.code;
  return isOutage(error) ? "unavailable" : "internal";
}

/** An agent exits or drops its result on an unknown code, so `internal` reaches a host as `unavailable` plus a flag. */
export function toWire(error: MusterError, recipient: "host" | "controller"): WireError {
  const { code, message, retryAfterMs } = error;
  if (code === "internal" && recipient === "host") {
    return { code: "unavailable", message, retry_after_ms: HOST_RETRY_AFTER_BUG_MS, internal: true };
  }
  return { code, message, retry_after_ms: retryAfterMs, try_elsewhere: error instanceof NotServing || undefined };
}

/** `explainOutage` gives the cause of an outage, where that is known. */
export function createErrorHandler(log: Logger, explainOutage: () => string | undefined): ErrorHandler {
  let outageLoggedAt = -Infinity;
  return (error) => {
    if (error instanceof MusterError) return error;
    if (!isOutage(error)) {
      reportUnlessOutage(error);
      return new MusterError(
        "internal",
        "The server hit a bug. Please report it, with the stack from the server's log.",
      );
    }
    const cause = explainOutage();
    if (performance.now() - outageLoggedAt > OUTAGE_LOG_INTERVAL_MS) {
      outageLoggedAt = performance.now();
      // The driver's message is left out, since it can quote stored values.
      const { name, code } = error as NodeJS.ErrnoException;
      log.error({ error: name, code }, cause ?? "MongoDB is not answering; requests fail until it does");
    }
    return new MusterError("unavailable", cause ?? "The server cannot reach its database. Try again shortly.", 1000);
  };
}
