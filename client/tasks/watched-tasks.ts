import type { Task } from "../../schemas/entities/task.ts";
import { finalStates, isFinal } from "../../schemas/entities/work-constants.ts";
import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { pagesOf } from "../../system/pages.ts";
import type { Connection } from "../transport/connection.ts";

/** Tasks are not stored in quite the order of their times. No write is late by this much. */
const OVERLAP_MS = 60_000;
const FETCHES_AT_ONCE = 500;

/**
 * What a watch has seen of tasks. A snapshot holds only unfinished ones, so this finds those that ended during a gap.
 * All its times are the server's.
 */
export class WatchedTasks {
  readonly #unfinished = new Set<string>();
  /** Those of `#unfinished` that this connection has yet to mention. */
  #unconfirmed = new Set<string>();
  /** Recent tasks whose end has been delivered. */
  readonly #ended = new Map<string, { created: number; revision: number }>();
  #began: number | undefined;
  #connectedAt = 0;
  /** Every task created before this has been seen, or had ended before the watch began. Unset until the first sync. */
  #completeUpTo: number | undefined;
  #live = false;

  /** Call it before subscribing. */
  async connected(connection: Connection<"controller">): Promise<void> {
    this.#live = false;
    this.#unconfirmed = new Set(this.#unfinished);
    this.#connectedAt = Date.parse((await connection.request("server/info", {})).time);
    this.#began ??= this.#connectedAt;
  }

  /** Returns false for a stale revision: one that is no newer than a final state already delivered. */
  record({ task_id, state, created_at, revision }: Task): boolean {
    if (revision <= (this.#ended.get(task_id)?.revision ?? 0)) return false;
    const created = Date.parse(created_at);
    this.#unconfirmed.delete(task_id);
    if (this.#live) this.#advance(created);
    if (isFinal(state)) {
      this.#unfinished.delete(task_id);
      this.#ended.set(task_id, { created, revision });
    } else this.#unfinished.add(task_id);
    return true;
  }

  /** Call it when the snapshot is complete. If it fails, the next connection takes up what is left. */
  async *missed(connection: Connection<"controller">): AsyncGenerator<Task> {
    const gap = this.#completeUpTo ?? (this.#began === this.#connectedAt ? undefined : this.#began);
    if (gap !== undefined) yield* this.#endedAndCreatedSince(connection, gap - OVERLAP_MS);
    const ids = [...this.#unconfirmed];
    for (let start = 0; start < ids.length; start += FETCHES_AT_ONCE) {
      const tasks = await Promise.all(
        ids.slice(start, start + FETCHES_AT_ONCE).map((id) => this.#fetch(connection, id)),
      );
      yield* tasks.filter((task) => task !== undefined).filter(({ state }) => isFinal(state));
    }
    this.#advance(this.#connectedAt);
    this.#live = true;
  }

  async *#endedAndCreatedSince(connection: Connection<"controller">, since: number): AsyncGenerator<Task> {
    const search = { states: [...finalStates], limit: limits.pageItems };
    for await (const tasks of pagesOf((cursor) => connection.request("tasks/list", { ...search, cursor }))) {
      for (const task of tasks) {
        if (Date.parse(task.created_at) < since) return;
        const followed = this.#unfinished.has(task.task_id) && !this.#unconfirmed.has(task.task_id);
        if (!followed && Date.parse(task.ended_at as string) >= (this.#began as number)) yield task;
      }
    }
  }

  /** A task that the server no longer keeps is forgotten. */
  async #fetch(connection: Connection<"controller">, task_id: string): Promise<Task | undefined> {
    try {
      return await connection.request("tasks/get", { task_id });
    } catch (error) {
      if (!(error instanceof MusterError && error.code === "not_found")) throw error;
      this.#unfinished.delete(task_id);
      return undefined;
    }
  }

  /** Advances in steps, so that `#ended` is not pruned for every task. */
  #advance(time: number): void {
    if (this.#completeUpTo !== undefined && time < this.#completeUpTo + OVERLAP_MS / 4) return;
    this.#completeUpTo = time;
    for (const [id, { created }] of this.#ended) if (created < time - OVERLAP_MS) this.#ended.delete(id);
  }
}
