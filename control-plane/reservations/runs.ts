import type { Assignment } from "../../schemas/entities/task.ts";
import { isFinal } from "../../schemas/entities/work-constants.ts";
import { MusterError } from "../../schemas/errors.ts";
import type { ValidRequest } from "../../schemas/operations/index.ts";
import type { HostActor } from "../hosts/actor.ts";
import { grant } from "../model/reservation-changes.ts";
import {
  isHeld,
  isReservation,
  type Lease,
  lockOf,
  type ReservationRecord,
  termsOf,
  unreportedAttempt,
  type WorkRecord,
} from "../model/work.ts";
import { offer, requestStop, unlockDevice, type WorkChange } from "../model/work-changes.ts";
import { assignmentOf } from "../model/work-views.ts";
import type { ErrorHandler } from "../requests/error-handler.ts";
import type { OpenTasks } from "../scheduling/open-tasks.ts";
import { DuplicateKey } from "../storage/entity-store.ts";
import { Watchers } from "./watchers.ts";

const RETRY_MS = 1000;

/** Whether the run has the lock that its reservation's runs take in turn. */
function hasTurn(run: WorkRecord): boolean {
  return run.held_devices?.includes(lockOf(run.device_id as string, termsOf(run).reservation)) ?? false;
}

/** A run that was lost has no lease any more, but its action may go on. */
function leaseOf(run: WorkRecord): Lease | undefined {
  return run.lease ?? unreportedAttempt(run);
}

/** Swaps the shared lock for one of the run's own, by which it still counts as running on the device. */
function giveUpTurn(run: WorkRecord): WorkChange {
  if (!hasTurn(run)) return undefined;
  return { held_devices: [`${run.held_devices?.[0]}/${run._id}`] };
}

/**
 * The tasks inside reservations. They bypass the scheduler, and end with the reservation. They run one at a time, but
 * for one that serves a port: its host decides what can run beside it.
 */
export class Runs {
  readonly watchers: Watchers;
  readonly #tasks: OpenTasks;
  readonly #handleError: ErrorHandler;
  /** The runs of each reservation that are unfinished or unreported, by id. */
  readonly #inside = new Map<string, Map<string, WorkRecord>>();
  #stopped = false;

  /** The tasks must have been loaded. */
  constructor(tasks: OpenTasks, handleError: ErrorHandler) {
    this.#tasks = tasks;
    this.#handleError = handleError;
    for (const task of tasks.values()) this.#observe(task);
    tasks.onChange((task) => this.#observe(task));
    // Registered second, so that a watcher sees `#inside` as it is after the change.
    this.watchers = new Watchers(tasks);
  }

  /** The run whose port is the reservation's: the one that serves a port, or else one that may be about to. */
  current(reservationId: string): WorkRecord | undefined {
    const running = this.#of(reservationId).filter(isHeld);
    return running.find((run) => !hasTurn(run)) ?? running[0];
  }

  async claim(
    { task_id, lease_id, serving, wait_ms }: ValidRequest<"host", "reservations/claim">,
    actor: HostActor,
  ): Promise<Assignment | null> {
    const isServed = (task: WorkRecord | undefined): task is ReservationRecord =>
      task?.lease?.lease_id === lease_id && task.lease.host_id === actor.host._id && isReservation(task);
    const heldDevice = (): string | undefined => {
      const parent = this.#tasks.cached(task_id);
      return isServed(parent) && isHeld(parent) ? parent.lease?.device_id : undefined;
    };
    // A host asks for runs only once its health check and `before` have passed, and its last run is over or serving.
    if (this.#tasks.cached(task_id)?.state === "preparing")
      await this.#tasks.update(task_id, (task) =>
        isServed(task)
          ? grant(task, actor.devices.get((task.lease as Lease).device_id).reservation_limit_ms)
          : undefined,
      );
    const settle = (run: WorkRecord): WorkChange =>
      serving && leaseOf(run)?.lease_id === serving ? giveUpTurn(run) : unlockDevice(run);
    for (const run of heldDevice() ? this.#of(task_id).filter(settle) : []) await this.#tasks.update(run._id, settle);
    await this.watchers.until(task_id, () => !heldDevice() || this.#next(task_id) !== undefined, wait_ms);
    const deviceId = heldDevice();
    if (!deviceId) throw new MusterError("lease_lost", "This host serves no such reservation now.");
    const next = this.#next(task_id);
    if (!next || actor.closed) return null;
    try {
      const run = await this.#tasks.update(next._id, (task) => offer(task, actor.host._id, deviceId));
      return run.state === "offered" ? assignmentOf(run, actor.devices.get(deviceId)) : null;
    } catch (error) {
      if (error instanceof DuplicateKey) return null;
      throw error;
    }
  }

  stop(): void {
    this.#stopped = true;
  }

  #of(reservationId: string): WorkRecord[] {
    return [...(this.#inside.get(reservationId)?.values() ?? [])];
  }

  /** An offer whose reply was lost is made again. */
  #next(reservationId: string): WorkRecord | undefined {
    const current = this.#of(reservationId).find(hasTurn);
    if (current) return current.state === "offered" ? current : undefined;
    return this.#of(reservationId)
      .filter(({ state }) => state === "queued")
      .sort((one, other) => other.priority - one.priority || (one._id < other._id ? -1 : 1))[0];
  }

  #observe(task: WorkRecord): void {
    const id = task._id;
    const { reservation } = termsOf(task);
    if (reservation === undefined) {
      if (this.#inside.has(id) && !isHeld(task)) for (const run of this.#of(id)) this.#end(run);
      return;
    }
    const runs = this.#inside.get(reservation) ?? new Map<string, WorkRecord>();
    if (isFinal(task.state) && !task.held_devices) runs.delete(id);
    else runs.set(id, task);
    if (runs.size > 0) this.#inside.set(reservation, runs);
    else this.#inside.delete(reservation);
    // The run was stored just as its reservation ended, or the server stopped between ending the two.
    if (runs.has(id) && !isHeld(this.#tasks.cached(reservation))) this.#end(task);
  }

  #end(run: WorkRecord): void {
    if (run.state === "stopping" || this.#stopped) return;
    // Memory may be behind another server's write, and must not end a run whose reservation has just begun.
    this.#tasks.store
      .find(termsOf(run).reservation as string)
      .then<unknown>(
        (parent) =>
          isHeld(parent) ||
          this.#tasks.update(
            run._id,
            (task) =>
              // A host gives a reservation's device up only after the runs inside it.
              (parent?.held_devices ? undefined : unlockDevice(task)) ?? requestStop(task, "cancelled", "server"),
          ),
      )
      .catch((error: unknown) => {
        if (this.#stopped || this.#handleError(error).code !== "unavailable") return;
        setTimeout(() => this.#end(run), RETRY_MS).unref();
      });
  }
}
