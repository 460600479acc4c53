import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { notifyAll } from "../../system/bugs.ts";
import type { Change } from "../storage/entity.ts";
import { isOpen, OPEN, type TaskRecord, type TaskStore } from "./record.ts";

const BYTES_BESIDE_PARAMS = 1000;

type Listener = (task: TaskRecord, before: TaskRecord | undefined) => void;

function roughBytes(task: TaskRecord | undefined): number {
  return task ? task.params.length + (task.selector?.length ?? 0) + BYTES_BESIDE_PARAMS : 0;
}

/** The open tasks, as last stored. This is a cache: every change is still conditional on the revision. */
export class OpenTasks {
  readonly store: TaskStore;
  /** False while the tasks that an earlier run of the server left behind are being read. */
  loaded = false;
  readonly #tasks = new Map<string, TaskRecord>();
  readonly #holders = new Map<string, TaskRecord>();
  readonly #listeners: Listener[] = [];
  #bytes = 0;

  constructor(store: TaskStore) {
    this.store = store;
    store.onChange((task) => this.follow(task));
  }

  /** Call it once the listeners are in place. */
  async load(): Promise<void> {
    for await (const task of this.store.collection.find(OPEN, { batchSize: 10_000 })) this.follow(task);
    this.loaded = true;
  }

  /** Catches up on changes that were missed. Each task that differs is announced, finished ones included. */
  async reload(): Promise<void> {
    const stale = new Set(this.#tasks.keys());
    const stored = this.store.collection.find(OPEN, { projection: { revision: 1 }, batchSize: 100_000 });
    for await (const { _id, revision } of stored) {
      if (this.#tasks.get(_id)?.revision === revision) stale.delete(_id);
      else stale.add(_id);
    }
    await Promise.all([...stale].map((id) => this.store.refresh(id)));
  }

  /** The listener gets each newer version of a task, with the one before it if that was open and known. */
  onChange(listener: Listener): void {
    this.#listeners.push(listener);
  }

  cached(id: string): TaskRecord | undefined {
    return this.#tasks.get(id);
  }

  async get(id: string): Promise<TaskRecord> {
    return (!this.store.shared && this.#tasks.get(id)) || this.store.get(id);
  }

  values(): Iterable<TaskRecord> {
    return this.#tasks.values();
  }

  holderOf(deviceId: string): TaskRecord | undefined {
    return this.#holders.get(deviceId);
  }

  holders(): Iterable<TaskRecord> {
    return this.#holders.values();
  }

  async update(id: string, decide: (task: TaskRecord) => Change<TaskRecord> | undefined): Promise<TaskRecord> {
    const task = await this.store.update(id, decide, this.#tasks.get(id));
    // With no change made nothing is announced, yet what was read may be news.
    if (this.#tasks.has(id)) this.follow(task);
    return task;
  }

  refuseIfFull(): void {
    if (this.#tasks.size < limits.unfinishedTasks && this.#bytes < limits.unfinishedTaskBytes) return;
    const message = `The queue is full, with ${this.#tasks.size} unfinished tasks. Wait for some to end, or cancel some.`;
    throw new MusterError("rate_limited", message, 5000);
  }

  follow(task: TaskRecord): void {
    const before = this.#tasks.get(task._id);
    if (before && before.revision >= task.revision) return;
    if (before?.held_device && this.#holders.get(before.held_device) === before)
      this.#holders.delete(before.held_device);
    if (task.held_device) this.#holders.set(task.held_device, task);
    if (!isOpen(task)) this.#tasks.delete(task._id);
    else this.#tasks.set(task._id, task);
    this.#bytes += roughBytes(this.#tasks.get(task._id)) - roughBytes(before);
    notifyAll(this.#listeners, task, before);
  }
}
