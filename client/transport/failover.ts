import type { TLSSocket } from "node:tls";
import { isRetryable } from "../../schemas/errors.ts";
import { ignoring, isLibraryError } from "../../system/bugs.ts";
import type { ConnectionOptions } from "./connection.ts";
import { firstAnswer, type RaceTiming } from "./first-answer.ts";
import { connectVerified, WrongServer } from "./pinning.ts";

/** The options of `Connection.open` that every login shares. Nothing has been sent on the socket yet. */
export type Endpoint = Pick<ConnectionOptions<"join">, "url" | "socket" | "ca" | "connectTimeoutMs" | "signal">;

interface Failover<Result> extends RaceTiming {
  ca: string | undefined;
  logIn(endpoint: Endpoint): Promise<Result>;
  maxLogins?: number;
}

/**
 * Logs in at the first address that accepts. Handshakes race, but logins go one at a time, so that a host is never
 * taken for a duplicate of itself. Resolves with undefined, and each address's error in `failures`, if none accepts.
 * Rejects on an error that another address would not cure, such as a bad credential.
 */
export async function logInToAny<Result>(
  urls: string[],
  failures: Map<string, unknown>,
  { ca, logIn, maxLogins = Infinity, ...timing }: Failover<Result>,
): Promise<Result | undefined> {
  const reach = async (url: string, signal: AbortSignal): Promise<TLSSocket> =>
    (await connectVerified({ url, ca }, "mqtt", signal)).on("error", ignoring(isLibraryError));
  for (let logins = 0; logins < maxLogins; logins++) {
    const first = await firstAnswer(urls, failures, { ...timing, reach, discard: (socket) => socket.destroy() });
    if (!first) break;
    const { url, answer: socket } = first;
    try {
      return await logIn({ url, socket, ca, connectTimeoutMs: timing.timeoutMs, signal: timing.signal });
    } catch (error) {
      if (!isRetryable(error) && !(error instanceof WrongServer)) throw error;
      failures.set(url, error);
    }
  }
  return undefined;
}
