import type { Task } from "../../schemas/entities/task.ts";
import { failureCauses } from "../../schemas/entities/work-constants.ts";
import { MusterError, Problem } from "../../schemas/errors.ts";
import { CANCELLED_EXIT_CODE, LAB_FAULT_EXIT_CODE } from "../exit-codes.ts";
import { escapeControls, printToStderr, waitingFor } from "../terminal.ts";

const TIMEOUT_EXIT_CODE = 124;
export const REJECTED_EXIT_CODE = 126;

/** The server has refused a task's parameters or files, as the host would have. */
export function isRejection(error: unknown): error is MusterError {
  return error instanceof MusterError && error.code === "rejected";
}

/** The action's own code where it has one. 125 always means the lab, so an action that gives 125 gets 1. */
export function exitCodeOf({ state, cause, attempts }: Task): number {
  if (state === "succeeded") return attempts.at(-1)?.upload_error ? LAB_FAULT_EXIT_CODE : 0;
  if (state === "cancelled") return CANCELLED_EXIT_CODE;
  if (cause === "timeout") return TIMEOUT_EXIT_CODE;
  if (cause === "rejected") return REJECTED_EXIT_CODE;
  if (cause !== "action") return LAB_FAULT_EXIT_CODE;
  const code = attempts.at(-1)?.exit_code ?? 1;
  return code >= 1 && code <= 255 && code !== LAB_FAULT_EXIT_CODE ? code : 1;
}

/** Waits for a download. If that fails, a task that had failed already keeps its own exit code. */
export async function awaitDownload(task: Task, download: Promise<unknown>): Promise<boolean> {
  try {
    await waitingFor(`the files of ${task.task_id}`, download);
    return true;
  } catch (error) {
    if (exitCodeOf(task) === 0 || !(error instanceof Problem)) throw error;
    printToStderr(escapeControls(`muster: ${error.message}`));
    return false;
  }
}

/** What went wrong with a task, with the host's message if it gave one. Empty if nothing did. */
export function describeFailure({ task_id, cause, attempts, holds, stopping }: Task): string {
  const last = attempts.at(-1);
  if (!cause) return last?.upload_error ?? "";
  const runsOn = holds && !stopping && `It may still be running. To stop it: \`muster tasks cancel ${task_id}\`.`;
  const exit = cause === "action" && last?.exit_code ? `Its exit code was ${last.exit_code}.` : undefined;
  const message = last?.cause === cause && last.message;
  // A host may stop a run by itself, and then its message is the whole reason.
  const general = cause === "cancelled" && message ? undefined : failureCauses[cause];
  return [general, message || exit, last?.upload_error, runsOn].filter(Boolean).join(" ");
}
