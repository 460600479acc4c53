import { setTimeout as sleep } from "node:timers/promises";
import { selectorMatches } from "../../schemas/selector.ts";
import type { DeviceRecord, DeviceStore } from "../model/device.ts";
import { isGroup, membershipOf, requirementsOf, termsOf, type WorkRecord } from "../model/work.ts";
import { giveUpWaiting } from "../model/work-changes.ts";
import type { ErrorHandler } from "../requests/error-handler.ts";
import type { GroupPlanner } from "./group-planner.ts";
import type { OpenTasks } from "./open-tasks.ts";
import { demandOf, type TaskTarget } from "./queue.ts";
import { hasMatch } from "./waiting-reasons.ts";

/** The wait lets a device that replaces another in the same reload be enrolled first. */
const CHECK_EVERY_MS = 2000;
const TASKS_AT_ONCE = 500;

type GoneDevice = Pick<DeviceRecord, "_id" | "labels" | "actions" | "removed">;

function isWaitingForMatch(task: WorkRecord | undefined): task is WorkRecord {
  if (task?.state !== "queued" || termsOf(task).reservation || membershipOf(task)) return false;
  return task.require_match ?? targetsOf(task).some(({ device_id }) => device_id);
}

function targetsOf(task: WorkRecord): TaskTarget[] {
  return isGroup(task) ? task.roles.map((role) => ({ ...role, action: task.action })) : [task];
}

function couldHaveUsed(task: TaskTarget, gone: Map<string, GoneDevice>): boolean {
  if (task.device_id) return gone.has(task.device_id);
  const requirements = requirementsOf(task);
  for (const { actions, labels } of gone.values())
    if (actions.includes(task.action) && selectorMatches(requirements, labels)) return true;
  return false;
}

/**
 * Fails the queued tasks that name a device which has left its host's config, and those with `require_match` whose last
 * match has left or been retired. Each server does this for every task, so none depends on one server staying up.
 */
export class RemovedDevices {
  readonly #tasks: OpenTasks;
  readonly #devices: DeviceStore;
  readonly #planner: GroupPlanner;
  readonly #removedIds = new Set<string>();
  /** The devices that have gone, and the tasks that have entered the queue and may need one, since the last check. */
  readonly #gone = new Map<string, GoneDevice>();
  readonly #entered = new Set<string>();

  constructor(tasks: OpenTasks, devices: DeviceStore, planner: GroupPlanner) {
    this.#planner = planner;
    this.#tasks = tasks;
    this.#devices = devices;
    devices.onChange((device) => {
      if (!device.removed) this.#removedIds.delete(device._id);
      if (device.removed || device.state.admission === "retired") this.#noteGone(device, this.#gone);
    });
    tasks.onChange((task, before) => {
      if (before?.state === "queued" || !isWaitingForMatch(task)) return;
      const namesRemoved = targetsOf(task).some(({ device_id }) => this.#removedIds.has(device_id as string));
      if (before || namesRemoved) this.#entered.add(task._id);
    });
  }

  /** Call it once the tasks are loaded. It ends when the signal aborts. */
  async run(handleError: ErrorHandler, stopped: AbortSignal): Promise<void> {
    let caughtUp = false;
    while (!stopped.aborted) {
      const [gone, entered] = [new Map(this.#gone), [...this.#entered]];
      this.#gone.clear();
      this.#entered.clear();
      await sleep(CHECK_EVERY_MS, undefined, { ref: false });
      if (stopped.aborted) return;
      try {
        if (!caughtUp) for (const device of await this.#readAllGone()) this.#noteGone(device, gone);
        await this.#check(gone, entered);
        caughtUp = true;
      } catch (error) {
        if (stopped.aborted || handleError(error).code !== "unavailable") continue;
        caughtUp = false;
      }
    }
  }

  #noteGone(device: GoneDevice, gone: Map<string, GoneDevice>): void {
    gone.set(device._id, device);
    if (device.removed) this.#removedIds.add(device._id);
  }

  #readAllGone(): Promise<GoneDevice[]> {
    const $or = [{ removed: true as const }, { "state.admission": "retired" }];
    return this.#devices.collection.find({ $or }, { projection: { labels: 1, actions: 1, removed: 1 } }).toArray();
  }

  async #check(gone: Map<string, GoneDevice>, entered: string[]): Promise<void> {
    const suspects = entered.map((id) => this.#tasks.cached(id)).filter(isWaitingForMatch);
    if (gone.size > 0)
      for (const task of this.#tasks.values())
        if (isWaitingForMatch(task) && targetsOf(task).some((target) => couldHaveUsed(target, gone)))
          suspects.push(task);
    while (suspects.length > 0) {
      const answers = new Map<string, Promise<boolean>>();
      const failIfStranded = async (task: WorkRecord): Promise<void> => {
        const target = isGroup(task)
          ? task._id
          : JSON.stringify([task.action, task.device_id, task.selector, task.require_match]);
        if (!answers.has(target)) answers.set(target, this.#isStranded(task));
        if (!(await answers.get(target))) return;
        await this.#tasks.update(task._id, (stored) =>
          stored.state === "queued" ? giveUpWaiting(stored, "device_removed") : undefined,
        );
      };
      await Promise.all(suspects.splice(-TASKS_AT_ONCE).map(failIfStranded));
    }
  }

  async #isStranded(task: WorkRecord): Promise<boolean> {
    if (task.require_match)
      return !(await (isGroup(task) ? this.#planner.isPossible(task) : hasMatch(this.#devices, demandOf(task))));
    const named = targetsOf(task).flatMap(({ device_id }) => (device_id ? this.#devices.find(device_id) : []));
    return (await Promise.all(named)).some((device) => device?.removed);
  }
}
