import { backoffMs } from "../../client/transport/backoff.ts";
import type { Assignment } from "../../schemas/entities/task.ts";
import { limits } from "../../schemas/limits.ts";
import { pause } from "../../system/async.ts";
import { ignoring, isAbortOf } from "../../system/bugs.ts";

const LEASES_REMEMBERED = 64;
/** A claim is a long poll: the server answers within `limits.longestWaitMs`. */
export const CLAIM_TIMEOUT_MS = limits.longestWaitMs + 30_000;

export interface ClaimOptions {
  /** Asks the server once. Resolves with nothing if it refuses. */
  claim(): Promise<{ assignment: Assignment | null } | undefined>;
  /** The cap on the backoff between claims that bring nothing new. */
  longestPauseMs: number;
  signal: AbortSignal;
  /** Checked before each claim. */
  shouldContinue?(): boolean;
  /** The leases already run, which the server may offer again. The loop adds to it. */
  seenLeases?: string[];
}

/** Yields each new assignment until the signal aborts. The next claim is sent once the caller has run the last. */
export async function* claimLoop(options: ClaimOptions): AsyncGenerator<Assignment> {
  const { claim, longestPauseMs, signal, shouldContinue = () => true, seenLeases = [] } = options;
  for (let emptyClaims = 0; !signal.aborted && shouldContinue(); ) {
    const askedAt = performance.now();
    const assignment = (await claim())?.assignment;
    if (assignment && !seenLeases.includes(assignment.lease_id)) {
      if (seenLeases.push(assignment.lease_id) > LEASES_REMEMBERED) seenLeases.shift();
      emptyClaims = 0;
      yield assignment;
    } else {
      const waitMs = askedAt + Math.min(longestPauseMs, backoffMs(emptyClaims++)) - performance.now();
      if (waitMs > 0) await pause(waitMs, signal).catch(ignoring(isAbortOf(signal)));
    }
  }
}
