import { RESERVE } from "../../schemas/reservation.ts";
import { type FailureCause, failureCauses, isFinal } from "../../schemas/task.ts";
import { type Cause, remark } from "../lifecycle.ts";
import type { Change } from "../storage/entity.ts";
import { newId } from "../storage/ids.ts";
import { type TaskEvent, taskLifecycle } from "./machine.ts";
import { type AttemptRecord, type Lease, type Report, type TaskRecord, unreportedAttempt } from "./record.ts";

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

const UNLOCKED = { held_device: undefined, stopping: undefined };
const RELEASED = { ...UNLOCKED, lease: undefined, lease_expires_at: undefined, stop_delivered: undefined };

function move(task: TaskRecord, event: TaskEvent, why: Cause, fields: Change<TaskRecord>): TaskChange {
  const step = taskLifecycle.step(task.state, event, why);
  if (!step) return undefined;
  if (step.state === "offered" || step.state === "running") return { ...fields, ...step };
  const ending = isFinal(step.state) ? { ended_at: new Date(), client_expires_at: undefined } : { cause: undefined };
  const withdrawn = task.state === "offered" && {
    withdrawn: [...(task.withdrawn ?? []), task.lease as Lease].slice(-WITHDRAWN_OFFERS_KEPT),
  };
  return { ...fields, ...step, ...RELEASED, ...ending, ...withdrawn };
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
  if (task.state === "running")
    return task.stopping ? { lease_expires_at, stop_delivered: true } : { lease_expires_at };
  const attempts = task.attempts.concat({ started_at: new Date(), ...lease });
  const why = { cause: `attempt ${attempts.length} on ${lease.device_id}`, by: lease.host_id };
  const preparing = task.action === RESERVE || undefined;
  return move(task, { type: "start" }, why, { lease_expires_at, attempts, start_by: undefined, preparing });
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
  const ended = { ...(task.attempts.at(-1) as AttemptRecord), ...ending, ended_at: new Date(), answered };
  return change && { ...change, attempts: task.attempts.with(-1, ended) };
}

function attemptsRemain(task: TaskRecord): boolean {
  return task.attempts.length < task.max_attempts;
}

/** What a host's `cancelled` means for a reservation that was released, or ran its time. */
function holdResult({ hold_ended, holder_exit_code: exit_code, runs_command }: TaskRecord): HostResult {
  if (hold_ended === "expired" && runs_command)
    return {
      outcome: "failed",
      cause: "timeout",
      message: "The reservation ran out of time before its command ended.",
    };
  return exit_code
    ? { outcome: "failed", cause: "action", exit_code, message: `The holder's command exited with ${exit_code}.` }
    : { outcome: "succeeded", exit_code, message: undefined };
}

export function finish(task: TaskRecord, result: HostResult): TaskChange {
  const by = (task.lease as Lease).host_id;
  const planned = result.outcome === "cancelled" && task.hold_ended;
  const { outcome, cause: reported, ...report } = planned ? { ...result, ...holdResult(task) } : result;
  // An action that had ended before the order to stop reached it keeps its own verdict.
  if (outcome === "succeeded")
    return endAttempt(
      task,
      { type: "succeed" },
      { cause: "The action succeeded.", by },
      { outcome, ...report },
      undefined,
    );
  const stopped = planned || reported === "action" ? undefined : task.stopping;
  const cause = stopped ?? (outcome === "cancelled" ? "cancelled" : (reported ?? "action"));
  let event: TaskEvent = { type: cause === "cancelled" || cause === "client_gone" ? "stop" : "fail" };
  if (cause === "lab" || cause === "interrupted") event = { type: "fault", attemptsRemain: attemptsRemain(task) };
  const ending = { outcome: cause === "timeout" ? "failed" : outcome, cause, ...report } as const;
  return endAttempt(task, event, { cause: failureCauses[cause], by }, ending, cause);
}

/** Ends an attempt without its host. A task that ends with it keeps the device's lock, since its action may run on. */
function endUnreported(task: TaskRecord, event: TaskEvent, cause: FailureCause): TaskChange {
  const { held_device, stopping } = task;
  const why = { cause: failureCauses[cause], by: "server" };
  const change = endAttempt(task, event, why, { outcome: "lost", cause }, cause);
  return change?.ended_at ? { ...change, held_device, stopping } : change;
}

/** The host has stopped renewing. Whether the action kept to its time limit is then unknown too. */
export function lose(task: TaskRecord): TaskChange {
  const { state, stopping } = task;
  if (state === "offered") return withdraw(task, "The host did not take up the offer.");
  if (stopping && stopping !== "timeout") return endUnreported(task, { type: "stop" }, stopping);
  return endUnreported(task, { type: "lose", attemptsRemain: !stopping && attemptsRemain(task) }, "lease_lost");
}

/** The host knows that the time is up, and has not ended the attempt. */
export function overrun(task: TaskRecord): TaskChange {
  return task.stopping === "timeout" ? endUnreported(task, { type: "fail" }, "timeout") : lose(task);
}

/** The host asks for more work, so whatever it left unreported is over. */
export function unlockDevice(task: TaskRecord): TaskChange {
  return unreportedAttempt(task) && UNLOCKED;
}

export function keepLate(task: TaskRecord, index: number, { cause: _, ...result }: HostResult): TaskChange {
  const attempt = task.attempts[index] as AttemptRecord;
  const why = { cause: `Attempt ${index + 1} ${result.outcome}, after its lease had ended.`, by: attempt.host_id };
  return {
    ...(attempt === unreportedAttempt(task) && UNLOCKED),
    attempts: task.attempts.with(index, { ...attempt, late: { ...result, at: new Date() } }),
    history: [remark(task.state, "late_result", why)],
  };
}

/** Ends a task that waits, and tells the host of one that runs, or may still run, to stop it. */
export function requestStop(task: TaskRecord, cause: NonNullable<TaskRecord["stopping"]>, by: string): TaskChange {
  const why = { cause: failureCauses[cause], by };
  if (task.state !== "running" && !unreportedAttempt(task)) return move(task, { type: "cancel" }, why, { cause });
  return task.stopping ? undefined : { stopping: cause, history: [remark(task.state, "request_stop", why)] };
}

/** Two changes as one. The second is decided on the task as the first leaves it. */
export function andThen(task: TaskRecord, first: TaskChange, decide: (next: TaskRecord) => TaskChange): TaskChange {
  const second = decide(first ? ({ ...task, ...first } as TaskRecord) : task);
  if (!first || !second) return first ?? second;
  return { ...first, ...second, history: [...(first.history ?? []), ...(second.history ?? [])] };
}

export function giveUpWaiting(task: TaskRecord): TaskChange {
  return move(task, { type: "expire" }, { cause: failureCauses.not_started, by: "server" }, { cause: "not_started" });
}
