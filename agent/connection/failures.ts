import { WrongServer } from "../../client/transport/pinning.ts";
import {
  ConnectionRefused,
  type ErrorCode,
  HostRefused,
  isRetryable,
  MusterError,
  messageOf,
  Problem,
} from "../../schemas/errors.ts";
import { resetCommand } from "../identity/file.ts";
import type { IdentityStore } from "../identity/store.ts";

const NEW_TOKEN = "start the agent with --join and a new string from `muster token create`.";

const joinAdvice = (stateDir: string): Partial<Record<ErrorCode, string>> => ({
  invalid_token: `The token is unknown, expired or cancelled. Check that it was copied whole, or ${NEW_TOKEN}`,
  token_used: `Another machine has spent the token. Each machine needs its own: ${NEW_TOKEN}`,
  registration_closed: `The server admits hosts by token only: ${NEW_TOKEN}`,
  credential_mismatch:
    "The server knows this instance under another secret, so this state folder is a copy or out of date. " +
    `Run ${resetCommand(stateDir)} and join again.`,
});

function isRevocation(error: unknown): boolean {
  if (error instanceof ConnectionRefused) return error.reason === "revoked";
  return error instanceof MusterError && error.code === "revoked";
}

/** Wider than `isRetryable`: the agent also retries after a server's bug, a wrong server and a refused login. */
export function isWorthRetrying(error: unknown): boolean {
  if (error instanceof ConnectionRefused) return !isRevocation(error);
  return (
    isRetryable(error) || error instanceof WrongServer || (error instanceof MusterError && error.code === "internal")
  );
}

/** Whether the server refused this request to join, as opposed to a revoked host or a temporary failure. */
export function isJoinRefusal(error: unknown): boolean {
  return error instanceof MusterError && !isWorthRetrying(error) && !isRevocation(error);
}

/** What to tell the operator about a failure that the agent will retry. */
export function explainRetry(error: unknown, { current, stateDir }: IdentityStore): string {
  const hostId = current.host_id;
  const reason = error instanceof ConnectionRefused ? error.reason : undefined;
  if (reason === "twin") {
    return (
      `Another agent is connected as ${hostId}, so one of the two runs on a copied disk or state folder. ` +
      `If this is the copy, stop it and run ${resetCommand(stateDir)} to give it its own identity.`
    );
  }
  if (reason === "bad_credential" && hostId) {
    return (
      `The server does not accept the secret of ${hostId}. The host may have been recovered on another machine, or ` +
      "the server's database restored from an older backup. To join again, stop the agent, " +
      `run ${resetCommand(stateDir)} and ${NEW_TOKEN}`
    );
  }
  return messageOf(error);
}

/** The error that the agent ends with. */
export function explainFatal(error: unknown, { current, stateDir }: IdentityStore): unknown {
  const hostId = current.host_id;
  if (isRevocation(error)) {
    return new HostRefused(
      `${hostId ? `Host ${hostId}` : "This host"} has been revoked, and can never connect again. ` +
        `To join as a new host, run ${resetCommand(stateDir)} and ${NEW_TOKEN}`,
    );
  }
  if (!(error instanceof MusterError)) return error;
  const advice = joinAdvice(stateDir)[error.code];
  const message = `The server refused to admit this host (${error.code}). ${advice ?? error.message}`;
  return advice ? new HostRefused(message) : new Problem(message);
}
