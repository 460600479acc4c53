// Whether a device that keeps failing is itself at fault, judged by its peers: the devices that got the same action by
// the same selector. docs/bad-boards.md gives these rules in words.

export const FAILURES_BEFORE_SUSPICION = 3;
/** A streak that the peers' own rate of failure would give more often than this is put down to chance. */
const CHANCE = 0.001;
/** A peer is judged by most of its last few runs, so that one failure does not discredit it. */
const DECIDING_RUNS = 3;
const SHORTEST_OVERDUE_MS = 60_000;
const FIRST_PAUSE_MS = 300_000;
const PAUSE_FACTOR = 4;
const LONGEST_PAUSE_MS = 6 * 3_600_000;

/** One attempt on one device. The times are in milliseconds. */
export interface Run {
  startedAt: number;
  /** Both are absent while it runs. */
  endedAt?: number;
  passed?: boolean;
}

export type EndedRun = Required<Run>;

/** A device's failures in a row, of one action and selector. */
export interface Streak {
  deviceId: string;
  action: string;
  selector: string;
  count: number;
  /** The last `FAILURES_BEFORE_SUSPICION`, oldest first. */
  failures: EndedRun[];
  /** How many of the failures came after a pause. */
  failedTrials: number;
  /** The peers' runs that passed between its last two failures, or were under way at the last. */
  alongside: Run[];
}

/** How many peers pass the work, are still running it after two of the device's failures, and fail it too. */
export interface Evidence {
  passing: number;
  running: number;
  failing: number;
  /** Whether any other device has had this work, even if not lately. */
  hasPeers: boolean;
  suspect: boolean;
}

/** When a suspect device gets one more task, to show whether it has been mended. */
export function nextTrialAt({ failures, failedTrials }: Streak): number {
  const pauseMs = Math.min(FIRST_PAUSE_MS * PAUSE_FACTOR ** failedTrials, LONGEST_PAUSE_MS);
  return (failures.at(-1) as EndedRun).endedAt + pauseMs;
}

/**
 * A board that fails fast would empty the queue before any peer had passed, so outlasting its failures counts too. A run
 * that was overdue before they began is more likely somebody's shell, and says nothing.
 */
function outlasts(runs: Run[], [first, second]: [EndedRun, EndedRun]): boolean {
  const current = runs.at(-1);
  if (!current || current.endedAt !== undefined || current.startedAt > second.startedAt) return false;
  const longest = Math.max(...runs.map(({ startedAt, endedAt = startedAt }) => endedAt - startedAt));
  return first.startedAt - current.startedAt <= Math.max(SHORTEST_OVERDUE_MS, 2 * longest);
}

const countPassed = (runs: Run[]): number => runs.filter(({ passed }) => passed).length;

/** For a streak of at least `FAILURES_BEFORE_SUSPICION`. `peers` has each device's latest runs, oldest first. */
export function weigh(streak: Streak, peers: Iterable<[deviceId: string, runs: Run[]]>): Evidence {
  const failures = streak.failures as [EndedRun, EndedRun];
  let [passing, running, failing, peerRuns, peerPasses] = [0, 0, 0, 0, 0];
  let hasPeers = false;
  for (const [deviceId, runs] of peers) {
    if (deviceId === streak.deviceId) continue;
    hasPeers = true;
    const since = runs.filter(({ endedAt = 0 }) => endedAt >= failures[0].startedAt);
    const deciding = since.slice(-DECIDING_RUNS);
    if (2 * countPassed(deciding) > deciding.length) passing++;
    else if (outlasts(runs, failures)) running++;
    else if (since.length > 0) failing++;
    // A peer that never passes may be another bad board, so it does not show how often the work fails.
    if (countPassed(since) === 0) continue;
    peerRuns += since.length;
    peerPasses += countPassed(since);
  }
  // Passes that all came later may be those of a commit that mended the work.
  const inFavour = running + (countPassed(streak.alongside) > 0 ? passing : 0);
  const byChance = peerRuns > 0 && (1 - peerPasses / peerRuns) ** streak.count > CHANCE;
  return { passing, running, failing, hasPeers, suspect: inFavour > failing && !byChance };
}
