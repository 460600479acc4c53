/** The pool of the hosts that `muster simulate` makes. */
export const SIMULATED_POOL = "simulated";

/** Their only action. No real work has this name, so not even a task for any pool can land on one. */
export const SIMULATED_ACTION = "simulated-test";

/** How the instance ids of one run's hosts start, or with no run those of every run. */
export function simulatedInstancePrefix(run?: string): string {
  return run ? `simulated-${run}-` : "simulated-";
}
