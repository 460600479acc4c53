// Each function here decides one change from a task or reservation as stored. Undefined means that there is nothing to do.
import { type FailureCause, failureCauses, isFinal } from "../../schemas/entities/work-constants.ts";
import { type Change, merged } from "../storage/entity.ts";
import { newId } from "../storage/ids.ts";
import { groupLifecycle } from "./group-machine.ts";
import { type Cause, historyNote } from "./lifecycle.ts";
import { reservationLifecycle } from "./reservation-machine.ts";
import { type TaskEvent, taskLifecycle } from "./task-machine.ts";
import {
  type AttemptRecord,
  type AttemptReport,
  isGroup,
  isReservation,
  isRunning,
  type Lease,
  lockOf,
  membershipOf,
  type ReservationRecord,
  type StopCause,
  shownState,
  termsOf,
  unreportedAttempt,
  type WorkRecord,
} from "./work.ts";

export const OFFER_MS = 5000;
const WITHDRAWN_OFFERS_KEPT = 8;

export type WorkChange = Change<WorkRecord> | undefined;

export interface HostResult extends AttemptReport {
  outcome: "succeeded" | "failed" | "cancelled";
  cause?: FailureCause | undefined;
}

export function fromNow(ms: number): Date {
  return new Date(Date.now() + ms);
}

export function lifecycleOf(reservation: ReservationRecord): typeof reservationLifecycle | typeof groupLifecycle {
  return isGroup(reservation) ? groupLifecycle : reservationLifecycle;
}

const UNLOCKED = { held_devices: undefined, stop: undefined };
const RELEASED = { ...UNLOCKED, lease: undefined, lease_expires_at: undefined };

/** Steps the record's own machine. A record that goes back to the queue, or ends, gives up its lease and its lock. */
export function advance(
  task: WorkRecord,
  event: TaskEvent,
  why: Cause,
  fields: Omit<Change<WorkRecord>, "state">,
): WorkChange {
  const step = isReservation(task)
    ? lifecycleOf(task).step(task.state, event, why)
    : taskLifecycle.step(task.state, event, why);
  if (!step) return undefined;
  if (step.state !== "queued" && !isFinal(step.state)) return merged<object>(fields, step) as WorkChange;
  const ending = isFinal(step.state) ? { ended_at: new Date(), client_expires_at: undefined } : { cause: undefined };
  const withdrawn = task.state === "offered" && {
    withdrawn: [...(task.withdrawn ?? []), task.lease as Lease].slice(-WITHDRAWN_OFFERS_KEPT),
  };
  return merged<object>(fields, step, RELEASED, ending, withdrawn) as WorkChange;
}

export function offer(task: WorkRecord, host_id: string, device_id: string): WorkChange {
  const lease = { lease_id: newId("l"), host_id, device_id };
  const why = { cause: `claimed for ${device_id}`, by: host_id };
  const held_devices = [lockOf(device_id, termsOf(task).reservation ?? membershipOf(task)?.group)];
  return advance(task, { type: "offer" }, why, { held_devices, lease, lease_expires_at: fromNow(OFFER_MS) });
}

export function withdraw(task: WorkRecord, cause: string): WorkChange {
  return advance(task, { type: "withdraw" }, { cause, by: "server" }, {});
}

/**
 * The first renewal starts the attempt, and each later one extends its lease. One after an order to stop starts the
 * server's short wait for the result, unless the host enforces the time limit by itself.
 */
export function renew(task: WorkRecord, hostEnforcesTimeout = false): WorkChange {
  const lease = task.lease as Lease;
  const lease_expires_at = fromNow(task.lease_ms);
  const stop = task.stop && !hostEnforcesTimeout && { stop: { ...task.stop, delivered: true as const } };
  if (isRunning(task)) return { lease_expires_at, ...stop };
  const attempts = task.attempts.concat({ started_at: new Date(), ...lease });
  const why = { cause: `attempt ${attempts.length} on ${lease.device_id}`, by: lease.host_id };
  return advance(task, { type: "start" }, why, { lease_expires_at, attempts, start_by: undefined });
}

function endAttempt(
  task: WorkRecord,
  event: TaskEvent,
  why: Cause,
  ending: Partial<AttemptRecord>,
  cause: FailureCause | undefined,
): WorkChange {
  const change = advance(task, event, why, { cause });
  const answered = ending.outcome === "lost" ? undefined : change?.state && shownState(change.state);
  const ended = merged(task.attempts.at(-1) as AttemptRecord, ending, { ended_at: new Date(), answered });
  return change && merged(change, { attempts: task.attempts.with(-1, ended) });
}

function attemptsRemain(task: WorkRecord): boolean {
  return task.attempts.length < termsOf(task).max_attempts;
}

export function finish(task: WorkRecord, { outcome, cause: reported, ...report }: HostResult): WorkChange {
  const by = (task.lease as Lease).host_id;
  if (outcome === "succeeded") {
    const why = { cause: "The action succeeded.", by };
    return endAttempt(task, { type: "succeed" }, why, { outcome, ...report }, undefined);
  }
  // An action that had ended before the order to stop reached it keeps its own verdict.
  const stopped = reported === "action" || reported === "timeout" ? undefined : task.stop?.cause;
  const cause = stopped ?? (outcome === "cancelled" ? "cancelled" : (reported ?? "action"));
  let event: TaskEvent = { type: cause === "cancelled" || cause === "client_gone" ? "stop" : "fail" };
  if (cause === "lab" || cause === "interrupted") event = { type: "fault", attemptsRemain: attemptsRemain(task) };
  const ending = { outcome: cause === "timeout" ? "failed" : outcome, cause, ...report } as const;
  return endAttempt(task, event, { cause: failureCauses[cause], by }, ending, cause);
}

/** Ends an attempt without its host. A task that ends with it keeps the device's lock, since its action may run on. */
function endUnreported(task: WorkRecord, event: TaskEvent, cause: FailureCause): WorkChange {
  const { held_devices, stop } = task;
  const why = { cause: failureCauses[cause], by: "server" };
  const exit_code = isReservation(task) ? task.holder_exit_code : undefined;
  const change = endAttempt(task, event, why, { outcome: "lost", cause, exit_code }, cause);
  return change?.ended_at ? { ...change, held_devices, stop } : change;
}

/** The host has stopped renewing. Whether the action kept to its time limit is then unknown too. */
export function lose(task: WorkRecord): WorkChange {
  const { state, stop } = task;
  if (state === "offered") return withdraw(task, "The host did not take up the offer.");
  if (stop && stop.cause !== "timeout") return endUnreported(task, { type: "stop" }, stop.cause);
  return endUnreported(task, { type: "lose", attemptsRemain: attemptsRemain(task) }, "lease_lost");
}

/** The host knows that the time is up, and has not ended the attempt. */
export function overrun(task: WorkRecord): WorkChange {
  return task.stop?.cause === "timeout" ? endUnreported(task, { type: "fail" }, "timeout") : lose(task);
}

/** The host asks for more work, so whatever it left unreported is over. */
export function unlockDevice(task: WorkRecord): WorkChange {
  return unreportedAttempt(task) && UNLOCKED;
}

export function recordLateResult(task: WorkRecord, index: number, { cause: _, ...result }: HostResult): WorkChange {
  const attempt = task.attempts[index] as AttemptRecord;
  const why = { cause: `Attempt ${index + 1} ${result.outcome}, after its lease had ended.`, by: attempt.host_id };
  return {
    ...(attempt === unreportedAttempt(task) && UNLOCKED),
    attempts: task.attempts.with(index, { ...attempt, late: { ...result, at: new Date() } }),
    history: [historyNote(task.state, "late_result", why)],
  };
}

/** Ends a task that waits, and tells the host of one that runs, or may still run, to stop it. */
export function requestStop(
  task: WorkRecord,
  cause: StopCause,
  by: string,
  reason: string = failureCauses[cause],
): WorkChange {
  const why = { cause: reason, by };
  const stop = { cause };
  if (isRunning(task)) return advance(task, { type: "request_stop" }, why, { stop });
  if (!unreportedAttempt(task)) return advance(task, { type: "cancel" }, why, { cause });
  return task.stop ? undefined : { stop, history: [historyNote(task.state, "request_stop", why)] };
}

/** Two changes as one. The second is decided on the task as the first leaves it. */
export function andThen(task: WorkRecord, first: WorkChange, decide: (next: WorkRecord) => WorkChange): WorkChange {
  const second = decide(first ? ({ ...task, ...first } as WorkRecord) : task);
  if (!first || !second) return first ?? second;
  return { ...first, ...second, history: [...(first.history ?? []), ...(second.history ?? [])] } as WorkChange;
}

export function giveUpWaiting(task: WorkRecord, cause: "not_started" | "device_removed" = "not_started"): WorkChange {
  return advance(task, { type: "expire" }, { cause: failureCauses[cause], by: "server" }, { cause });
}
