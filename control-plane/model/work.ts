import { LRUCache } from "lru-cache";
import type { IndexDescription } from "mongodb";
import type { Attempt, InputFile, OutputFile, TaskState, UploadProgress } from "../../schemas/entities/task.ts";
import { type FailureCause, isFinal, RESERVE } from "../../schemas/entities/work-constants.ts";
import { DEFAULT_POOL, parseSelector, type Selector } from "../../schemas/selector.ts";
import type { Entity } from "../storage/entity.ts";
import type { EntityStore } from "../storage/entity-store.ts";
import type { Labelled } from "./labels.ts";
import type { ReservationStateValue } from "./reservation-machine.ts";
import type { TaskStateValue } from "./task-machine.ts";

export interface Lease {
  lease_id: string;
  host_id: string;
  device_id: string;
}

/** What a host said about an attempt. `output` is JSON text. */
export interface AttemptReport {
  exit_code?: number;
  message?: string;
  output?: string;
  files?: OutputFile[];
}

export interface AttemptRecord extends Lease, AttemptReport {
  started_at: Date;
  ended_at?: Date;
  outcome?: NonNullable<Attempt["outcome"]>;
  cause?: FailureCause;
  /** The task's state after the host's result. A repeat of that result gets the same answer. */
  answered?: TaskState;
  /** Set from the host's result until it has sent all that it can. With `upload_error`, it has gone silent. */
  uploading?: UploadProgress;
  upload_error?: string;
  late?: AttemptReport & { at: Date; outcome: NonNullable<Attempt["late"]>["outcome"] };
}

/** What tasks and reservations share: one collection, one queue, and one lock for each device. */
interface Work extends Entity, Labelled {
  cause?: FailureCause;
  action: string;
  device_id?: string;
  selector?: string;
  priority: number;
  submitter: string;
  /** Its key lets the runners of its pools read its log and outputs. */
  share_logs?: true;
  idempotency_key?: string;
  request_digest?: string;
  /** It was accepted only because a device matched, so it does not wait on once none does. */
  require_match?: true;
  /** The digests of the signatures that would refuse its inputs. Devices with one of them are passed over. */
  refused_by?: string[];
  lease_ms: number;
  start_by?: Date;
  client_lease_ms?: number;
  client_expires_at?: Date;
  /** The unique index on this list is the lock. It lasts from the offer until the host reports, or claims again. */
  held_devices?: string[];
  lease?: Lease;
  lease_expires_at?: Date;
  /** Recently withdrawn offers, so that their hosts get `lease_lost` and not `not_found`. */
  withdrawn?: Lease[];
  /** Why the host was told to stop, until it has reported. `delivered`: it knows, and has a short time left. */
  stop?: { cause: StopCause; delivered?: true };
  /** While an attempt is uploading: when its host counts as gone, unless it reports again. */
  upload_expires_at?: Date;
  uploads_cancelled?: true;
  attempts: AttemptRecord[];
  ended_at?: Date;
}

export type StopCause = Extract<FailureCause, "cancelled" | "client_gone" | "timeout">;

/** What a task asks its host to do. */
interface TaskTerms {
  /** JSON text. */
  params: string;
  files: Record<string, InputFile>;
  max_attempts: number;
  timeout_ms?: number;
  /** The reservation that it runs inside. */
  reservation?: string;
}

export interface TaskRecord extends Work, TaskTerms {
  state: TaskStateValue;
}

export interface ReservationRecord extends Work {
  state: ReservationStateValue;
  action: typeof RESERVE;
  /** For a fixed time: how long from the grant or the last extension, and until when. */
  hold_ms?: number;
  hold_until?: Date;
  /** When its host ends it at the latest, if the host has a limit. */
  latest_end?: Date;
  /** It needs its client only until it is granted. */
  outlives_client?: true;
  runs_command?: true;
  keep_console?: boolean;
  /** It ended as planned, and with what exit code if its holder gave one. */
  hold_ended?: "released" | "expired";
  holder_exit_code?: number;
  /** For a group's member: when the group was submitted. */
  queued_at?: Date;
  /** The group that it begins and ends with, and the device that the group has locked for it. */
  member_of?: { group: string; role: string; device_id: string };
}

export interface Role extends Pick<Work, "device_id" | "selector"> {
  name: string;
}

export interface GroupTerms {
  roles: Role[];
  same_host?: boolean;
  /** A label that must have one value on all the devices. */
  same?: string;
}

export interface Member {
  role: string;
  task_id: string;
  device_id: string;
  pool?: string;
}

/** A reservation of several devices. It has their locks, and no lease: each has a member, an ordinary reservation. */
export interface GroupRecord extends ReservationRecord, GroupTerms {
  members?: Member[];
  /** The role whose member ended first, and so ended the group. */
  lost_role?: string;
  /** It is giving its devices up, to queue again. */
  restarting?: true;
  /** Devices whose hosts did not take their members up. */
  passed_over?: string[];
}

export type WorkRecord = TaskRecord | ReservationRecord | GroupRecord;
export type WorkStore = EntityStore<WorkRecord>;

export function isReservation(work: WorkRecord): work is ReservationRecord {
  return work.action === RESERVE;
}

export function isGroup(work: WorkRecord | undefined): work is GroupRecord {
  return work !== undefined && (work as GroupRecord).roles !== undefined;
}

export function membershipOf(work: Partial<WorkRecord>): ReservationRecord["member_of"] {
  return (work as ReservationRecord).member_of;
}

const NO_TERMS: TaskTerms = { params: "{}", files: {}, max_attempts: 1 };

/** To clients and hosts, a reservation is a task with no inputs and one attempt. */
export function termsOf(work: WorkRecord): TaskTerms {
  return isReservation(work) ? NO_TERMS : work;
}

/** The states in which a host is at work. The API shows them all as `running`. */
export const RUNNING_STATES: WorkRecord["state"][] = ["running", "stopping", "preparing", "held", "ending"];

export function shownState(state: WorkRecord["state"]): TaskState {
  return RUNNING_STATES.includes(state) ? "running" : (state as TaskState);
}

export function isRunning({ state }: WorkRecord): boolean {
  return RUNNING_STATES.includes(state);
}

/** Whether the submitter may use the device. That ends once a stop is requested. */
export function isHeld(work: WorkRecord | undefined): boolean {
  return work?.state === "held" || work?.state === "running";
}

/**
 * What work on a device locks. A reservation has the device's lock, so the runs inside it share one of their own.
 * A group has it too, so its member takes one in the same way.
 */
export function lockOf(deviceId: string, reservationId?: string): string {
  return reservationId ? `${deviceId}/${reservationId}` : deviceId;
}

export const UNFINISHED = { state: { $in: ["queued", "offered", ...RUNNING_STATES] satisfies WorkRecord["state"][] } };

/** Finds the tasks for which `isOpen` holds. */
export const OPEN = {
  $or: [UNFINISHED, { held_devices: { $exists: true } }, { upload_expires_at: { $exists: true } }],
};

/** Whether the server still expects something to happen to a task. */
export function isOpen({ state, held_devices, upload_expires_at }: WorkRecord): boolean {
  return !isFinal(state) || held_devices !== undefined || upload_expires_at !== undefined;
}

/** The last attempt of a task that ended with no result from its host. Its action may still be running. */
export function unreportedAttempt({ state, held_devices, attempts }: WorkRecord): AttemptRecord | undefined {
  return held_devices && isFinal(state) ? attempts.at(-1) : undefined;
}

export function uploadInProgress({ uploading, upload_error }: AttemptRecord): UploadProgress | undefined {
  return upload_error === undefined ? uploading : undefined;
}

/** Whether the attempt's host may still add to its log and files. */
export function acceptsUploads({ answered, late, uploading }: AttemptRecord): boolean {
  return !(answered || late) || uploading !== undefined;
}

function wherePresent(field: string): IndexDescription {
  return { key: { [field]: 1, _id: 1 }, partialFilterExpression: { [field]: { $exists: true } } };
}

export const taskIndexes: IndexDescription[] = [
  {
    key: { submitter: 1, idempotency_key: 1 },
    unique: true,
    partialFilterExpression: { idempotency_key: { $exists: true } },
  },
  { key: { held_devices: 1 }, unique: true, sparse: true },
  { key: { upload_expires_at: 1 }, sparse: true },
  { key: { state: 1, _id: 1 } },
  { key: { submitter: 1, _id: 1 } },
  { key: { tags: 1, _id: 1 } },
  wherePresent("selector"),
  wherePresent("attempts.host_id"),
  wherePresent("attempts.device_id"),
];

const parsedSelectors = new LRUCache<string, Selector>({
  max: 1000,
  // In characters. A parsed selector can take 20 bytes for each.
  maxSize: 100_000,
  sizeCalculation: (_, selector) => selector.length + 1,
  memoMethod(selector) {
    const requirements = parseSelector(selector);
    if (requirements.some(({ key }) => key === "pool")) return requirements;
    return [...requirements, { key: "pool", negated: false, values: [DEFAULT_POOL] }];
  },
});

/** What a device's labels must satisfy. A selector that names no pool stays within the default one. */
export function requirementsOf({ selector }: Pick<WorkRecord, "selector">): Selector {
  return selector === undefined ? [] : parsedSelectors.memo(selector);
}
