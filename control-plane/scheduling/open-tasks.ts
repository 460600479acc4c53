import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { notifyAll } from "../../system/bugs.ts";
import { isOpen, OPEN, termsOf, type WorkRecord, type WorkStore } from "../model/work.ts";
import type { Decide } from "../storage/entity.ts";

const BYTES_BESIDE_PARAMS = 1000;

type Listener = (task: WorkRecord, before: WorkRecord | undefined) => void;

function roughBytes(task: WorkRecord | undefined): number {
  return task ? termsOf(task).params.length + (task.selector?.length ?? 0) + BYTES_BESIDE_PARAMS : 0;
}

/** The open tasks, as last stored. This is a cache: every change is still conditional on the revision. */
export class OpenTasks {
  readonly store: WorkStore;
  /** False while the tasks that an earlier run of the server left behind are being read. */
  loaded = false;
  readonly #tasks = new Map<string, WorkRecord>();
  readonly #holders = new Map<string, WorkRecord>();
  readonly #listeners: Listener[] = [];
  #bytes = 0;

  constructor(store: WorkStore) {
    this.store = store;
    store.onChange((task) => this.observe(task));
  }

  /** Call it once the listeners are in place. */
  async load(): Promise<void> {
    for await (const task of this.store.collection.find(OPEN, { batchSize: 10_000 })) this.observe(task);
    this.loaded = true;
  }

  /** Catches up on missed changes. Listeners get each task that differs, finished ones included. */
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

  cached(id: string): WorkRecord | undefined {
    return this.#tasks.get(id);
  }

  async get(id: string): Promise<WorkRecord> {
    return (!this.store.shared && this.#tasks.get(id)) || this.store.get(id);
  }

  values(): Iterable<WorkRecord> {
    return this.#tasks.values();
  }

  holderOf(lock: string): WorkRecord | undefined {
    return this.#holders.get(lock);
  }

  holders(): Iterable<WorkRecord> {
    return new Set(this.#holders.values());
  }

  async update(id: string, decide: Decide<WorkRecord>): Promise<WorkRecord> {
    const task = await this.store.update(id, decide, this.#tasks.get(id));
    // If nothing changed, no listener was called, yet the version that was read may be newer than the cached one.
    if (this.#tasks.has(id)) this.observe(task);
    return task;
  }

  refuseIfFull(): void {
    if (this.#tasks.size < limits.unfinishedTasks && this.#bytes < limits.unfinishedTaskBytes) return;
    const message = `The queue is full, with ${this.#tasks.size} unfinished tasks. Wait for some to end, or cancel some.`;
    throw new MusterError("rate_limited", message, 5000);
  }

  observe(task: WorkRecord): void {
    const before = this.#tasks.get(task._id);
    if (before && before.revision >= task.revision) return;
    for (const lock of before?.held_devices ?? []) if (this.#holders.get(lock) === before) this.#holders.delete(lock);
    for (const lock of task.held_devices ?? []) this.#holders.set(lock, task);
    if (!isOpen(task)) this.#tasks.delete(task._id);
    else this.#tasks.set(task._id, task);
    this.#bytes += roughBytes(this.#tasks.get(task._id)) - roughBytes(before);
    notifyAll(this.#listeners, task, before);
  }
}
