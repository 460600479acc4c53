import { KeyedListeners } from "../../system/keyed-listeners.ts";
import { termsOf } from "../model/work.ts";
import type { OpenTasks } from "../scheduling/open-tasks.ts";

/** Listeners by task id. Each is called after every stored change to its task, or to a run inside that task. */
export class Watchers extends KeyedListeners {
  constructor(tasks: OpenTasks) {
    super();
    tasks.onChange((task) => {
      const { reservation } = termsOf(task);
      this.notify(task._id);
      if (reservation) this.notify(reservation);
    });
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
