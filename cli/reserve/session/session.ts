import { createInterface } from "node:readline";
import type { Controller, Reservation } from "../../../client/index.ts";
import { MusterError, messageOf } from "../../../schemas/errors.ts";
import { limits } from "../../../schemas/limits.ts";
import { pause, unlessAborted } from "../../../system/async.ts";
import { isProblem, isSyntaxError, reportBug } from "../../../system/bugs.ts";
import { tryIgnoring } from "../../../system/try.ts";
import { CANCELLED_EXIT_CODE, LAB_FAULT_EXIT_CODE, USAGE_EXIT_CODE, UsageProblem } from "../../exit-codes.ts";
import { withController } from "../../remote/requests.ts";
import { stopping, stopSignal } from "../../stop-signal.ts";
import { releaseOrWarn } from "../reservations.ts";
import { membersOf, rolesOf } from "../roles.ts";
import { acquire, inherit, type SessionFlags } from "./acquire.ts";
import { endOf, envelope, parseRequest, Released, Unexpected } from "./requests.ts";
import { SessionDevice } from "./session-device.ts";

const PARENT_POLL_MS = 1000;
const SERVER_POLL_MS = 15_000;

function send(message: object): void {
  process.stdout.write(`${JSON.stringify(message)}\n`);
}

function kindOf(error: unknown): "usage" | "unexpected" | "released" | "lab" {
  if (error instanceof UsageProblem || (error instanceof MusterError && error.code === "invalid_request"))
    return "usage";
  return error instanceof Unexpected ? "unexpected" : error instanceof Released ? "released" : "lab";
}

function describeError(error: unknown): object {
  return { kind: kindOf(error), message: messageOf(error) };
}

/** A run waits out any outage of the server, and a test suite must not wait for ever. */
function whenServerIsLost(controller: Controller): AbortSignal {
  const lost = new AbortController();
  const { closing: signal } = controller;
  async function watch(): Promise<never> {
    for (;;) {
      await pause(SERVER_POLL_MS, signal);
      await controller.request("keys/self", {}, { retryMs: limits.sessionOutageMs, signal });
    }
  }
  watch().catch((error: unknown) => lost.abort(error));
  return lost.signal;
}

/** Holds devices for the program that started this one, and answers its requests. They may overlap. */
class Session {
  readonly #devices = new Map<string | undefined, SessionDevice>();
  readonly #running = new Map<number, AbortController>();
  readonly #ended = new AbortController();
  readonly #signal = AbortSignal.any([stopSignal(), this.#ended.signal]);
  /** What the program gave with `end`. */
  #exitCode: number | undefined;
  /** From then on, requests are answered by the last line, which says why the session has ended. */
  #over = false;

  constructor() {
    const end = (): void => this.#ended.abort();
    createInterface({ input: process.stdin })
      .on("line", (line) => void this.#answer(line))
      .on("close", end);
    process.stdout.on("error", end);
    // A process that the program forked can keep the input open after the program has been killed.
    const parent = process.ppid;
    setInterval(() => process.ppid === parent || end(), PARENT_POLL_MS).unref();
  }

  get stopped(): boolean {
    return this.#signal.aborted;
  }

  async hold(controller: Controller, target: string | undefined, flags: SessionFlags): Promise<void> {
    const own = !flags.reservation;
    const signal = AbortSignal.any([this.#signal, whenServerIsLost(controller)]);
    const reservation = await (own ? acquire : inherit)(controller, target, flags, signal);
    try {
      const devices = await unlessAborted(this.#open(controller, reservation, flags.uart), signal);
      send({ id: 0, result: { reservation: reservation.id, own, devices } });
      throw endOf(await unlessAborted(reservation.ended({ signal }), signal));
    } finally {
      this.#over = true;
      for (const request of this.#running.values()) request.abort();
      const exitCode = this.#exitCode ?? (this.stopped ? CANCELLED_EXIT_CODE : LAB_FAULT_EXIT_CODE);
      await (own ? releaseOrWarn(reservation, exitCode) : reservation.detach());
    }
  }

  #open(controller: Controller, reservation: Reservation, uart: string | undefined): Promise<object[]> {
    return Promise.all(
      membersOf(reservation).map(async ([role, member]) => {
        const device = new SessionDevice(controller, member, uart);
        this.#devices.set(role, device);
        return { role, ...(await device.open()) };
      }),
    );
  }

  async #answer(line: string): Promise<void> {
    if (this.#over) return;
    const message: unknown = tryIgnoring(isSyntaxError, () => JSON.parse(line));
    const { id, role } = envelope.safeParse(message).data ?? {};
    if (id === undefined)
      return send({ id: null, error: describeError(new UsageProblem("Each line must be JSON with a whole `id`.")) });
    const cancelled = new AbortController();
    this.#running.set(id, cancelled);
    try {
      send({ id, result: (await this.#handle(message, role, cancelled.signal)) ?? null });
    } catch (error) {
      if (!isProblem(error) && !cancelled.signal.aborted) reportBug(error);
      if (!this.#over) send({ id, error: describeError(error) });
    } finally {
      this.#running.delete(id);
    }
  }

  async #handle(message: unknown, role: string | undefined, signal: AbortSignal): Promise<unknown> {
    const request = parseRequest(message);
    if (request.do === "cancel") return this.#running.get(request.request)?.abort();
    if (request.do === "end") {
      this.#exitCode = request.exit_code;
      return this.#ended.abort();
    }
    const device = this.#devices.get(role);
    if (!device) throw new UsageProblem("Wait for the first line, and give the `role` of one of its devices.");
    return device.handle(request, signal);
  }
}

export async function session(target: string | undefined, flags: SessionFlags): Promise<void> {
  const current = new Session();
  try {
    const roles = rolesOf(flags);
    if (roles && target !== undefined) throw new UsageProblem("Give either one target or roles, not both.");
    await withController(flags, (controller) => current.hold(controller, target, flags));
  } catch (error) {
    if (current.stopped) {
      if (stopping.aborted) process.exitCode = CANCELLED_EXIT_CODE;
      return;
    }
    if (!isProblem(error)) throw error;
    send({ error: describeError(error) });
    process.exitCode = error instanceof UsageProblem ? USAGE_EXIT_CODE : LAB_FAULT_EXIT_CODE;
  } finally {
    process.stdin.destroy();
  }
}
