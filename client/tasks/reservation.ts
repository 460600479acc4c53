import { randomUUID } from "node:crypto";
import { once } from "node:events";
import type { PowerCommand, PowerState } from "../../schemas/entities/power.ts";
import type { Reservation as ReservationInfo, ReservationState } from "../../schemas/entities/reservation.ts";
import type { Task, Waiting } from "../../schemas/entities/task.ts";
import { MusterError, Problem } from "../../schemas/errors.ts";
import { onAbort, unlessAborted } from "../../system/async.ts";
import { ignoring, isProblem } from "../../system/bugs.ts";
import {
  type ForwardOptions,
  forwardPort,
  type LocalPort,
  type ServeOptions,
  serveConsole,
} from "../console/local-port.ts";
import { type ConsoleOptions, SerialConsole } from "../console/serial-console.ts";
import type { FileApi } from "../files/task-files.ts";
import type { Request } from "../transport/controller-api.ts";
import { RETRY_FOR_MS, type RetryOptions } from "../transport/retry.ts";
import { switchPower } from "./power.ts";
import { CLIENT_LEASE_MS, type Job, keepAlive, type RunOptions, runJob } from "./run.ts";

const WAIT_MS = 20_000;
/** Most reservations are granted within this time. Only those that are not are reported as waiting. */
const FIRST_WAIT_MS = 500;
/** How long a release waits for what has been written to reach the port. */
const FLUSH_MS = 5000;
const UNCONFIRMED = "The console was closed before its host had confirmed the last input, which may be lost.";

export type { ReservationInfo };

/** Without `for_ms`, it lasts until it is released or this process ends. */
export type ReservationTerms = Request<"reservations/create">;

export interface ReserveOptions extends Pick<RetryOptions, "onRetry"> {
  /** Gives up waiting. */
  signal?: AbortSignal | undefined;
  /** Called whenever the reason changes. */
  onWaiting?: ((waiting: Waiting) => void) | undefined;
}

function pollWhile(
  controller: FileApi,
  task_id: string,
  while_state: ReservationState,
  wait_ms: number,
  { signal, onRetry }: ReserveOptions,
): Promise<ReservationInfo> {
  signal?.throwIfAborted();
  const fields = { task_id, while_state, wait_ms };
  const reply = controller.request("reservations/get", fields, { retryMs: Infinity, signal, onRetry });
  return signal ? unlessAborted(reply, signal) : reply;
}

/** The sole use of one device, or of one for each of several roles. */
export class Reservation {
  readonly id: string;
  /** As the server last described it. */
  info: ReservationInfo;
  readonly #controller: FileApi;
  readonly #consoles = new Set<SerialConsole>();
  readonly #roles = new Map<string, Reservation>();
  readonly #cleanups: (() => void)[];

  /** Use a controller's `reserve` or `reservation`. */
  constructor(controller: FileApi, info: ReservationInfo, ...cleanups: (() => void)[]) {
    this.#controller = controller;
    this.id = info.task_id;
    this.info = info;
    this.#cleanups = cleanups;
    cleanups.push(onAbort(controller.closing, () => void this.detach()));
  }

  /** The reservation of one role's device. Extending or releasing it does so for every role. */
  role(name: string): Reservation {
    const { members = [], state, summary } = this.info;
    const member = members.find(({ role }) => role === name);
    if (!member) {
      const known = members.map(({ role }) => role).join(", ") || "none";
      throw new MusterError("not_found", `${this.id} has no role ${name}. It has: ${known}.`);
    }
    const { task_id, device_id, device_name } = member;
    if (!task_id || state === "waiting") throw new MusterError("conflict", summary);
    const info = { ...this.info, task_id, device_id, device_name, members: undefined, group: this.id };
    if (!this.#roles.has(name)) this.#roles.set(name, new Reservation(this.#controller, info));
    return this.#roles.get(name) as Reservation;
  }

  async console(options: ConsoleOptions = {}): Promise<SerialConsole> {
    const serial = this.#startConsole(options);
    await serial.opened;
    return serial;
  }

  /** Offers the console on a local port, as `rfc2217://` or `socket://`, until the reservation is released. */
  async serve(url = "rfc2217://", options: ServeOptions = {}): Promise<LocalPort> {
    const local = await serveConsole((each) => this.#startConsole(each), url, options);
    this.#cleanups.push(local.close);
    return local;
  }

  /** Offers one of the device's services on a local port, until the reservation is released. */
  async forward(service: string, options: Omit<ForwardOptions, "service"> = {}): Promise<LocalPort> {
    const local = await forwardPort(this.#controller, this.id, { ...options, service });
    this.#cleanups.push(local.close);
    return local;
  }

  /** Runs one of the device's actions inside the reservation. Resolves with the task, however it ended. */
  run(job: Omit<Job, "reservation">, options?: RunOptions): Promise<Task> {
    return runJob(this.#controller, { ...job, reservation: this.id }, options);
  }

  /** Switches or reads the device's power, and resolves with its state. Consoles stay open. */
  power(command: PowerCommand, options?: RunOptions): Promise<PowerState> {
    return switchPower(this.#controller, { reservation: this.id }, command, options);
  }

  /** Keeps it until at least this long from now. */
  async extend(forMs: number): Promise<void> {
    const fields = { task_id: this.id, for_ms: forMs };
    this.info = await this.#controller.request("reservations/extend", fields, { retryMs: RETRY_FOR_MS });
  }

  /** Resolves once it is no longer held, for whatever reason. `summary` says which. */
  async ended(options: Omit<ReserveOptions, "onWaiting"> = {}): Promise<ReservationInfo> {
    do this.info = await pollWhile(this.#controller, this.id, "held", WAIT_MS, options);
    while (this.info.state === "held");
    return this.info;
  }

  /** Closes its consoles and local ports, once their input has been sent, and stops renewing it. It is not released. */
  async detach(): Promise<void> {
    for (const cleanUp of this.#cleanups.splice(0)) cleanUp();
    const flush = async (serial: SerialConsole): Promise<void> => {
      // Handled at once, since a console that has just failed is about to emit its error.
      const closed = once(serial, "close", { signal: AbortSignal.timeout(FLUSH_MS) }).catch(() =>
        serial.destroy(new Problem(UNCONFIRMED)),
      );
      // A local port's client has just been dropped, and its console is closing by itself.
      await new Promise(setImmediate);
      serial.end(() => serial.destroy());
      await closed;
    };
    await Promise.all([...[...this.#consoles].map(flush), ...[...this.#roles.values()].map((role) => role.detach())]);
  }

  /** Frees the device. Any `exitCode` but 0 records the work as failed. Calling it again does no more. */
  async release({ retryMs = RETRY_FOR_MS, exitCode }: { retryMs?: number; exitCode?: number } = {}): Promise<void> {
    await this.detach();
    const fields = { task_id: this.id, exit_code: exitCode };
    this.info = await this.#controller.request("reservations/release", fields, { retryMs });
  }

  #startConsole(options: ConsoleOptions): SerialConsole {
    const serial = new SerialConsole(this.#controller, this.id, options);
    this.#consoles.add(serial.once("close", () => this.#consoles.delete(serial)));
    return serial;
  }
}

/** Waits for a device. It rejects at once if no enrolled device could ever match, unless `require_match` is false. */
export async function reserve(
  controller: FileApi,
  terms: ReservationTerms,
  options: ReserveOptions = {},
): Promise<Reservation> {
  const leaseMs = terms.client_lease_ms ?? (terms.for_ms === undefined ? CLIENT_LEASE_MS : undefined);
  const fields = {
    ...terms,
    require_match: terms.require_match ?? true,
    idempotency_key: terms.idempotency_key ?? randomUUID(),
    client_lease_ms: leaseMs,
    // A reservation that is to outlive its client must still not be granted to a client that has gone.
    waiting_lease_ms: leaseMs ? undefined : (terms.waiting_lease_ms ?? CLIENT_LEASE_MS),
  };
  options.signal?.throwIfAborted();
  let info = await controller.request("reservations/create", fields, { ...options, retryMs: RETRY_FOR_MS });
  const { task_id } = info;
  const stopKeepingAlive = keepAlive(controller, task_id, leaseMs ?? (fields.waiting_lease_ms as number));
  let waiting = info.waiting;
  try {
    for (let reported: string | undefined; info.state === "waiting"; ) {
      info = await pollWhile(controller, task_id, "waiting", reported ? WAIT_MS : FIRST_WAIT_MS, options);
      waiting = info.waiting ?? waiting;
      if (info.waiting && info.waiting.message !== reported) options.onWaiting?.(info.waiting);
      reported = info.waiting?.message;
    }
    // The reason for waiting is part of the error only if it never got a device.
    const why = info.started_at ? "" : (waiting?.message ?? "");
    if (info.state !== "held") throw new MusterError("conflict", `${info.summary} ${why}`.trim());
  } catch (error) {
    stopKeepingAlive();
    if (info.state === "waiting")
      await controller.request("reservations/release", { task_id }).catch(ignoring(isProblem));
    throw error;
  }
  if (!leaseMs) stopKeepingAlive();
  return new Reservation(controller, info, stopKeepingAlive);
}
