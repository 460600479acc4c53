import { failureCauses, type Task } from "../../schemas/task.ts";

export const LAB_FAULT_EXIT_CODE = 125;
export const CANCELLED_EXIT_CODE = 130;
const TIMEOUT_EXIT_CODE = 124;
const REJECTED_EXIT_CODE = 126;

/** The action's own code where it has one. 125 always means the lab, so an action that gives 125 gets 1. */
export function exitCodeOf({ state, cause, attempts }: Task): number {
  if (state === "succeeded") return 0;
  if (state === "cancelled") return CANCELLED_EXIT_CODE;
  if (cause === "timeout") return TIMEOUT_EXIT_CODE;
  if (cause === "rejected") return REJECTED_EXIT_CODE;
  if (cause !== "action") return LAB_FAULT_EXIT_CODE;
  const code = attempts.at(-1)?.exit_code ?? 1;
  return code >= 1 && code <= 255 && code !== LAB_FAULT_EXIT_CODE ? code : 1;
}

/** Why a task did not succeed, in the host's words too if it gave any. Empty if it did. */
export function describeFailure({ cause, attempts }: Task): string {
  const last = attempts.at(-1);
  if (!cause) return "";
  const exit = cause === "action" && last?.exit_code ? `Its exit code was ${last.exit_code}.` : undefined;
  return [failureCauses[cause], (last?.cause === cause && last.message) || exit].filter(Boolean).join(" ");
}
