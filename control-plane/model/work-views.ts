import type { Assignment, Attempt, Task } from "../../schemas/entities/task.ts";
import type { JsonObject } from "../../schemas/fields.ts";
import type { DeviceRecord } from "./device.ts";
import {
  type AttemptReport,
  isGroup,
  isReservation,
  type Lease,
  membershipOf,
  shownState,
  termsOf,
  unreportedAttempt,
  uploadInProgress,
  type WorkRecord,
} from "./work.ts";

/** Parsed JSON can take 20 times the memory of its text, so this stands in for it until the reply is serialized. */
class StoredJson {
  readonly #text: string;

  constructor(text: string) {
    this.#text = text;
  }

  toJSON(): unknown {
    return JSON.parse(this.#text);
  }
}

function parsedWhenSent(text: string): JsonObject {
  return new StoredJson(text) as unknown as JsonObject;
}

export function assignmentOf(task: WorkRecord, device: DeviceRecord): Assignment {
  const { lease_id, device_id } = task.lease as Lease;
  const terms = termsOf(task);
  const attempt = task.attempts.length + 1;
  return {
    task_id: task._id,
    attempt,
    lease_id,
    lease_ms: task.lease_ms,
    device_id,
    action: task.action,
    params: parsedWhenSent(terms.params),
    timeout_ms: terms.timeout_ms ?? null,
    files: terms.files,
    reservation: terms.reservation,
    by_selector: task.device_id === undefined || undefined,
    quarantined: device.state.admission === "quarantined" || undefined,
    keep_console: isReservation(task) ? task.keep_console : undefined,
    retryable: attempt < terms.max_attempts,
  };
}

function reportView(
  { exit_code, message, output, files }: AttemptReport,
  whole: boolean,
): Pick<Attempt, keyof AttemptReport> {
  if (!whole) return { exit_code: exit_code ?? null };
  return {
    exit_code: exit_code ?? null,
    message,
    output: output === undefined ? undefined : parsedWhenSent(output),
    files,
  };
}

function view(task: WorkRecord, whole: boolean): Task {
  const terms = termsOf(task);
  return {
    task_id: task._id,
    state: shownState(task.state),
    cause: task.cause ?? null,
    action: task.action,
    selector: task.selector ?? null,
    device_id: task.device_id ?? null,
    holds: (task.lease ?? unreportedAttempt(task))?.device_id ?? null,
    reservation: terms.reservation,
    hold_until: isReservation(task) ? task.hold_until?.toISOString() : undefined,
    roles: isGroup(task)
      ? task.roles.map(({ name, selector, device_id }, index) => ({
          name,
          selector,
          device_id,
          task_id: task.members?.[index]?.task_id,
        }))
      : undefined,
    group: membershipOf(task)?.group,
    priority: task.priority,
    labels: task.labels,
    submitter: task.submitter,
    share_logs: task.share_logs,
    max_attempts: terms.max_attempts,
    lease_ms: task.lease_ms,
    timeout_ms: terms.timeout_ms ?? null,
    lease_expires_at: task.lease_expires_at?.toISOString() ?? null,
    stopping: task.stop !== undefined,
    attempts: task.attempts.map(({ late, ...attempt }, index) => ({
      attempt: index + 1,
      host_id: attempt.host_id,
      device_id: attempt.device_id,
      started_at: attempt.started_at.toISOString(),
      ended_at: attempt.ended_at?.toISOString() ?? null,
      outcome: attempt.outcome ?? null,
      cause: attempt.cause ?? null,
      ...reportView(attempt, whole),
      uploading: uploadInProgress(attempt),
      upload_error: whole ? attempt.upload_error : undefined,
      late: late && { at: late.at.toISOString(), outcome: late.outcome, ...reportView(late, whole) },
    })),
    params: whole ? parsedWhenSent(terms.params) : undefined,
    files: whole ? terms.files : undefined,
    created_at: task.created_at.toISOString(),
    ended_at: task.ended_at?.toISOString() ?? null,
    revision: task.revision,
    history: task.history,
  };
}

/** A projection that leaves out the large fields which `taskView` does not show. */
export const FOR_TASK_VIEW = { params: 0, files: 0, "attempts.output": 0, "attempts.files": 0 };

/** A task without its parameters, output and files: for lists and fleet topics. */
export function taskView(task: WorkRecord): Task {
  return view(task, false);
}

export function wholeTaskView(task: WorkRecord): Task {
  return view(task, true);
}
