import { type FailureCause, failureCauses, isFinal } from "../../schemas/task.ts";
import { type Cause, remark } from "../lifecycle.ts";
import { merge } from "../merge.ts";
import type { Change } from "../storage/entity.ts";
import { newId } from "../storage/ids.ts";
import { type TaskEvent, taskLifecycle } from "./machine.ts";
import type { AttemptRecord, Lease, Report, TaskRecord } from "./record.ts";

export const OFFER_MS = 5000;
const WITHDRAWN_OFFERS_KEPT = 8;

/** Each function here decides one change from the task as stored. Undefined means that there is nothing to do. */
type TaskChange = Change<TaskRecord> | undefined;

export interface HostResult extends Report {
  outcome: "succeeded" | "failed" | "cancelled";
  cause?: FailureCause | undefined;
}

export function fromNow(ms: number): Date {
  return new Date(Date.now() + ms);
}

const RELEASED = { held_device: undefined, lease: undefined, lease_expires_at: undefined, stopping: undefined };

function move(task: TaskRecord, event: TaskEvent, why: Cause, fields: Change<TaskRecord>): TaskChange {
  const step = taskLifecycle.step(task.state, event, why);
  if (!step) return undefined;
  if (step.state === "offered" || step.state === "running") return merge(fields, step);
  const ending = isFinal(step.state) ? { ended_at: new Date(), client_expires_at: undefined } : { cause: undefined };
  const withdrawn = task.state === "offered" && {
    withdrawn: [...(task.withdrawn ?? []), task.lease as Lease].slice(-WITHDRAWN_OFFERS_KEPT),
  };
  return merge(fields, step, RELEASED, ending, withdrawn);
}

export function offer(task: TaskRecord, host_id: string, device_id: string): TaskChange {
  const lease = { lease_id: newId("l"), host_id, device_id };
  const why = { cause: `claimed for ${device_id}`, by: host_id };
  // A reservation has the device's lock, so the runs inside it take turns by a lock of their own.
  const held_device = task.reservation ? `${device_id}/${task.reservation}` : device_id;
  return move(task, { type: "offer" }, why, { held_device, lease, lease_expires_at: fromNow(OFFER_MS) });
}

export function withdraw(task: TaskRecord, cause: string): TaskChange {
  return move(task, { type: "withdraw" }, { cause, by: "server" }, {});
}

/** The first renewal starts the attempt, and each later one extends its lease. */
export function renew(task: TaskRecord): TaskChange {
  const lease = task.lease as Lease;
  const lease_expires_at = fromNow(task.lease_ms);
  if (task.state === "running") return { lease_expires_at };
  const attempts = task.attempts.concat({ started_at: new Date(), ...lease });
  const why = { cause: `attempt ${attempts.length} on ${lease.device_id}`, by: lease.host_id };
  const unbound = task.outlives_client && { client_lease_ms: undefined, client_expires_at: undefined };
  const hold = task.hold_ms === undefined ? undefined : { hold_until: fromNow(task.hold_ms), ...unbound };
  return move(task, { type: "start" }, why, { lease_expires_at, attempts, start_by: undefined, ...hold });
}

function endAttempt(
  task: TaskRecord,
  event: TaskEvent,
  why: Cause,
  ending: Partial<AttemptRecord>,
  cause: FailureCause | undefined,
): TaskChange {
  const change = move(task, event, why, { cause });
  const answered = ending.outcome === "lost" ? undefined : change?.state;
  const ended = merge(task.attempts.at(-1), ending, { ended_at: new Date(), answered });
  return change && merge(change, { attempts: task.attempts.with(-1, ended) });
}

function attemptsRemain(task: TaskRecord): boolean {
  return task.attempts.length < task.max_attempts;
}

/** How a task ends that was told to stop. It is never tried again. */
function stopEvent({ stopping }: TaskRecord): TaskEvent {
  return { type: stopping === "timeout" ? "fail" : "stop" };
}

export function finish(task: TaskRecord, { outcome, cause: reported, ...report }: HostResult): TaskChange {
  const by = (task.lease as Lease).host_id;
  // An action that had succeeded before the order to stop reached it has still succeeded.
  // So has a reservation that was released, or ran its time.
  if (outcome === "succeeded" || (outcome === "cancelled" && task.hold_ended)) {
    return endAttempt(
      task,
      { type: "succeed" },
      { cause: "The action succeeded.", by },
      { outcome: "succeeded", ...report, ...(outcome === "cancelled" && { message: undefined }) },
      undefined,
    );
  }
  const cause = task.stopping ?? (outcome === "cancelled" ? "cancelled" : (reported ?? "action"));
  let event: TaskEvent = { type: outcome === "cancelled" ? "stop" : "fail" };
  if (task.stopping) event = stopEvent(task);
  else if (cause === "lab" || cause === "interrupted") event = { type: "fault", attemptsRemain: attemptsRemain(task) };
  const ending = { outcome: cause === "timeout" ? "failed" : outcome, cause, ...report } as const;
  return endAttempt(task, event, { cause: failureCauses[cause], by }, ending, cause);
}

/** The host has stopped renewing, or has not stopped an attempt that ran out of time. */
export function lose(task: TaskRecord): TaskChange {
  if (task.state === "offered") return withdraw(task, "The host did not take up the offer.");
  const event: TaskEvent = task.stopping ? stopEvent(task) : { type: "lose", attemptsRemain: attemptsRemain(task) };
  const cause = task.stopping ?? "lease_lost";
  return endAttempt(task, event, { cause: failureCauses[cause], by: "server" }, { outcome: "lost", cause }, cause);
}

export function keepLate(task: TaskRecord, index: number, { cause: _, ...result }: HostResult): TaskChange {
  const attempt = task.attempts[index] as AttemptRecord;
  if (attempt.late) return undefined;
  const why = { cause: `Attempt ${index + 1} ${result.outcome}, after its lease had ended.`, by: attempt.host_id };
  return {
    attempts: task.attempts.with(index, { ...attempt, late: { ...result, at: new Date() } }),
    history: [remark(task.state, "late_result", why)],
  };
}

/** Ends a task that waits, and tells the host of one that runs to stop it. */
export function requestStop(task: TaskRecord, cause: NonNullable<TaskRecord["stopping"]>, by: string): TaskChange {
  const why = { cause: failureCauses[cause], by };
  if (task.state !== "running") return move(task, { type: "cancel" }, why, { cause });
  return task.stopping ? undefined : { stopping: cause, history: [remark(task.state, "request_stop", why)] };
}

export function giveUpWaiting(task: TaskRecord): TaskChange {
  return move(task, { type: "expire" }, { cause: failureCauses.not_started, by: "server" }, { cause: "not_started" });
}
