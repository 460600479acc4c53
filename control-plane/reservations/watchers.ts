import { notifyAll } from "../../system/bugs.ts";
import type { WorkRecord } from "../model/work.ts";
import { termsOf } from "../model/work.ts";
import type { OpenTasks } from "../scheduling/open-tasks.ts";

type Watcher = (task: WorkRecord) => void;

/** Tells those who follow one task of each change to it, or to a run inside it, as soon as that is stored. */
export class Watchers {
  readonly #byTask = new Map<string, Set<Watcher>>();

  constructor(tasks: OpenTasks) {
    tasks.onChange((task) => {
      if (this.#byTask.size === 0) return;
      for (const id of [task._id, termsOf(task).reservation ?? ""]) {
        notifyAll([...(this.#byTask.get(id) ?? [])], task);
      }
    });
  }

  /** Returns the way to stop. */
  add(taskId: string, watcher: Watcher): () => void {
    const watchers = this.#byTask.get(taskId) ?? new Set();
    this.#byTask.set(taskId, watchers.add(watcher));
    return () => {
      if (watchers.delete(watcher) && watchers.size === 0) this.#byTask.delete(taskId);
    };
  }

  /** Resolves once the condition holds, or the time is up. */
  until(taskId: string, condition: () => boolean, waitMs: number): Promise<void> {
    if (waitMs === 0 || condition()) return Promise.resolve();
    return new Promise((resolve) => {
      const finish = (): void => {
        clearTimeout(timer);
        stop();
        resolve();
      };
      const timer = setTimeout(finish, waitMs).unref();
      const stop = this.add(taskId, () => condition() && finish());
    });
  }
}
