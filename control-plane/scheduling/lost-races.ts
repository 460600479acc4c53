import type { WorkRecord } from "../model/work.ts";
import type { OpenTasks } from "./open-tasks.ts";
import type { Demand, TaskQueue } from "./queue.ts";

const REMEMBERED_MS = 1000;
/** Tasks of one priority that were submitted this close together may change places while servers race for them. */
const SAME_MOMENT_MS = 1000;
const DRAWS = 8;

/**
 * Servers with free devices all offer the first task of a burst, and all but one write in vain. So a server that has just
 * lost such a race draws from the burst at random.
 */
export class LostRaces {
  readonly #tasks: OpenTasks;
  readonly #queue: TaskQueue;
  readonly #lostAt = new WeakMap<Demand, number>();

  constructor(tasks: OpenTasks, queue: TaskQueue) {
    this.#tasks = tasks;
    this.#queue = queue;
  }

  note(demand: Demand): void {
    this.#lostAt.set(demand, performance.now());
  }

  /** The task to offer, given the first that waits with this demand. */
  choose(demand: Demand, firstId: string): string {
    if (performance.now() - (this.#lostAt.get(demand) ?? -Infinity) > REMEMBERED_MS) return firstId;
    const first = this.#tasks.cached(firstId) as WorkRecord;
    for (let draw = 0; draw < DRAWS; draw++) {
      const other = this.#tasks.cached(this.#queue.drawFrom(demand) ?? "");
      if (other?.priority === first.priority && Math.abs(+other.created_at - +first.created_at) <= SAME_MOMENT_MS)
        return other._id;
    }
    return firstId;
  }
}
