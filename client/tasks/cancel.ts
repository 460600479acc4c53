import type { ControllerApi, Request } from "../transport/controller-api.ts";
import { RETRY_FOR_MS } from "../transport/retry.ts";

/** A selector on the tasks' labels and pool, the key that submitted them, or both. */
export type TaskFilter = Omit<Request<"tasks/cancel-matching">, "dry_run">;

/** Cancels the unfinished tasks and reservations that match, and resolves with how many there were. */
export async function cancelMatching(controller: ControllerApi, filter: TaskFilter): Promise<number> {
  let cancelled = 0;
  let { cursor } = filter;
  do {
    const reply = await controller.request("tasks/cancel-matching", { ...filter, cursor }, { retryMs: RETRY_FOR_MS });
    cancelled += reply.count;
    cursor = reply.cursor;
  } while (cursor);
  return cancelled;
}
