import { remark } from "../lifecycle.ts";
import type { Change } from "../storage/entity.ts";
import { fromNow, requestStop } from "../tasks/changes.ts";
import type { TaskRecord } from "../tasks/record.ts";
import { isHeld } from "./standing.ts";

const CAUSES = { released: "Its holder released it.", expired: "Its time ran out." };

/** The host has set the device up, so the holder may use it and its time begins. */
export function grant(task: TaskRecord): Change<TaskRecord> | undefined {
  if (!task.preparing || task.stopping || !task.lease) return undefined;
  return {
    preparing: undefined,
    hold_until: task.hold_ms === undefined ? undefined : fromNow(task.hold_ms),
    ...(task.outlives_client && { client_lease_ms: undefined, client_expires_at: undefined }),
    history: [remark(task.state, "grant", { cause: "The host has set the device up.", by: task.lease.host_id })],
  };
}

/** Ends a reservation as planned. One that was never granted is only cancelled, and the first reason to stop stands. */
export function endHold(
  task: TaskRecord,
  how: keyof typeof CAUSES,
  by: string,
  exitCode?: number,
): Change<TaskRecord> | undefined {
  const stop = requestStop(task, "cancelled", by);
  const history = stop?.history?.map((entry) => ({ ...entry, cause: CAUSES[how] }));
  return stop && { ...stop, history, ...(isHeld(task) && { hold_ended: how, holder_exit_code: exitCode }) };
}
