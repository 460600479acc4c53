/** A person who has seen nothing for this long is told what the wait is for. */
export const SLOW_MS = 3000;

/** Waits for the work, and calls back once if it takes long. */
export function ifSlow<T>(work: Promise<T>, onSlow: () => void): Promise<T> {
  const timer = setTimeout(onSlow, SLOW_MS).unref();
  return work.finally(() => clearTimeout(timer));
}
