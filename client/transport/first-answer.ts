export interface RaceTiming {
  /** How long one address is tried alone before the next is tried in parallel. */
  headStartMs: number;
  timeoutMs: number;
  signal?: AbortSignal | undefined;
}

interface Race<Answer> extends RaceTiming {
  /** Must give up when the signal aborts. */
  reach(url: string, signal: AbortSignal): Promise<Answer>;
  /** Disposes of an answer that lost the race. */
  discard?(answer: Answer): void;
}

/**
 * The first of the addresses to answer, so that one which is frozen or unreachable costs only its head start.
 * The first address, which may be the only one that can work, is tried again while others hang.
 * Undefined if none does. Addresses that fail are added to `failures`, and those already in it are left out.
 */
export function firstAnswer<Answer>(
  urls: string[],
  failures: Map<string, unknown>,
  { reach, discard, headStartMs, timeoutMs, signal }: Race<Answer>,
): Promise<{ url: string; answer: Answer } | undefined> {
  const untried = urls.filter((url) => !failures.has(url));
  const [best] = untried;
  const running = new Set<AbortController>();
  const abortAll = (): void => {
    for (const attempt of running) attempt.abort();
  };
  let headStart: NodeJS.Timeout | undefined;
  let retry: NodeJS.Timeout | undefined;
  let won = false;
  signal?.addEventListener("abort", abortAll);

  return new Promise<{ url: string; answer: Answer } | undefined>((resolve) => {
    async function tryNext(): Promise<void> {
      clearTimeout(headStart);
      const url = signal?.aborted ? undefined : untried.shift();
      if (url === undefined) return running.size === 0 ? resolve(undefined) : undefined;
      const attempt = new AbortController();
      const deadline = setTimeout(() => attempt.abort(), timeoutMs);
      running.add(attempt);
      headStart = setTimeout(tryNext, headStartMs);
      try {
        const answer = await reach(url, attempt.signal);
        if (won) discard?.(answer);
        else failures.delete(url);
        won = true;
        resolve({ url, answer });
      } catch (error) {
        if (!won) failures.set(url, error);
      }
      clearTimeout(deadline);
      running.delete(attempt);
      if (won) return;
      void tryNext();
      if (url !== best || running.size === 0) return;
      retry = setTimeout(() => {
        untried.push(url);
        void tryNext();
      }, headStartMs);
    }
    void tryNext();
  }).finally(() => {
    clearTimeout(headStart);
    clearTimeout(retry);
    signal?.removeEventListener("abort", abortAll);
    abortAll();
  });
}
