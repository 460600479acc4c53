import { setTimeout as sleep } from "node:timers/promises";
import { MusterError, Problem } from "../schemas/errors.ts";
import { limits } from "../schemas/limits.ts";
import { controllerOperations } from "../schemas/operations/controller.ts";
import type { Operation } from "../schemas/operations/define.ts";
import type { OperationName, RequestOf, ResultOf } from "../schemas/operations/index.ts";
import type { Page } from "../schemas/operations/paging.ts";
import type { Profile } from "../schemas/profile.ts";
import type { FleetKind } from "../schemas/topics.ts";
import { backoffMs } from "./backoff.ts";
import type { Connection } from "./connection.ts";
import { dial, isPassing } from "./dial.ts";
import { loadProfile } from "./profile.ts";
import { type FleetEvent, type WatchOptions, watchFleet } from "./watch.ts";

export type ControllerOperation = OperationName<"controller">;
export type Request<N extends ControllerOperation> = RequestOf<"controller", N>;
export type Result<N extends ControllerOperation> = ResultOf<"controller", N>;
type ListOperation = Extract<ControllerOperation, `${string}/list`>;
type ItemOf<N extends ListOperation> = Result<N> extends Page<infer Item> ? Item : never;

export interface RequestOptions {
  /** How long to keep trying while the server is unavailable. Only what is safe to repeat is repeated. */
  retryMs?: number;
  /** Ends the retries. */
  signal?: AbortSignal;
}

/** A typed client for a controller's operations. If its connection is lost, the next request opens another. */
export class Controller {
  readonly profile: Profile;
  readonly #closing = new AbortController();
  #connection: Connection<"controller">;
  #dialling: Promise<Connection<"controller">> | undefined;

  /** Use `connect`. */
  constructor(profile: Profile, connection: Connection<"controller">) {
    this.profile = profile;
    this.#connection = connection;
  }

  /** Rejects with a MusterError whose `code` says why. A result means that the change is stored. */
  async request<N extends ControllerOperation>(
    operation: N,
    fields: Request<N>,
    { retryMs = 0, signal }: RequestOptions = {},
  ): Promise<Result<N>> {
    const deadline = performance.now() + retryMs;
    for (let failures = 0; ; failures++) {
      let sent = false;
      try {
        const connection = this.#connection.open ? this.#connection : await this.#redial();
        sent = true;
        return await connection.request(operation, fields);
      } catch (error) {
        const delayMs = Math.max(backoffMs(failures), (error instanceof MusterError && error.retryAfterMs) || 0);
        const repeatable = !sent || !(controllerOperations[operation] as Operation).unrepeatable?.(fields);
        if (!isPassing(error) || !repeatable || performance.now() + delayMs > deadline) throw error;
        const stop = AbortSignal.any([this.#closing.signal, ...(signal ? [signal] : [])]);
        await sleep(delayMs, undefined, { signal: stop }).catch(() => Promise.reject(error));
      }
    }
  }

  /** Every item of a list, fetched a page at a time. */
  async *list<N extends ListOperation>(
    operation: N,
    fields?: Omit<Request<N>, "cursor" | "limit">,
  ): AsyncGenerator<ItemOf<N>> {
    const fetchPage = (cursor?: string): Promise<Page<ItemOf<N>>> =>
      this.request(operation, { ...fields, limit: limits.pageItems, cursor } as Request<N>) as Promise<Page<ItemOf<N>>>;
    let page = await fetchPage();
    yield* page.items;
    while (page.cursor) {
      page = await fetchPage(page.cursor);
      yield* page.items;
    }
  }

  /** Follows fleet topics on a connection of its own, until the loop is left, the signal aborts or `close` is called. */
  watch<Kind extends FleetKind>(kinds: Kind[], options: WatchOptions = {}): AsyncGenerator<FleetEvent<Kind>> {
    const signal = AbortSignal.any([this.#closing.signal, ...(options.signal ? [options.signal] : [])]);
    return watchFleet(this.profile, kinds, { ...options, signal });
  }

  async close(): Promise<void> {
    this.#closing.abort();
    await this.#dialling?.catch(() => {});
    await this.#connection.close();
  }

  #redial(): Promise<Connection<"controller">> {
    if (this.#closing.signal.aborted) throw new Problem("This client is closed. Call connect() for another.");
    this.#dialling ??= dial(this.profile, { signal: this.#closing.signal })
      .then((connection) => (this.#connection = connection))
      .finally(() => (this.#dialling = undefined));
    return this.#dialling;
  }
}

/** Connects with a profile or the path of one. By default: the file that MUSTER_PROFILE names, else the local server's. */
export async function connect(profile?: Profile | string): Promise<Controller> {
  const loaded = typeof profile === "object" ? profile : await loadProfile(profile);
  return new Controller(loaded, await dial(loaded));
}
