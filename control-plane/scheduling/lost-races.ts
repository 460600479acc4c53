import { LRUCache } from "lru-cache";
import type { WorkRecord } from "../model/work.ts";
import type { OpenTasks } from "./open-tasks.ts";
import type { QueuedDemand, TaskQueue } from "./queue.ts";

const REMEMBERED_MS = 5000;
const KINDS_REMEMBERED = 256;
/** Time for another server to store an offer, and for a busy change stream to bring it. */
const HEAD_START_MS = 50;
/** Tasks of one priority that were submitted this close together may change places while servers race for them. */
const SAME_MOMENT_MS = 1000;
const DRAWS = 24;
/** How many of the first tasks are drawn from. */
const REACH = 256;

const kindOf = ({ action, selector }: QueuedDemand): string => `${action} ${selector}`;

/**
 * Servers with free devices would all offer the same task, and all but one write in vain. So a server that has lately lost
 * such a race gives the others a head start on new work of that kind. From a burst of it, it draws at random, and prefers
 * the tasks that it stored itself.
 */
export class LostRaces {
  readonly #tasks: OpenTasks;
  readonly #queue: TaskQueue;
  readonly #lost = new LRUCache<string, true>({ max: KINDS_REMEMBERED, ttl: REMEMBERED_MS });

  constructor(tasks: OpenTasks, queue: TaskQueue) {
    this.#tasks = tasks;
    this.#queue = queue;
  }

  note(demand: QueuedDemand): void {
    this.#lost.set(kindOf(demand), true);
  }

  /** Calls `begin` when this server should offer a task whose demand is new. The server that stored it goes first. */
  inTurn(task: WorkRecord, demand: QueuedDemand, begin: () => void): void {
    if (!this.#hasLost(demand) || this.#tasks.store.wroteLast(task)) begin();
    else setTimeout(begin, HEAD_START_MS * (1 + Math.random())).unref();
  }

  /** The task to offer, given the first that waits with this demand. */
  choose(demand: QueuedDemand, firstId: string): string {
    if (!this.#hasLost(demand)) return firstId;
    const first = this.#tasks.cached(firstId) as WorkRecord;
    let drawn: string | undefined;
    for (let draw = 0; draw < DRAWS; draw++) {
      const other = this.#tasks.cached(this.#queue.drawFrom(demand, REACH) ?? "");
      if (other?.priority !== first.priority || Math.abs(+other.created_at - +first.created_at) > SAME_MOMENT_MS)
        continue;
      if (this.#tasks.store.wroteLast(other)) return other._id;
      drawn ??= other._id;
    }
    return drawn ?? firstId;
  }

  #hasLost(demand: QueuedDemand): boolean {
    return this.#lost.size > 0 && demand.deviceId === undefined && this.#lost.has(kindOf(demand));
  }
}
