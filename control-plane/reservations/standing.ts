import { RESERVE, type ReservationState } from "../../schemas/reservation.ts";
import { isFinal } from "../../schemas/task.ts";
import type { TaskRecord } from "../tasks/record.ts";

export function isReservation({ action }: TaskRecord): boolean {
  return action === RESERVE;
}

/** Whether the task's submitter has the use of its device. That ends with the order to stop, not with the stopping. */
export function isHeld(task: TaskRecord | undefined): boolean {
  return task?.state === "running" && !task.preparing && !task.stopping;
}

export function stateOf(task: TaskRecord): ReservationState {
  if (isFinal(task.state)) return "ended";
  if (task.stopping) return "ending";
  return isHeld(task) ? "held" : "waiting";
}
