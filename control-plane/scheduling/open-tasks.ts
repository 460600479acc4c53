import { notifyAll } from "../../system/bugs.ts";
import type { Operator } from "../model/operator.ts";
import { isGroup, isOpen, lockOf, membershipOf, OPEN, type WorkRecord, type WorkStore } from "../model/work.ts";
import type { Decide } from "../storage/entity.ts";
import { QueueBudget, type Room } from "./queue-budget.ts";
import { type Servers, SubmissionPacer } from "./submission-pacer.ts";
import { heapBytesOf } from "./task-memory.ts";

/** Each task that is being read takes memory that nothing counts yet. */
const READS_AT_ONCE = 100;

type Listener = (task: WorkRecord, before: WorkRecord | undefined) => void;

/**
 * The open tasks, as last stored. This is a cache: every change is still conditional on the revision.
 *
 * The database can hold more than fits here, as after a restart with a smaller heap. The queued tasks that do not fit
 * are deferred: they can be read and changed, but no listener gets them until a `reload` finds room.
 */
export class OpenTasks {
  readonly store: WorkStore;
  readonly budget = new QueueBudget();
  /** False while the tasks that an earlier run of the server left behind are being read. */
  loaded = false;
  readonly #tasks = new Map<string, WorkRecord>();
  readonly #holders = new Map<string, WorkRecord>();
  readonly #listeners: Listener[] = [];
  readonly #arriving = new Map<string, WorkRecord>();
  /** The keys that may have deferred tasks, and when one was last deferred. */
  readonly #deferredAt = new Map<string, number>();
  #pacer: SubmissionPacer | undefined;

  constructor(store: WorkStore) {
    this.store = store;
    store.onChange((task) => this.observe(task));
  }

  /** Call it once the listeners are in place. */
  async load(): Promise<void> {
    for await (const task of this.store.collection.find(OPEN, { batchSize: 10_000 })) this.observe(task);
    this.loaded = true;
  }

  /** Catches up on missed changes, and on deferred tasks that now fit. Listeners get each task that differs. */
  async reload(): Promise<void> {
    const unseen = new Set(this.#tasks.keys());
    const began = performance.now();
    const reads: Promise<unknown>[] = [];
    const projection = { revision: 1, state: 1, submitter: 1, member_of: 1 };
    for await (const stored of this.store.collection.find(OPEN, { projection, batchSize: 10_000 })) {
      const cached = this.#tasks.get(stored._id);
      unseen.delete(stored._id);
      if (!cached && this.#mustDefer(stored)) this.#deferredAt.set(stored.submitter, performance.now());
      else if (cached?.revision !== stored.revision) reads.push(this.store.refresh(stored._id));
      if (reads.length === READS_AT_ONCE) await Promise.all(reads.splice(0));
    }
    await Promise.all([...reads, ...[...unseen].map((id) => this.store.refresh(id))]);
    for (const [keyId, at] of this.#deferredAt) if (at < began) this.#deferredAt.delete(keyId);
  }

  /** The listener gets each newer version of a task, with the one before it if that was open and known. */
  onChange(listener: Listener): void {
    this.#listeners.push(listener);
  }

  /** The keys whose queued tasks may not all be in memory. */
  get deferredKeys(): string[] {
    return [...this.#deferredAt.keys()];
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

  /** For a device of a group, that is its member, while that has been offered the device or is using it. */
  holderOf(lock: string): WorkRecord | undefined {
    const holder = this.#holders.get(lock);
    return (isGroup(holder) && this.#holders.get(lockOf(lock, holder._id))) || holder;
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

  /** Stores a new task, if its key has room for it. False if a unique index refuses it. */
  insert(task: WorkRecord, operator: Operator): Promise<boolean> {
    const room = (): Room => this.budget.requireRoom(operator);
    if (this.#pacer) return this.#pacer.run(operator.keyId, heapBytesOf(task), room, () => this.#write(task));
    room();
    return this.#write(task);
  }

  /** From now on, `insert` allows for what these servers may be accepting at the same time. */
  shareWith(servers: Servers): void {
    this.#pacer = new SubmissionPacer(servers);
  }

  observe(task: WorkRecord): void {
    const before = this.#tasks.get(task._id);
    if (before && before.revision >= task.revision) return;
    if (!before && !this.#arrived(task._id) && this.#mustDefer(task))
      return void this.#deferredAt.set(task.submitter, performance.now());
    for (const lock of before?.held_devices ?? []) if (this.#holders.get(lock) === before) this.#holders.delete(lock);
    for (const lock of task.held_devices ?? []) this.#holders.set(lock, task);
    if (!isOpen(task)) this.#tasks.delete(task._id);
    else this.#tasks.set(task._id, task);
    this.budget.replace(before, this.#tasks.get(task._id));
    notifyAll(this.#listeners, task, before);
  }

  /** A task counts while it is being written, so that simultaneous submissions cannot all take the same room. */
  #write(task: WorkRecord): Promise<boolean> {
    this.#arriving.set(task._id, task);
    this.budget.replace(undefined, task);
    return this.store.insert(task).finally(() => this.#arrived(task._id));
  }

  /** Stops counting a task as being written. False if it was not. */
  #arrived(id: string): boolean {
    this.budget.replace(this.#arriving.get(id), undefined);
    return this.#arriving.delete(id);
  }

  #mustDefer(task: WorkRecord): boolean {
    return task.state === "queued" && !membershipOf(task) && !this.budget.canHoldMore(task.submitter);
  }
}
