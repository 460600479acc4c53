import { setTimeout as sleep } from "node:timers/promises";
import type { ErrorHandler } from "../requests/error-handler.ts";
import type { OpenTasks } from "./open-tasks.ts";

const CHECK_EVERY_MS = 2000;

/** Brings the tasks that did not fit in memory into it, as room appears, until the signal aborts. */
export async function loadDeferredTasks(
  tasks: OpenTasks,
  handleError: ErrorHandler,
  stopped: AbortSignal,
): Promise<void> {
  while (!stopped.aborted) {
    try {
      if (tasks.deferredKeys.some((keyId) => tasks.budget.hasRoomFor(keyId))) await tasks.reload();
    } catch (error) {
      if (!stopped.aborted) handleError(error);
    }
    await sleep(CHECK_EVERY_MS, undefined, { ref: false });
  }
}
