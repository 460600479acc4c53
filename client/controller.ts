import { setMaxListeners } from "node:events";
import type { PowerCommand, PowerState } from "../schemas/entities/power.ts";
import type { Profile } from "../schemas/entities/profile.ts";
import type { InputFile, Task } from "../schemas/entities/task.ts";
import { isRetryable, NotServing, Problem } from "../schemas/errors.ts";
import { limits } from "../schemas/limits.ts";
import type { Operation } from "../schemas/operations/define.ts";
import type { Page } from "../schemas/operations/paging.ts";
import type { FleetKind } from "../schemas/protocol/topics.ts";
import { settled } from "../system/bugs.ts";
import { pagesOf } from "../system/pages.ts";
import type { ForwardOptions, LocalPort } from "./console/local-port.ts";
import type { FileOptions } from "./files/task-files.ts";
import { openProfile } from "./profile.ts";
import { cancelMatching, type TaskFilter } from "./tasks/cancel.ts";
import { type LogOptions, type Output, readLog } from "./tasks/logs.ts";
import { type PowerTarget, switchPower } from "./tasks/power.ts";
import type { Reservation, ReservationTerms, ReserveOptions } from "./tasks/reservation.ts";
import { type Job, type RunOptions, runJob } from "./tasks/run.ts";
import { type FleetEvent, type WatchOptions, watchFleet } from "./tasks/watch.ts";
import type { ControllerApi, ControllerOperation, Request, Result } from "./transport/controller-api.ts";
import { dial, type MonitoredConnection } from "./transport/dial.ts";
import { type HttpEndpoint, httpEndpointOf } from "./transport/http-endpoint.ts";
import { LiveProfile } from "./transport/live-profile.ts";
import { type RetryOptions, retrying } from "./transport/retry.ts";
import { ServerList } from "./transport/server-list.ts";

const REPLY_MS = 30_000;
/** How many times one request fails over to another server. */
const MAX_FAILOVERS = 3;
/** A request refused with NotServing had no effect, so it is always repeated. This covers most MongoDB elections. */
const NOT_SERVING_RETRY_MS = 12_000;

type ListOperation = Extract<ControllerOperation, `${string}/list`>;
type ItemOf<N extends ListOperation> = Result<N> extends Page<infer Item> ? Item : never;

/** The definitions take longer to load than a request takes, so they are left until one has failed. */
async function isRepeatable(operation: ControllerOperation, fields: object): Promise<boolean> {
  const { controllerOperations } = await import("../schemas/operations/controller.ts");
  return !(controllerOperations[operation] as Operation).unrepeatable?.(fields);
}

/** A typed client for a controller's operations. If its connection is lost, the next request opens another. */
export class Controller implements ControllerApi {
  readonly profile: LiveProfile;
  readonly #closing = new AbortController();
  readonly #servers: ServerList;
  #current: MonitoredConnection;
  #dialling: Promise<MonitoredConnection> | undefined;

  /** Use `connect`. */
  constructor(profile: LiveProfile, servers: ServerList, first: MonitoredConnection) {
    this.profile = profile;
    this.#servers = servers;
    this.#current = first;
    setMaxListeners(0, this.#closing.signal);
  }

  /** The server that this client was last connected to. */
  get url(): string {
    return this.#current.connection.url;
  }

  get direct(): boolean {
    return this.#servers.direct;
  }

  /** Aborts when `close` is called. */
  get closing(): AbortSignal {
    return this.#closing.signal;
  }

  /** Rejects with a MusterError whose `code` says why. A result means that the change is stored. */
  request<N extends ControllerOperation>(
    operation: N,
    fields: Request<N>,
    options: RetryOptions = {},
  ): Promise<Result<N>> {
    const replyMs = REPLY_MS + ((fields as { wait_ms?: number }).wait_ms ?? 0);
    let mayHaveRun = false;
    let repeatable = true;
    const attempt = async (): Promise<Result<N>> => {
      for (let failovers = 0; ; failovers++) {
        const { connection, monitor } = this.#current.connection.open ? this.#current : await this.#redial();
        try {
          return await connection.request(operation, fields, replyMs);
        } catch (error) {
          if (error instanceof NotServing) await monitor.firstProbe;
          else {
            mayHaveRun = true;
            repeatable = isRetryable(error) && (await isRepeatable(operation, fields));
          }
          const anotherMayWork = this.#servers.several || connection.abandoned.aborted || !mayHaveRun;
          const failedOver = !connection.open && anotherMayWork && !this.closing.aborted;
          if (!failedOver || !isRetryable(error) || !repeatable || failovers === MAX_FAILOVERS) throw error;
        }
      }
    };
    if (options.retryMs) return retrying(attempt, options, () => repeatable);
    return retrying(attempt, { ...options, retryMs: NOT_SERVING_RETRY_MS }, (error) => error instanceof NotServing);
  }

  /** Every item of a list, fetched a page at a time. */
  async *list<N extends ListOperation>(
    operation: N,
    fields?: Omit<Request<N>, "cursor" | "limit">,
  ): AsyncGenerator<ItemOf<N>> {
    const fetchPage = (cursor?: string): Promise<Page<ItemOf<N>>> =>
      this.request(operation, { ...fields, limit: limits.pageItems, cursor } as Request<N>) as Promise<Page<ItemOf<N>>>;
    for await (const items of pagesOf(fetchPage)) yield* items;
  }

  /** Follows fleet topics on a connection of its own, until the loop is left, the signal aborts or `close` is called. */
  watch<Kind extends FleetKind>(kinds: Kind[], options: WatchOptions = {}): AsyncGenerator<FleetEvent<Kind>> {
    const signal = AbortSignal.any([this.#closing.signal, ...(options.signal ? [options.signal] : [])]);
    return watchFleet(this.profile, this.#servers, kinds, { ...options, signal });
  }

  /** Runs a task and resolves with it once it has ended, however it ended. If this process dies, the task is cancelled. */
  run(job: Job, options?: RunOptions): Promise<Task> {
    return runJob(this, job, options);
  }

  /** Switches or reads a device's power, and resolves with its state. A string is the id of a device that is free. */
  power(target: PowerTarget | string, command: PowerCommand, options?: RunOptions): Promise<PowerState> {
    return switchPower(this, typeof target === "string" ? { device_id: target } : target, command, options);
  }

  /** Cancels the unfinished tasks and reservations that match, and resolves with how many there were. */
  cancelMatching(filter: TaskFilter): Promise<number> {
    return cancelMatching(this, filter);
  }

  /** Waits for the sole use of a device. Without `for_ms` it is held until it is released, or this client ends. */
  async reserve(terms: ReservationTerms, options?: ReserveOptions): Promise<Reservation> {
    return (await import("./tasks/reservation.ts")).reserve(this, terms, options);
  }

  /** A reservation that exists, such as the one in MUSTER_RESERVATION. */
  async reservation(taskId: string): Promise<Reservation> {
    const { Reservation } = await import("./tasks/reservation.ts");
    return new Reservation(this, await this.request("reservations/get", { task_id: taskId }));
  }

  /** Forwards a local port to the port that a running action declared. Takes the id of its task or reservation. */
  async forward(taskId: string, options: ForwardOptions = {}): Promise<LocalPort> {
    return (await import("./console/local-port.ts")).forwardPort(this, taskId, options);
  }

  /** A task's output so far; with `follow`, until the task ends, through any outage. */
  logs(taskId: string, options?: LogOptions): AsyncGenerator<Output> {
    return readLog(this, taskId, options);
  }

  /** Uploads a file unless the server has it, and returns what goes into a task's `files`. */
  async upload(path: string, options?: FileOptions): Promise<InputFile> {
    return (await import("./files/task-files.ts")).uploadInput(this, path, options);
  }

  /** Saves the files of a task's last attempt, or a reservation's consoles, and returns their paths. A string is an id. */
  async download(task: Task | string, folder: string, options?: FileOptions): Promise<string[]> {
    const found = typeof task === "string" ? await this.request("tasks/get", { task_id: task }, options) : task;
    return (await import("./files/task-files.ts")).downloadOutputs(this, found, folder, options);
  }

  /** The HTTP API of the server that this client is connected to. */
  async httpEndpoint(): Promise<HttpEndpoint> {
    // This reconnects, or fails over, if need be.
    await this.request("server/info", {});
    const { ca, key_id: id, secret } = this.profile;
    return httpEndpointOf(this.#current.connection, ca, { id, secret });
  }

  /** Takes up a new CA now. A client does so by itself within a few seconds. */
  async updateCa(): Promise<void> {
    const { ca } = await this.request("server/info", {});
    await this.profile.follow(this.#current.connection, ca);
  }

  async close(): Promise<void> {
    this.#closing.abort();
    await settled(this.#dialling);
    await this.profile.settled;
    await this.#current.connection.close();
  }

  #redial(): Promise<MonitoredConnection> {
    if (this.#closing.signal.aborted) throw new Problem("This client is closed. Call connect() for another.");
    this.#dialling ??= dial(this.profile, this.#servers, { signal: this.#closing.signal })
      .then((current) => (this.#current = current))
      .finally(() => (this.#dialling = undefined));
    return this.#dialling;
  }
}

/**
 * Connects with a profile, its one-line form or its path. By default: MUSTER_PROFILE, else the local server's. The
 * signal ends the attempt with its reason, and has no effect afterwards.
 */
export async function connect(
  profile?: Profile | string,
  { signal }: { signal?: AbortSignal | undefined } = {},
): Promise<Controller> {
  const given = typeof profile === "object" ? profile : await openProfile(profile);
  const loaded = given instanceof LiveProfile ? given : new LiveProfile(given);
  const servers = new ServerList(loaded.urls);
  const first = await dial(loaded, servers, { signal }).catch((error: unknown) =>
    Promise.reject(signal?.reason ?? error),
  );
  return new Controller(loaded, servers, first);
}
