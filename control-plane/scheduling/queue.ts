import TinyQueue from "tinyqueue";
import type { Selector } from "../../schemas/selector.ts";
import { requirementsOf, type WorkRecord } from "../model/work.ts";

const NONE: string[] = [];

/** What a task requires of a device. Tasks with the same demand form one group in the queue. */
export interface Demand {
  action: string;
  deviceId: string | undefined;
  requirements: Selector;
  refusedBy: string[] | undefined;
}

/** A demand as the queue gives it out. */
export interface QueuedDemand extends Demand {
  selector: string;
  /** The devices of the task's earlier attempts. */
  tried: string[];
}

export type TaskTarget = Pick<WorkRecord, "action" | "device_id" | "selector" | "refused_by">;

export function demandOf(task: TaskTarget): Demand {
  return {
    action: task.action,
    deviceId: task.device_id,
    requirements: requirementsOf(task),
    refusedBy: task.refused_by,
  };
}

/** What fixes a task's place in the queue. */
export interface Place {
  id: string;
  priority: number;
}

interface Entry extends Place {
  group: DemandGroup;
}

interface DemandGroup extends QueuedDemand {
  key: string;
  heap: TinyQueue<Entry>;
  size: number;
}

type Accepts = (demand: QueuedDemand) => boolean;

/** Ids rise with time, so the lower one is the older. */
export function precedence(one: Place, other: Place): number {
  return other.priority - one.priority || (one.id < other.id ? -1 : 1);
}

function bucketKey(action: string, deviceId = ""): string {
  return `${action} ${deviceId}`;
}

/**
 * The queued tasks, by priority and then age. A device checks only the first task of each group, so the cost of a claim
 * does not grow with the number of tasks, and a group that nothing can serve blocks no other.
 */
export class TaskQueue {
  readonly #buckets = new Map<string, Map<string, DemandGroup>>();
  readonly #entries = new Map<string, Entry>();

  /** Returns the task's demand if no other task was waiting with the same one. */
  add(task: WorkRecord): QueuedDemand | undefined {
    if (this.#entries.has(task._id)) return undefined;
    const group = this.#groupFor(task);
    const entry = { id: task._id, priority: task.priority, group };
    this.#entries.set(entry.id, entry);
    group.heap.push(entry);
    return ++group.size === 1 ? group : undefined;
  }

  /** Whether any task still waits with a demand that this queue gave out. */
  isWaiting(demand: Demand): boolean {
    return (demand as DemandGroup).size > 0;
  }

  remove(id: string): void {
    const group = this.#entries.get(id)?.group;
    if (!group) return;
    this.#entries.delete(id);
    if (--group.size === 0) {
      const key = bucketKey(group.action, group.deviceId);
      this.#buckets.get(key)?.delete(group.key);
      if (this.#buckets.get(key)?.size === 0) this.#buckets.delete(key);
      return;
    }
    // An entry in the middle of a heap stays there until it reaches the top, or such entries are the majority.
    const isLive = (entry: Entry): boolean => this.#entries.get(entry.id) === entry;
    if (group.heap.length > 2 * group.size) group.heap = new TinyQueue(group.heap.data.filter(isLive), precedence);
    while (!isLive(group.heap.peek() as Entry)) group.heap.pop();
  }

  /** The id of the first task for one of these actions that the device accepts. With `before`, only one ahead of that. */
  first(deviceId: string, actions: string[], accepts: Accepts, before?: Place): string | undefined {
    let best = before;
    for (const action of actions) {
      for (const key of [bucketKey(action, deviceId), bucketKey(action)]) {
        for (const group of this.#buckets.get(key)?.values() ?? []) {
          const head = group.heap.peek() as Entry;
          if ((!best || precedence(head, best) < 0) && accepts(group)) best = head;
        }
      }
    }
    return best === before ? undefined : best?.id;
  }

  demandOf(id: string): QueuedDemand | undefined {
    return this.#entries.get(id)?.group;
  }

  /** A task at random from roughly the first `reach` with a demand that this queue gave out. The draw may find none. */
  drawFrom(demand: Demand, reach: number): string | undefined {
    const { data } = (demand as DemandGroup).heap;
    const entry = data[Math.floor(Math.random() * Math.min(data.length, reach))];
    return entry && this.#entries.get(entry.id) === entry ? entry.id : undefined;
  }

  /** The first task of each group, with the group's size. */
  *heads(): Iterable<{ id: string; size: number }> {
    for (const bucket of this.#buckets.values()) {
      for (const { heap, size } of bucket.values()) yield { id: (heap.peek() as Entry).id, size };
    }
  }

  #groupFor(task: WorkRecord): DemandGroup {
    const { action, device_id: deviceId, selector = "" } = task;
    const tried = task.attempts.length > 0 ? [...new Set(task.attempts.map((each) => each.device_id))].sort() : NONE;
    // No selector starts with a comma.
    const key = tried === NONE && !task.refused_by ? selector : `,${tried} ${task.refused_by ?? ""} ${selector}`;
    const bucket = this.#buckets.get(bucketKey(action, deviceId)) ?? new Map<string, DemandGroup>();
    const group = bucket.get(key) ?? {
      key,
      selector,
      tried,
      heap: new TinyQueue<Entry>([], precedence),
      size: 0,
      ...demandOf(task),
    };
    this.#buckets.set(bucketKey(action, deviceId), bucket.set(key, group));
    return group;
  }
}
