import type { Change } from "../storage/entity.ts";
import { requestStop } from "../tasks/changes.ts";
import type { TaskRecord } from "../tasks/record.ts";

const CAUSES = { released: "Its holder released it.", expired: "Its time ran out." };

/** Ends a reservation in one of the two ways that count as a success. The first reason to stop stands. */
export function endHold(task: TaskRecord, how: keyof typeof CAUSES, by: string): Change<TaskRecord> | undefined {
  const stop = requestStop(task, "cancelled", by);
  return (
    stop && { ...stop, hold_ended: how, history: stop.history?.map((entry) => ({ ...entry, cause: CAUSES[how] })) }
  );
}
