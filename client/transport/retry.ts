import { setTimeout as sleep } from "node:timers/promises";
import { isRetryable, MusterError } from "../../schemas/errors.ts";
import { backoffMs } from "./backoff.ts";

/** How long a step of a longer job keeps trying: enough to ride out a restart of the server. */
export const RETRY_FOR_MS = 120_000;

export interface RetryOptions {
  /** How long to keep trying while the server is unavailable. Only what is safe to repeat is repeated. */
  retryMs?: number;
  /** Ends the retries. */
  signal?: AbortSignal | undefined;
  /** Called with the first failure that is going to be retried. */
  onRetry?: ((error: Error) => void) | undefined;
}

/** Rejects with the last failure once trying again is no use, the time is up, or the signal has aborted. */
export async function retrying<Value>(
  attempt: () => Promise<Value>,
  { retryMs = 0, signal, onRetry }: RetryOptions,
  repeatable: (error: unknown) => boolean = () => true,
): Promise<Value> {
  let deadline: number | undefined;
  for (let failures = 0; ; failures++) {
    try {
      return await attempt();
    } catch (error) {
      deadline ??= performance.now() + retryMs;
      const delayMs = Math.max(backoffMs(failures), (error instanceof MusterError && error.retryAfterMs) || 0);
      if (!isRetryable(error) || !repeatable(error) || signal?.aborted || performance.now() + delayMs > deadline)
        throw error;
      if (failures === 0) onRetry?.(error as Error);
      await sleep(delayMs, undefined, { signal }).catch(() => Promise.reject(error));
    }
  }
}
