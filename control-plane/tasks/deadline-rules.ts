import { isFinal } from "../../schemas/entities/work-constants.ts";
import { limits } from "../../schemas/limits.ts";
import { endHold } from "../model/reservation-changes.ts";
import { abandonUploads } from "../model/upload-changes.ts";
import {
  type AttemptRecord,
  type ReservationRecord,
  termsOf,
  uploadInProgress,
  type WorkRecord,
} from "../model/work.ts";
import { giveUpWaiting, lose, OFFER_MS, overrun, requestStop } from "../model/work-changes.ts";
import type { OpenTasks } from "../scheduling/open-tasks.ts";
import { serverOfWriter } from "../storage/audience.ts";
import type { Change } from "../storage/entity.ts";
import type { Deadlines } from "./deadlines.ts";

/** After an interruption every client gets its longest backoff, and time to connect, on top of its lease. */
const RETURN_MS = limits.longestBackoffMs + 5000;
/** How long a host has to stop and report an attempt that has run out of time. */
const TIMEOUT_GRACE_MS = 8000;

interface Rule {
  name: string;
  /** Identifies the deadline while it applies. When this changes the timer starts again. */
  stamp(task: WorkRecord): number | undefined;
  ms(task: WorkRecord): number;
  /** The full duration. A running server uses it in place of `ms`, since the writer's wall clock may differ. */
  spanMs?(task: WorkRecord): number | undefined;
  afterInterruptionMs(task: WorkRecord): number;
  /** Where only one host can meet the deadline, so that only the absence of that host's server postpones it. */
  hostId?(task: WorkRecord): string | undefined;
  expire(task: WorkRecord): Change<WorkRecord> | undefined;
}

/** What is left of the running attempt's time limit. A restart of the server does not begin it again. */
function timeLeft(task: WorkRecord): number {
  const elapsed = Date.now() - (task.attempts.at(-1) as AttemptRecord).started_at.getTime();
  return Math.max(0, (termsOf(task).timeout_ms ?? 0) - Math.max(0, elapsed));
}

const msUntil = (time: Date | undefined): number => (time as Date).getTime() - Date.now();
const leaseHolder = ({ lease }: WorkRecord): string | undefined => lease?.host_id;

const rules: Rule[] = [
  {
    name: "lease",
    stamp: (task) => task.lease_expires_at && (task.state === "offered" ? -1 : 1) * task.lease_expires_at.getTime(),
    ms: (task) => msUntil(task.lease_expires_at),
    spanMs: (task) => (task.state === "offered" ? OFFER_MS : task.lease_ms),
    afterInterruptionMs: (task) => (task.state === "offered" ? OFFER_MS : task.lease_ms + RETURN_MS),
    hostId: leaseHolder,
    expire: lose,
  },
  {
    name: "timeout",
    stamp: (task) => (task.state === "running" && task.timeout_ms ? task.attempts.length : undefined),
    ms: timeLeft,
    spanMs: (task) => termsOf(task).timeout_ms,
    afterInterruptionMs: () => RETURN_MS,
    hostId: leaseHolder,
    expire: (task) => requestStop(task, "timeout", "server"),
  },
  {
    name: "overrun",
    stamp: (task) => (task.stop?.delivered && termsOf(task).timeout_ms ? 1 : undefined),
    ms: (task) => timeLeft(task) + TIMEOUT_GRACE_MS,
    afterInterruptionMs: () => TIMEOUT_GRACE_MS + RETURN_MS,
    hostId: leaseHolder,
    expire: overrun,
  },
  {
    name: "start",
    // A group keeps this deadline while it has devices, in case it must queue again.
    stamp: (task) => (task.state === "queued" || task.state === "offered" ? task.start_by?.getTime() : undefined),
    ms: (task) => (task.start_by as Date).getTime() - Math.max(Date.now(), task.created_at.getTime()),
    spanMs: (task) => (task.start_by as Date).getTime() - task.created_at.getTime(),
    afterInterruptionMs: () => RETURN_MS,
    expire: giveUpWaiting,
  },
  {
    name: "hold",
    stamp: (task) => (task.state === "held" ? task.hold_until?.getTime() : undefined),
    ms: (task: ReservationRecord) => msUntil(task.hold_until),
    spanMs: (task: ReservationRecord) => task.hold_ms,
    afterInterruptionMs: () => RETURN_MS,
    expire: (task: ReservationRecord) => endHold(task, "expired", "server"),
  },
  {
    name: "client",
    stamp: (task) => task.client_expires_at?.getTime(),
    ms: (task) => msUntil(task.client_expires_at),
    spanMs: (task) => task.client_lease_ms,
    afterInterruptionMs: (task) => (task.client_lease_ms as number) + RETURN_MS,
    expire: (task) => requestStop(task, "client_gone", "server"),
  },
  {
    name: "upload",
    stamp: (task) => task.upload_expires_at?.getTime(),
    ms: (task) => msUntil(task.upload_expires_at),
    spanMs: (task) => task.lease_ms,
    afterInterruptionMs: (task) => task.lease_ms + RETURN_MS,
    hostId: (task) => task.attempts.find(uploadInProgress)?.host_id,
    expire: abandonUploads,
  },
];

function stampOf(rule: Rule, task: WorkRecord | undefined): number | undefined {
  return task && (!isFinal(task.state) || rule.name === "upload") ? rule.stamp(task) : undefined;
}

/** Keeps a timer for each of each task's deadlines. One that fires changes the task only if the deadline still stands. */
export function enforceDeadlines(tasks: OpenTasks, deadlines: Deadlines): void {
  function arm(key: string, rule: Rule, task: WorkRecord, stamp: number, setWhileInterrupted: boolean): void {
    const { _id: id } = task;
    const spanMs = rule.spanMs?.(task);
    deadlines.set(key, {
      stamp,
      ms: tasks.loaded && spanMs !== undefined ? spanMs : Math.min(rule.ms(task), spanMs ?? Infinity),
      afterInterruptionMs: rule.afterInterruptionMs(task),
      setWhileInterrupted,
      owner: serverOfWriter(task.writer),
      hostId: rule.hostId?.(task),
      expire: (stillDue) =>
        tasks.update(id, (stored) => (stillDue() && stampOf(rule, stored) === stamp ? rule.expire(stored) : undefined)),
    });
  }

  tasks.onChange((task, before) => {
    // A change found only by reading was made before a restart or an outage, so its holder was never notified.
    const setWhileInterrupted = !tasks.loaded || task.revision > (before?.revision ?? 0) + 1;
    for (const rule of rules) {
      const stamp = stampOf(rule, task);
      if (stamp === stampOf(rule, before)) continue;
      const key = `${task._id} ${rule.name}`;
      if (stamp === undefined) deadlines.clear(key);
      else arm(key, rule, task, stamp, setWhileInterrupted);
    }
  });
}
