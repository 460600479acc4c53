import pLimit from "p-limit";
import type { Assignment } from "../../schemas/entities/task.ts";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { acquireSlot, pause } from "../../system/async.ts";
import { ignoring, isAbortOf, isProblem, reportUnless } from "../../system/bugs.ts";
import { builtinHandlers, commandHandler } from "../actions/handlers.ts";
import { hasCode } from "../connection/server-link.ts";
import type { Device } from "../devices/device.ts";
import { finishAttempt, runAttempt, type SavedAttempt } from "./attempt.ts";
import { CLAIM_TIMEOUT_MS, claimLoop } from "./claim-loop.ts";
import { reportHealth, runHealthCheck } from "./health-check.ts";
import { HostFault } from "./host-faults.ts";
import { type AttemptScope, type DeviceGrant, type WorkContext, withoutHooks } from "./work-context.ts";

/** The longest pause between claims that the server answers at once, with no task or with `conflict`. */
const CLAIM_PAUSE_MS = 1000;
/** After a fault of the host, the device waits this long, doubling with each in a row, so that it cannot fail a whole queue. */
const FAULT_PAUSE_MS = 500;
const LONGEST_FAULT_PAUSE_MS = 60_000;
/** A health check that the host kept from running is tried again this soon. */
const RECHECK_MS = 15_000;

/** Claims and runs one device's tasks, and its health checks. Only one of them uses the device at a time. */
export class DeviceWorker {
  readonly #work: WorkContext;
  readonly #deviceId: string;
  readonly #find: () => Device | undefined;
  readonly #mutex = pLimit(1);
  readonly #seenLeases: string[];
  #unfinished: SavedAttempt[];
  #working: Promise<void> | undefined;
  #checking: Promise<string | undefined> | undefined;
  #nextCheck: NodeJS.Timeout | undefined;
  #checkDue = true;
  #healthConfig = "";

  constructor(work: WorkContext, deviceId: string, find: () => Device | undefined, unfinished: SavedAttempt[]) {
    this.#work = work;
    this.#deviceId = deviceId;
    this.#find = find;
    this.#unfinished = unfinished;
    this.#seenLeases = unfinished.map(({ info }) => info.lease_id);
  }

  /** Starts work if there are actions or unfinished attempts. A heartbeat must have reported the device first. */
  start(device: Device | undefined): void {
    if (this.#work.stopping.aborted) return;
    if (this.#unfinished.length > 0 || device?.actions.byName.size) {
      this.#working ??= this.#serve().finally(() => {
        this.#working = undefined;
      });
    }
    this.checkHealthIfDue(device);
  }

  /** Checks the device's health if it has appeared, has a new check, or is due for one. */
  checkHealthIfDue(device: Device | undefined): void {
    const { health, healthIntervalMs } = device?.actions ?? {};
    const status = device?.status.status;
    const config = JSON.stringify([health, healthIntervalMs]);
    if (config !== this.#healthConfig || status === "absent" || status === "fault") this.#checkDue = true;
    this.#healthConfig = config;
    const free = this.#mutex.activeCount === 0 && !this.#checking && this.#unfinished.length === 0;
    if (device?.downtime) this.#checkDue = true;
    if (!health || status !== "ready" || device?.downtime || !this.#checkDue || !free || this.#work.stopping.aborted)
      return;
    this.#checkDue = false;
    clearTimeout(this.#nextCheck);
    this.#checking = this.#check().finally(() => {
      this.#checking = undefined;
      const checkAgain = (): void => {
        this.#checkDue = true;
        this.checkHealthIfDue(this.#find());
      };
      const waitMs = this.#checkMissed ? Math.min(RECHECK_MS, healthIntervalMs ?? RECHECK_MS) : healthIntervalMs;
      this.#nextCheck = setTimeout(checkAgain, waitMs).unref();
    });
  }

  /** Resolves once all its work has ended. Call it after `stopping` has aborted. */
  async stopped(): Promise<void> {
    await Promise.all([this.#working, this.#checking]);
    clearTimeout(this.#nextCheck);
  }

  /** Whether the host kept the last health check, a task's included, from telling anything. */
  get #checkMissed(): boolean {
    return this.#work.hostFaults.has("health", this.#deviceId);
  }

  readonly #scope: AttemptScope = {
    acquire: (signal) => this.#acquire(signal),
    handlerFor: async (action, context, info) => {
      if (action.builtin === "serial") return (await import("./serial-run.ts")).serialHandler(context);
      if (action.builtin !== "reserve")
        return action.builtin ? builtinHandlers[action.builtin] : commandHandler(action);
      // Loaded at first use, since it brings in the WebSocket code.
      return (await import("./reservation.ts")).reservationHandler(this.#work, this.#scope, action, context, info);
    },
  };

  async #acquire(signal: AbortSignal, hooks = true): Promise<DeviceGrant> {
    const checking = this.#checking;
    const unlock = await acquireSlot(this.#mutex, signal);
    try {
      const healthFault = await checking;
      const device = this.#find();
      if (!device) throw new Problem("The host no longer has this device.");
      const lock = device.acquire();
      const actions = hooks ? device.actions : withoutHooks(device.actions);
      return { device, lock, actions, healthFault, release: () => lock.release().finally(unlock) };
    } catch (error) {
      unlock();
      throw error;
    }
  }

  /** Runs the health check, and resolves with its fault once the server has that. It never rejects. */
  async #check(): Promise<string | undefined> {
    const { stopping, sandboxes, configDir, log } = this.#work;
    const grant = await this.#acquire(stopping).catch(ignoring(isProblem, isAbortOf(stopping)));
    const workspace = this.#work.newWorkspace();
    try {
      if (!grant?.actions.health) return undefined;
      const { device, lock } = grant;
      const context = { deviceId: this.#deviceId, device, lock, workspace, sandboxes, configDir, env: {} };
      const fault = await runHealthCheck(this.#work, context, grant.actions.health);
      if (fault) log.warn(`Device ${device.description.name} is unwell. ${fault}`);
      // The device stays locked until the server has this report, so that it cannot arrive after a later attempt's.
      await reportHealth(this.#work, this.#deviceId, fault);
      return fault;
    } catch (error) {
      return error instanceof HostFault ? undefined : reportUnless(error, isAbortOf(stopping));
    } finally {
      this.#work.discard(workspace);
      await grant?.release();
    }
  }

  async #serve(): Promise<void> {
    for (const record of this.#unfinished) {
      const acquire: AttemptScope["acquire"] = (signal) => this.#acquire(signal, !record.info.reservation);
      await finishAttempt(this.#work, { ...this.#scope, acquire }, record);
    }
    this.#unfinished = [];
    const assignments = claimLoop({
      claim: () => this.#claim(),
      longestPauseMs: CLAIM_PAUSE_MS,
      signal: this.#work.stopping,
      seenLeases: this.#seenLeases,
      shouldContinue: () => {
        const device = this.#find();
        this.checkHealthIfDue(device);
        return Boolean(device?.actions.byName.size);
      },
    });
    const { disk, gate, stopping } = this.#work;
    let hostFaults = 0;
    await disk.untilUsable();
    await gate.untilOpen(stopping);
    for await (const assignment of assignments) {
      // An offer that is not taken up costs its task no attempt, and goes to another device.
      const verdict =
        (await disk.isUsable()) && gate.isOpen ? await runAttempt(this.#work, this.#scope, assignment) : undefined;
      hostFaults = verdict?.host_fault ? hostFaults + 1 : 0;
      if (hostFaults > 0) {
        const pauseMs = Math.min(FAULT_PAUSE_MS * 2 ** (hostFaults - 1), LONGEST_FAULT_PAUSE_MS);
        const paused = pause(pauseMs, stopping).catch(ignoring(isAbortOf(stopping)));
        await (this.#find()?.delayFor("host_fault", paused) ?? paused);
      }
      await disk.untilUsable();
      await gate.untilOpen(stopping);
      if (this.#checkMissed) this.#checkDue = true;
      // A board that has been recovered should not stay in quarantine until the next periodic check.
      if (this.#find()?.actions.byName.get(assignment.action)?.recovery) this.#checkDue = true;
    }
  }

  #claim(): Promise<{ assignment: Assignment | null } | undefined> {
    const { serverLink, stopping, log } = this.#work;
    const request = { device_id: this.#deviceId, wait_ms: limits.longestWaitMs };
    return serverLink.request("claim", request, stopping, CLAIM_TIMEOUT_MS).catch((error: unknown) => {
      if (!stopping.aborted && !hasCode(error, "conflict")) log.debug(`A claim was refused. ${messageOf(error)}`);
      return reportUnless(error, isProblem, isAbortOf(stopping));
    });
  }
}
