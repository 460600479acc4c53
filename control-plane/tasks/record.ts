import { LRUCache } from "lru-cache";
import type { IndexDescription } from "mongodb";
import { DEFAULT_POOL, parseSelector, type Selector } from "../../schemas/selector.ts";
import {
  type Assignment,
  type Attempt,
  type FailureCause,
  type InputFile,
  isFinal,
  type OutputFile,
  type Task,
  type TaskState,
  type UploadProgress,
} from "../../schemas/task.ts";
import type { DeviceRecord } from "../devices/record.ts";
import type { Labelled } from "../labels.ts";
import type { Entity } from "../storage/entity.ts";
import type { EntityStore } from "../storage/entity-store.ts";

export interface Lease {
  lease_id: string;
  host_id: string;
  device_id: string;
}

/** What a host said about an attempt. `output` is JSON text. */
export interface Report {
  exit_code?: number;
  message?: string;
  output?: string;
  files?: OutputFile[];
}

export interface AttemptRecord extends Lease, Report {
  started_at: Date;
  ended_at?: Date;
  outcome?: NonNullable<Attempt["outcome"]>;
  cause?: FailureCause;
  /** The task's state after the host's result. A repeat of that result gets the same answer. */
  answered?: TaskState;
  /** Set from the host's result until it has sent all that it can. With `upload_error`, it has gone silent. */
  uploading?: UploadProgress;
  upload_error?: string;
  late?: Report & { at: Date; outcome: NonNullable<Attempt["late"]>["outcome"] };
}

export interface TaskRecord extends Entity, Labelled {
  state: TaskState;
  cause?: FailureCause;
  action: string;
  /** JSON text. */
  params: string;
  files: Record<string, InputFile>;
  device_id?: string;
  selector?: string;
  priority: number;
  submitter: string;
  idempotency_key?: string;
  request_digest?: string;
  max_attempts: number;
  lease_ms: number;
  timeout_ms?: number;
  start_by?: Date;
  client_lease_ms?: number;
  client_expires_at?: Date;
  /** The reservation that it runs inside. */
  reservation?: string;
  /** For a reservation with a fixed time: how long from its start or its last extension, and until when. */
  hold_ms?: number;
  hold_until?: Date;
  /** The reservation needs its client only until it is held. */
  outlives_client?: true;
  /** The reservation has its device, and the host has yet to finish its health check and `before`. */
  preparing?: true;
  runs_command?: true;
  /** The reservation ended as planned, and with what exit code if its holder gave one. */
  hold_ended?: "released" | "expired";
  holder_exit_code?: number;
  /** Its unique index is the lock on the device. Set from the offer until the host has reported, or claims again. */
  held_device?: string;
  lease?: Lease;
  lease_expires_at?: Date;
  /** Offers that lapsed lately, so that their hosts can be told so. */
  withdrawn?: Lease[];
  /** Why the running attempt has been told to stop. */
  stopping?: Extract<FailureCause, "cancelled" | "client_gone" | "timeout">;
  /** The host has renewed since, so it knows. */
  stop_delivered?: true;
  /** While an attempt is uploading: when its host counts as gone, unless it reports again. */
  upload_expires_at?: Date;
  uploads_cancelled?: true;
  attempts: AttemptRecord[];
  ended_at?: Date;
}

export type TaskStore = EntityStore<TaskRecord>;

export const UNFINISHED = { state: { $in: ["queued", "offered", "running"] satisfies TaskState[] } };

/** Finds the tasks for which `isOpen` holds. */
export const OPEN = { $or: [UNFINISHED, { held_device: { $exists: true } }, { upload_expires_at: { $exists: true } }] };

/** Whether the server still expects something to happen to a task. */
export function isOpen({ state, held_device, upload_expires_at }: TaskRecord): boolean {
  return !isFinal(state) || held_device !== undefined || upload_expires_at !== undefined;
}

/** The attempt of a task that has ended without word from its host. Its action may still be running. */
export function unreportedAttempt({ state, held_device, attempts }: TaskRecord): AttemptRecord | undefined {
  return held_device && isFinal(state) ? attempts.at(-1) : undefined;
}

export function uploadInProgress({ uploading, upload_error }: AttemptRecord): UploadProgress | undefined {
  return upload_error === undefined ? uploading : undefined;
}

/** Whether the attempt's host may still add to its log and files. */
export function acceptsUploads({ answered, late, uploading }: AttemptRecord): boolean {
  return !(answered || late) || uploading !== undefined;
}

function onceAttempted(field: string): IndexDescription {
  return { key: { [field]: 1, _id: 1 }, partialFilterExpression: { [field]: { $exists: true } } };
}

export const taskIndexes: IndexDescription[] = [
  {
    key: { submitter: 1, idempotency_key: 1 },
    unique: true,
    partialFilterExpression: { idempotency_key: { $exists: true } },
  },
  { key: { held_device: 1 }, unique: true, sparse: true },
  { key: { upload_expires_at: 1 }, sparse: true },
  { key: { state: 1, _id: 1 } },
  { key: { submitter: 1, _id: 1 } },
  { key: { tags: 1, _id: 1 } },
  onceAttempted("attempts.host_id"),
  onceAttempted("attempts.device_id"),
];

const parsedSelectors = new LRUCache<string, Selector>({
  max: 1000,
  memoMethod(selector) {
    const requirements = parseSelector(selector);
    if (requirements.some(({ key }) => key === "pool")) return requirements;
    return [...requirements, { key: "pool", negated: false, values: [DEFAULT_POOL] }];
  },
});

/** What a device's labels must satisfy. A selector that names no pool stays within the default one. */
export function requirementsOf({ selector }: Pick<TaskRecord, "selector">): Selector {
  return selector === undefined ? [] : parsedSelectors.memo(selector);
}

export function assignmentOf(task: TaskRecord, device: DeviceRecord): Assignment {
  const { lease_id, device_id } = task.lease as Lease;
  const attempt = task.attempts.length + 1;
  return {
    task_id: task._id,
    attempt,
    lease_id,
    lease_ms: task.lease_ms,
    device_id,
    action: task.action,
    params: JSON.parse(task.params),
    timeout_ms: task.timeout_ms ?? null,
    files: task.files,
    reservation: task.reservation,
    by_selector: task.device_id === undefined || undefined,
    quarantined: device.state.admission === "quarantined" || undefined,
    retryable: attempt < task.max_attempts,
  };
}

function reportView({ exit_code, message, output, files }: Report, whole: boolean): Pick<Attempt, keyof Report> {
  if (!whole) return { exit_code: exit_code ?? null };
  return {
    exit_code: exit_code ?? null,
    message,
    output: output === undefined ? undefined : JSON.parse(output),
    files,
  };
}

function view(task: TaskRecord, whole: boolean): Task {
  return {
    task_id: task._id,
    state: task.state,
    cause: task.cause ?? null,
    action: task.action,
    selector: task.selector ?? null,
    device_id: task.device_id ?? null,
    holds: (task.lease ?? unreportedAttempt(task))?.device_id ?? null,
    reservation: task.reservation,
    hold_until: task.hold_until?.toISOString(),
    priority: task.priority,
    labels: task.labels,
    submitter: task.submitter,
    max_attempts: task.max_attempts,
    lease_ms: task.lease_ms,
    timeout_ms: task.timeout_ms ?? null,
    lease_expires_at: task.lease_expires_at?.toISOString() ?? null,
    stopping: task.stopping !== undefined,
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
    params: whole ? JSON.parse(task.params) : undefined,
    files: whole ? task.files : undefined,
    created_at: task.created_at.toISOString(),
    ended_at: task.ended_at?.toISOString() ?? null,
    revision: task.revision,
    history: task.history,
  };
}

/** A task without its parameters, output and files: for lists and fleet topics. */
export function taskView(task: TaskRecord): Task {
  return view(task, false);
}

export function wholeTaskView(task: TaskRecord): Task {
  return view(task, true);
}
