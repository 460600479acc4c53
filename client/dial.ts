import { ConnectionRefused, MusterError } from "../schemas/errors.ts";
import type { Profile } from "../schemas/profile.ts";
import { Connection, type ConnectionOptions } from "./connection.ts";

const CONNECT_TIMEOUT_MS = 10_000;

/** Whether the same request could succeed later with nothing changed on this side. */
export function isPassing(error: unknown): boolean {
  if (error instanceof ConnectionRefused) return error.reason === "unavailable";
  return error instanceof MusterError && (error.code === "unavailable" || error.code === "rate_limited");
}

/** Connects as a controller to the first of the profile's servers that answers. */
export async function dial(
  { urls, ca, key_id, secret }: Profile,
  options: Pick<ConnectionOptions<"controller">, "onMessage" | "signal"> = {},
): Promise<Connection<"controller">> {
  const failures: unknown[] = [];
  for (const url of urls) {
    try {
      const credential = { id: key_id, secret };
      const scope = "controller";
      return await Connection.open({ url, ca, scope, credential, connectTimeoutMs: CONNECT_TIMEOUT_MS, ...options });
    } catch (error) {
      if (error instanceof ConnectionRefused && !isPassing(error)) throw error;
      failures.push(error);
    }
  }
  throw failures.findLast(isPassing) ?? failures[0];
}
