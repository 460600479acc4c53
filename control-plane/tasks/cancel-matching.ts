import type { Document } from "mongodb";
import { MusterError } from "../../schemas/errors.ts";
import type { ResultOf, ValidRequest } from "../../schemas/operations/index.ts";
import { selectorConditions } from "../model/labels.ts";
import { type Operator, owns } from "../model/operator.ts";
import { cancelUploads } from "../model/upload-changes.ts";
import { UNFINISHED, type WorkRecord } from "../model/work.ts";
import { andThen, requestStop, type WorkChange } from "../model/work-changes.ts";
import { taskView } from "../model/work-views.ts";
import type { OpenTasks } from "../scheduling/open-tasks.ts";
import { heapBytesOf } from "../scheduling/task-memory.ts";

/** A request stops after this many, so that its reply is never late. */
const TASKS_PER_REQUEST = 2000;
/** Every other server reads each changed task whole, and so does this one if the task is not in its memory. */
const BYTES_AT_ONCE = 8 * 2 ** 20;
const DEFERRED_TASK_BYTES = 128 * 1024;
const EXAMPLES = 10;

type Request = ValidRequest<"controller", "tasks/cancel-matching">;
type Result = ResultOf<"controller", "tasks/cancel-matching">;

export function cancel(task: WorkRecord, { keyId }: Operator): WorkChange {
  return andThen(task, requestStop(task, "cancelled", keyId), cancelUploads);
}

function conditionsFor({ selector, key_id, cursor }: Request, operator: Operator): Document[] {
  const submitter = key_id ?? (operator.role === "admin" ? undefined : operator.keyId);
  if (submitter && !owns(operator, { submitter })) {
    const message = `Only an admin can cancel another key's tasks. This key is ${operator.keyId}.`;
    throw new MusterError("forbidden", message);
  }
  return [UNFINISHED, { submitter, _id: { $lt: cursor ?? "~" } }, ...selectorConditions(selector)];
}

async function preview({ store }: OpenTasks, conditions: Document[]): Promise<Result> {
  const { items } = await store.page(conditions, { limit: EXAMPLES, newestFirst: true });
  if (!items[0]) return { count: 0, examples: [], cursor: null };
  // This sorts just after the newest match.
  const cursor = `${items[0]._id}0`;
  const count = await store.collection.countDocuments({ $and: [...conditions, { _id: { $lt: cursor } }] });
  return { count, examples: items.map(taskView), cursor };
}

function* batchesOf(ids: string[], tasks: OpenTasks): Iterable<string[]> {
  let [start, bytes] = [0, 0];
  for (const [index, id] of ids.entries()) {
    const task = tasks.cached(id);
    bytes += task ? heapBytesOf(task) : DEFERRED_TASK_BYTES;
    if (bytes < BYTES_AT_ONCE && index < ids.length - 1) continue;
    yield ids.slice(start, index + 1);
    [start, bytes] = [index + 1, 0];
  }
}

/** The newest go first, so that a device which is freed does not take a task that is about to be cancelled. */
export async function cancelMatching(tasks: OpenTasks, request: Request, operator: Operator): Promise<Result> {
  const conditions = conditionsFor(request, operator);
  if (request.dry_run) return preview(tasks, conditions);
  const ids = await tasks.store.collection
    .find({ $and: conditions }, { projection: { _id: 1 }, sort: { _id: -1 }, limit: TASKS_PER_REQUEST })
    .map(({ _id }) => _id)
    .toArray();
  let count = 0;
  for (const batch of batchesOf(ids, tasks)) {
    const ended = await Promise.all(batch.map((id) => tasks.update(id, (task) => cancel(task, operator))));
    count += ended.filter(({ state, stop }) => state === "cancelled" || stop).length;
  }
  return { count, examples: [], cursor: ids.length === TASKS_PER_REQUEST ? (ids.at(-1) as string) : null };
}
