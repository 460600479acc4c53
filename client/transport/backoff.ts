import { limits } from "../../schemas/limits.ts";

const FIRST_DELAY_MS = 250;

/** The wait after this many failures in a row. It doubles up to a cap, and jitter spreads out a fleet's reconnects. */
export function backoffMs(failures: number): number {
  const ceiling = Math.min(limits.longestBackoffMs, FIRST_DELAY_MS * 2 ** Math.min(failures, 16));
  return Math.round(ceiling * (0.25 + 0.75 * Math.random()));
}
