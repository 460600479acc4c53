import { signal } from "@preact/signals";
import type { ControllerOperation, Request, Result } from "../../client/transport/controller-api.ts";
import type { DashboardSession } from "../../schemas/entities/access.ts";
import { type ErrorCode, MusterError } from "../../schemas/errors.ts";
import type { WireError } from "../../schemas/protocol/envelope.ts";
import { formatBearer, operationPath } from "../../schemas/protocol/http.ts";
import { ignoring, isAbort, isProblem, isSyntaxError, reportUnless } from "../../system/bugs.ts";

const STORAGE_KEY = "muster.session";
const ANSWER_MS = 20_000;
const SESSION_ENDINGS: Partial<Record<ErrorCode, string>> = {
  revoked: "The key behind this session has been revoked.",
  invalid_token: "Your session has ended.",
};

function storedSession(): DashboardSession | undefined {
  try {
    return JSON.parse(localStorage.getItem(STORAGE_KEY) ?? "null") ?? undefined;
  } catch (error) {
    // A browser may also forbid storage.
    return reportUnless(error, isSyntaxError, (thrown) => thrown instanceof DOMException);
  }
}

/** The credential of this browser. All its tabs share one. */
export const session = signal(storedSession());
/** Why there is no session, for the sign-in page. */
export const signedOutBecause = signal<string | undefined>(undefined);
/** False from a request that got no answer until one that does. */
export const serverReachable = signal(true);

addEventListener("storage", () => {
  const stored = storedSession();
  if (stored?.key_id !== session.value?.key_id) session.value = stored;
});

export function beginSession(granted: DashboardSession): void {
  localStorage.setItem(STORAGE_KEY, JSON.stringify(granted));
  signedOutBecause.value = undefined;
  session.value = granted;
}

export function endSession(reason?: string): void {
  localStorage.removeItem(STORAGE_KEY);
  signedOutBecause.value = reason;
  session.value = undefined;
}

/** A browser reports every network failure as a TypeError. */
export function isFetchFailure(error: unknown): boolean {
  return error instanceof TypeError || isAbort(error);
}

function unreachable(): MusterError {
  return new MusterError("unavailable", "The server did not answer. Check that it runs, and try again.");
}

/** Rejects with MusterError unless the response is a success. */
export async function fetchOrThrow(path: string, init: RequestInit): Promise<Response> {
  const response = await fetch(path, init).catch(ignoring(isFetchFailure));
  if (!response && init.signal?.reason?.name === "AbortError") throw init.signal.reason;
  serverReachable.value = response !== undefined && response.status < 502;
  if (response?.ok) return response;
  const error: WireError | undefined = (await response?.json().catch(ignoring(isFetchFailure, isSyntaxError)))?.error;
  throw error ? new MusterError(error.code, error.message) : unreachable();
}

/** `fetchOrThrow` with the session's credential. A refusal of the credential ends the session. */
export async function fetchAuthorized(path: string, init: RequestInit = {}): Promise<Response> {
  const used = session.peek();
  if (!used) throw new MusterError("invalid_token", "You are signed out.");
  try {
    const authorization = formatBearer({ id: used.key_id, secret: used.secret });
    return await fetchOrThrow(path, { ...init, headers: { authorization } });
  } catch (error) {
    if (error instanceof MusterError && session.peek() === used) {
      const reason = SESSION_ENDINGS[error.code];
      // An operation gives the same codes for a host that is revoked, or a token that has expired.
      if (reason && path === operationPath("keys/self")) endSession(reason);
      else if (reason) await call("keys/self", {}).catch(ignoring(isProblem));
    }
    throw error;
  }
}

export async function call<Name extends ControllerOperation>(
  operation: Name,
  fields: Request<Name>,
  cancel?: AbortSignal,
): Promise<Result<Name>> {
  const signal = AbortSignal.any([AbortSignal.timeout(ANSWER_MS), ...(cancel ? [cancel] : [])]);
  const body = JSON.stringify(fields);
  const response = await fetchAuthorized(operationPath(operation), { method: "POST", body, signal });
  return response.json().catch(() => Promise.reject(unreachable()));
}
