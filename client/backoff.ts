const FIRST_DELAY_MS = 250;

/** No client waits longer than this between attempts, so a server that is back sees all its hosts within it. */
export const LONGEST_BACKOFF_MS = 15_000;

/** The wait after this many failures in a row. It doubles up to a cap, and jitter spreads a fleet's return. */
export function backoffMs(failures: number): number {
  const ceiling = Math.min(LONGEST_BACKOFF_MS, FIRST_DELAY_MS * 2 ** Math.min(failures, 16));
  return Math.round(ceiling * (0.25 + 0.75 * Math.random()));
}
