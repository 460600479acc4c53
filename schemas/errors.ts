/** Every code that a reply can carry, with what it means. */
export const errorCodes = {
  invalid_request: "The request is malformed. The message names the field.",
  invalid_token: "The token is unknown, expired or cancelled.",
  token_used: "Another machine has spent the token.",
  credential_mismatch: "The instance is already enrolled with another secret.",
  registration_closed: "The server admits hosts by token only.",
  revoked: "The host or key has been revoked, or the key has expired.",
  forbidden: "The caller may not do this.",
  not_found: "No such thing exists, or it belongs to someone else.",
  conflict: "The request contradicts the current state.",
  rejected: "No device that matches would accept the task's parameters or files.",
  lease_lost: "The lease has ended.",
  rate_limited: "A limit was reached. Try again after `retry_after_ms`.",
  unavailable: "The server or its database is out of reach. The request may have taken effect; repeat it.",
  internal: "The server hit a bug, and its log has the stack. The request may have taken effect.",
} as const;

export type ErrorCode = keyof typeof errorCodes;

/** A failure whose message is written for a person: it names the cause and the next step, and needs no stack. */
export class Problem extends Error {
  override name = "Problem";
}

/** The server will not have this host. Starting the agent again cannot help. */
export class HostRefused extends Problem {}

/** A refusal that crosses the wire. */
export class MusterError extends Problem {
  override name = "MusterError";
  readonly code: ErrorCode;
  readonly retryAfterMs: number | undefined;

  constructor(code: ErrorCode, message: string, retryAfterMs?: number) {
    super(message);
    this.code = code;
    this.retryAfterMs = retryAfterMs;
  }
}

/** The server is stopping or cannot reach its database. The request had no effect, so another server may be tried. */
export class NotServing extends MusterError {
  constructor(message: string, retryAfterMs?: number) {
    super("unavailable", message, retryAfterMs);
  }
}

/** CONNACK return codes. `twin` is a duplicate host: the keys are also the labels of a metric, so they are fixed. */
export const connackCodes = { twin: 2, unavailable: 3, bad_credential: 4, revoked: 5 } as const;

export type RefusalReason = keyof typeof connackCodes;

const refusalMessages: Record<RefusalReason, string> = {
  twin: "Another agent with this host's identity is connected.",
  unavailable: "The server cannot reach its database, or is stopping. Try again shortly.",
  bad_credential: "The server does not know this credential.",
  revoked: "This credential has been revoked, or has expired.",
};

/** A connection that the server turned away at CONNECT. */
export class ConnectionRefused extends Problem {
  override name = "ConnectionRefused";
  readonly reason: RefusalReason;

  constructor(reason: RefusalReason) {
    super(refusalMessages[reason]);
    this.reason = reason;
  }
}

/** Whether the same request could succeed later, with nothing changed on this side. */
export function isRetryable(error: unknown): boolean {
  if (error instanceof ConnectionRefused) return error.reason === "unavailable";
  return error instanceof MusterError && (error.code === "unavailable" || error.code === "rate_limited");
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
