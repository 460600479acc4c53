import { followMembers, isBacked, newMember, stopMember } from "../model/group-changes.ts";
import {
  type GroupRecord,
  isGroup,
  isOpen,
  type Member,
  membershipOf,
  type ReservationRecord,
  type WorkRecord,
} from "../model/work.ts";
import { requestStop, unlockDevice } from "../model/work-changes.ts";
import type { ErrorHandler } from "../requests/error-handler.ts";
import { KeyedQueue } from "../storage/keyed-queue.ts";
import type { OpenTasks } from "./open-tasks.ts";

const RETRY_MS = 1000;

/** Keeps each group and its members in step. Every server does this for every group, so none depends on one. */
export class GroupMembers {
  readonly #tasks: OpenTasks;
  readonly #handleError: ErrorHandler;
  readonly #queue = new KeyedQueue();
  /** The groups for which a pass is queued and has not begun. */
  readonly #due = new Set<string>();
  /** Open members that memory shows no group for. The database decides whether they have one. */
  readonly #suspects = new Map<string, WorkRecord>();
  #running = false;

  constructor(tasks: OpenTasks, handleError: ErrorHandler) {
    this.#tasks = tasks;
    this.#handleError = handleError;
    tasks.onChange((task, before) => this.#observe(task, before));
  }

  /** Call it once the tasks are loaded. */
  start(stopped: AbortSignal): void {
    this.#running = true;
    stopped.addEventListener("abort", () => (this.#running = false));
    for (const task of this.#tasks.values()) this.#observe(task);
  }

  /** Takes the steps that are due. Once it resolves for a group that is ending, no member is held. */
  reconcile(id: string): Promise<unknown> {
    return this.#queue.run(id, async () => {
      this.#due.delete(id);
      const suspects = [...this.#suspects.values()].filter((member) => membershipOf(member)?.group === id);
      const group = await this.#tasks.store.find(id);
      if (!this.#running) return;
      await Promise.all(suspects.filter((member) => !isBacked(member, group)).map(({ _id }) => this.#endOrphan(_id)));
      for (const member of suspects) if (this.#suspects.get(member._id) === member) this.#suspects.delete(member._id);
      if (!isGroup(group) || !group.members) return;
      const members = await Promise.all(group.members.map((member) => this.#reconcileMember(group, member)));
      await this.#tasks.update(id, (stored) =>
        isGroup(stored) && stored.members?.[0]?.task_id === group.members?.[0]?.task_id
          ? followMembers(stored, members.flat())
          : undefined,
      );
    });
  }

  /** A member is made even if its group is ending. Otherwise a slower server could make it after the lock had gone. */
  async #reconcileMember(group: GroupRecord, member: Member): Promise<ReservationRecord[]> {
    const { store } = this.#tasks;
    if (!(await store.find(member.task_id))) {
      // It ended so long ago that it has been deleted.
      if (!group.held_devices?.includes(member.device_id)) return [];
      await store.insert(newMember(group, member));
    }
    const stored = await this.#tasks.update(member.task_id, (task) => stopMember(group, task as ReservationRecord));
    return [stored as ReservationRecord];
  }

  #endOrphan(id: string): Promise<unknown> {
    return this.#tasks.update(
      id,
      (task) => unlockDevice(task) ?? requestStop(task, "cancelled", "server", "Its group has ended."),
    );
  }

  #observe(task: WorkRecord, before?: WorkRecord): void {
    const id = isGroup(task) ? task.members && task._id : membershipOf(task)?.group;
    // Most changes only renew a lease.
    const renewal = before?.state === task.state && before.held_devices?.length === task.held_devices?.length;
    if (!id || (renewal && !(isGroup(task) && task.restarting))) return;
    if (!isGroup(task) && isOpen(task) && !isBacked(task, this.#tasks.cached(id))) this.#suspects.set(task._id, task);
    this.#schedule(id);
  }

  #schedule(id: string): void {
    if (!this.#running || this.#due.has(id)) return;
    this.#due.add(id);
    this.reconcile(id).catch((error: unknown) => {
      if (!this.#running || this.#handleError(error).code !== "unavailable") return;
      setTimeout(() => this.#schedule(id), RETRY_MS).unref();
    });
  }
}
