import { MongoError } from "mongodb";
import type { Logger } from "pino";
import type { WireError } from "../../schemas/envelope.ts";
import { MusterError, NotServing } from "../../schemas/errors.ts";

const OUTAGE_LOG_INTERVAL_MS = 10_000;

/** Turns whatever a handler threw into what the caller is told, and logs the failures that are the server's own. */
export type Explain = (error: unknown) => MusterError;

export function toWire(error: MusterError): WireError {
  const { code, message, retryAfterMs } = error;
  return { code, message, retry_after_ms: retryAfterMs, try_elsewhere: error instanceof NotServing || undefined };
}

export function explainFailures(log: Logger): Explain {
  let outageLoggedAt = -Infinity;
  return (error) => {
    if (error instanceof MusterError) return error;
    if (!(error instanceof MongoError)) {
      log.error({ err: error }, "A request failed unexpectedly");
      return new MusterError("unavailable", "The server failed to handle the request. Its log has the cause.", 1000);
    }
    if (performance.now() - outageLoggedAt > OUTAGE_LOG_INTERVAL_MS) {
      outageLoggedAt = performance.now();
      // The driver's message is left out, since it can quote stored values.
      log.error({ error: error.name, code: error.code }, "MongoDB is not answering; requests fail until it does");
    }
    return new MusterError("unavailable", "The server cannot reach its database. Try again shortly.", 1000);
  };
}
