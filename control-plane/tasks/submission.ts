import type { Waiting } from "../../schemas/entities/task.ts";
import { RESERVE } from "../../schemas/entities/work-constants.ts";
import { MusterError } from "../../schemas/errors.ts";
import type { ValidRequest } from "../../schemas/operations/index.ts";
import { DEFAULT_POOL } from "../../schemas/selector.ts";
import type { DeviceStore } from "../model/device.ts";
import { mergeLabels, selfAssigned } from "../model/labels.ts";
import { canSee, type Operator } from "../model/operator.ts";
import { reservationLifecycle } from "../model/reservation-machine.ts";
import { taskLifecycle } from "../model/task-machine.ts";
import { type GroupTerms, type ReservationRecord, requirementsOf, type WorkRecord } from "../model/work.ts";
import { fromNow } from "../model/work-changes.ts";
import { nameOtherPools, otherPoolsHint } from "../scheduling/other-pools.ts";
import type { TaskTarget } from "../scheduling/queue.ts";
import { explainWaiting } from "../scheduling/waiting-reasons.ts";
import { digestOf, newOrderedId } from "../storage/ids.ts";
import { KeyedQueue } from "../storage/keyed-queue.ts";
import type { TaskServices } from "./index.ts";
import type { PublishedSignatures } from "./signatures.ts";

type Submission = ValidRequest<"controller", "tasks/submit"> &
  Pick<ReservationRecord, "hold_ms" | "outlives_client" | "runs_command"> &
  Partial<GroupTerms>;

/** A submission whose parameters are JSON text, as they are stored. */
type Draft = Omit<Submission, "params"> & { params: string; request_digest: string | undefined };

export interface SubmissionServices extends TaskServices {
  /** Not needed for reservations, which have no inputs. */
  signatures?: PublishedSignatures;
  /** Implemented by reservations/views.ts. */
  reservations?: {
    admitRun(request: Draft, operator: Operator): Promise<string>;
    nameHolders(task: WorkRecord, waiting: Waiting, operator: Operator): Promise<Waiting>;
  };
}

/** Two requests that differ only in the order of their keys are the same request. */
function requestDigest(request: Submission): string {
  const sorted = (_key: string, value: unknown): unknown =>
    typeof value === "object" && value !== null && !Array.isArray(value)
      ? Object.fromEntries(Object.entries(value).sort(([one], [other]) => (one < other ? -1 : 1)))
      : value;
  return digestOf(JSON.stringify(request, sorted));
}

/** The pools that a task could run in, where `*` stands for any. A confined key must have every one of them. */
export async function poolsFor(
  devices: DeviceStore,
  { action, device_id, selector = "" }: TaskTarget,
  operator: Operator,
): Promise<string[]> {
  if (device_id)
    return [(await devices.get(device_id, (device) => canSee(operator, device))).labels.pool ?? DEFAULT_POOL];
  const named = requirementsOf({ selector }).find(
    ({ key, negated, values }) => key === "pool" && !negated && values,
  )?.values;
  const allowed = operator.pools;
  if (!allowed || named?.every((pool) => allowed.includes(pool))) return named ?? ["*"];
  const advice =
    (await otherPoolsHint(devices, { action, selector }, operator)) ??
    `Name one in the selector, as in pool=${allowed[0]}.`;
  throw new MusterError("forbidden", `This key is confined to these pools: ${allowed.join(", ")}. ${advice}`);
}

/** Pins the pool, so that work on a named device cannot run if that moves out of the confined key's pools. */
function pinnedPool(
  { device_id }: Pick<TaskTarget, "device_id">,
  [pool]: string[],
  { pools }: Operator,
): { selector?: string } {
  return pools && device_id ? { selector: `pool="${pool?.replace(/["\\]/g, "\\$&")}"` } : {};
}

/** Checks each role as the target of a single reservation is checked. */
async function newGroup(
  { hosts, devices, scheduler }: TaskServices,
  id: string,
  request: Draft & GroupTerms,
  operator: Operator,
): Promise<WorkRecord> {
  const pools = await Promise.all(
    request.roles.map((role) => poolsFor(devices, { ...role, action: RESERVE }, operator)),
  );
  const roles = request.roles.map((role, index) => ({
    ...role,
    ...pinnedPool(role, pools[index] as string[], operator),
  }));
  const group = { ...request, roles };
  if (request.require_match && !(await scheduler.planner.isPossible(group))) {
    const waiting = await nameOtherPools({ hosts, devices }, group, operator, await scheduler.planner.explain(group));
    throw new MusterError("not_found", waiting.message);
  }
  return newTask(id, group, [...new Set(pools.flat())], operator);
}

function newTask(id: string, request: Draft, pools: string[], operator: Operator): WorkRecord {
  const { keyId } = operator;
  const { params, files, max_attempts, labels, start_within_ms, require_match, ...terms } = request;
  const why = { cause: "submitted", by: keyId };
  const ownFields =
    request.action === RESERVE
      ? ({ action: RESERVE, ...reservationLifecycle.begin("submit", why) } as const)
      : { params, files, max_attempts, ...taskLifecycle.begin("submit", why) };
  return {
    _id: id,
    ...terms,
    ...pinnedPool(request, pools, operator),
    ...ownFields,
    labels: selfAssigned(labels),
    tags: [...new Set(pools.flatMap((pool) => mergeLabels(selfAssigned(labels), { pool }).tags))],
    submitter: keyId,
    ...(operator.sharesLogs && { share_logs: true as const }),
    require_match: require_match || undefined,
    start_by: start_within_ms === undefined ? undefined : fromNow(start_within_ms),
    client_expires_at: request.client_lease_ms === undefined ? undefined : fromNow(request.client_lease_ms),
    attempts: [],
    created_at: new Date(),
    revision: 1,
  };
}

function checkPriority(priority: number, { keyId, maxPriority }: Operator): void {
  if (priority <= maxPriority) return;
  throw new MusterError(
    "forbidden",
    `The highest priority of key ${keyId} is ${maxPriority}. Give that or less, or ask an admin for a key with a higher limit.`,
  );
}

/** A retry waits for the copy before it. Otherwise the room that this copy takes could get the retry refused. */
const copies = new KeyedQueue<WorkRecord>();

/** Stores a task, or finds the one that an earlier copy of the same request made. */
export function submit(services: SubmissionServices, request: Submission, operator: Operator): Promise<WorkRecord> {
  // The id fixes the task's place in the queue, so it is taken before anything is waited for.
  const id = newOrderedId("t");
  const { idempotency_key } = request;
  const request_digest = idempotency_key && requestDigest(request);
  const draft = { request_digest, ...request, params: JSON.stringify(request.params) };
  // The caller holds the request until the reply, and parsed JSON can take 20 times the memory of its text.
  request.params = {};
  const store = (): Promise<WorkRecord> => storeOrFind(services, id, draft, operator);
  return idempotency_key === undefined ? store() : copies.run(`${operator.keyId} ${idempotency_key}`, store);
}

async function newSingle(
  { hosts, devices, files, reservations, signatures }: SubmissionServices,
  id: string,
  request: Draft,
  operator: Operator,
): Promise<WorkRecord> {
  const reserved = request.reservation && (await reservations?.admitRun(request, operator));
  const inside = reserved && { device_id: reserved, selector: undefined };
  const target = inside ? { ...request, ...inside } : request;
  const [pools, inputs] = await Promise.all([poolsFor(devices, target, operator), signatures?.check(target, request)]);
  if (inputs?.refusal) throw new MusterError("rejected", inputs.refusal);
  await files.requireAll(operator.keyId, Object.values(request.files));
  const waiting = request.require_match ? await explainWaiting(hosts, devices, target) : undefined;
  if (waiting?.reason === "no_match")
    throw new MusterError("not_found", (await nameOtherPools({ hosts, devices }, target, operator, waiting)).message);
  return Object.assign(
    newTask(id, request, pools, operator),
    inside,
    inputs?.refusedBy && { refused_by: inputs.refusedBy },
  );
}

async function storeOrFind(
  services: SubmissionServices,
  id: string,
  request: Draft,
  operator: Operator,
): Promise<WorkRecord> {
  const { tasks } = services;
  const { idempotency_key, roles } = request;
  let refusal: MusterError | undefined;
  try {
    checkPriority(request.priority, operator);
    tasks.budget.requireRoom(operator);
    const task = await (roles
      ? newGroup(services, id, { ...request, roles }, operator)
      : newSingle(services, id, request, operator));
    if (await tasks.insert(task, operator)) return task;
  } catch (error) {
    if (!(error instanceof MusterError) || idempotency_key === undefined) throw error;
    refusal = error;
  }
  // A retry gets its task even if the same request would be refused by now.
  const earlier =
    idempotency_key && (await tasks.store.collection.findOne({ submitter: operator.keyId, idempotency_key }));
  if (!earlier) throw refusal ?? new MusterError("unavailable", "The task was not stored. Try again.");
  if (earlier.request_digest === request.request_digest) return earlier;
  throw new MusterError("conflict", `That idempotency key made ${earlier._id}, from another request. Use a new key.`);
}
