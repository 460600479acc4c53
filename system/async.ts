import type { LimitFunction } from "p-limit";

const LONGEST_TIMER_MS = 2 ** 31 - 1;

/** For work that nothing may stop. Each use gets its own, since a shared one would gather every device's listeners. */
export function never(): AbortSignal {
  return new AbortController().signal;
}

/** Calls back at a time on the monotonic clock, however far off. Returns the way to call it off. */
export function at(time: number, callback: () => void): () => void {
  let timer: NodeJS.Timeout;
  function arm(): void {
    const left = Math.ceil(time - performance.now());
    timer = setTimeout(
      () => (performance.now() < time ? arm() : callback()),
      Math.min(Math.max(left, 1), LONGEST_TIMER_MS),
    );
  }
  arm();
  return () => clearTimeout(timer);
}

/** Calls the listener when the signal aborts, or at once if it has. Returns the way to stop listening. */
export function onAbort(signal: AbortSignal, listener: () => void): () => void {
  if (signal.aborted) listener();
  else signal.addEventListener("abort", listener, { once: true });
  return () => signal.removeEventListener("abort", listener);
}

/** Stops waiting for the work, which itself goes on, and rejects with the signal's reason. */
export function unlessAborted<T>(work: Promise<T>, signal: AbortSignal): Promise<T> {
  return new Promise((resolve, reject) => {
    const stopListening = onAbort(signal, () => reject(signal.reason));
    work.then(resolve, reject).finally(stopListening);
  });
}

/** Whether the work settled in time. */
export function within(ms: number, work: Promise<unknown>): Promise<boolean> {
  return new Promise((resolve) => {
    const timer = setTimeout(resolve, ms, false);
    const settled = (): void => {
      clearTimeout(timer);
      resolve(true);
    };
    work.then(settled, settled);
  });
}

/** A sleep that rejects with the signal's own reason. */
export function pause(ms: number, signal: AbortSignal): Promise<void> {
  let timer: NodeJS.Timeout;
  const slept = new Promise<void>((resolve) => {
    timer = setTimeout(resolve, ms);
  });
  return unlessAborted(slept, signal).finally(() => clearTimeout(timer));
}

/** Gives the work a signal that also aborts, with the reason given, once the time is up. */
export async function withTimeLimit<T>(
  ms: number | undefined,
  reason: () => Error,
  signal: AbortSignal,
  work: (signal: AbortSignal) => Promise<T>,
): Promise<T> {
  if (ms === undefined) return work(signal);
  const limit = new AbortController();
  const stopListening = onAbort(signal, () => limit.abort(signal.reason));
  const timer = setTimeout(() => limit.abort(reason()), ms);
  try {
    return await work(limit.signal);
  } finally {
    clearTimeout(timer);
    stopListening();
  }
}

/** A wait that other code can cut short. It serves one waiter, and a `wake` while nobody waits does nothing. */
export class Sleeper {
  #wake = (): void => {};

  /** Resolves at the next `wake`, or at a time on the monotonic clock. */
  sleep(until?: number): Promise<void> {
    return new Promise((resolve) => {
      const cancelTimer = until === undefined ? undefined : at(until, resolve);
      this.#wake = () => {
        cancelTimer?.();
        resolve();
      };
    });
  }

  readonly wake = (): void => this.#wake();
}

/** Waits for a slot, for work that does not fit in one callback. Resolves with the function that frees it. */
export async function acquireSlot(limit: LimitFunction, signal: AbortSignal): Promise<() => void> {
  let release = (): void => {};
  const released = new Promise<void>((resolve) => {
    release = resolve;
  });
  const acquired = new Promise<void>((resolve) => {
    void limit(() => {
      resolve();
      return released;
    });
  });
  try {
    await unlessAborted(acquired, signal);
    return release;
  } catch (error) {
    release();
    throw error;
  }
}
