import { backoffMs } from "../../client/transport/backoff.ts";
import type { Assignment } from "../../schemas/entities/task.ts";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { pause, Turns } from "../../system/async.ts";
import { ignoring, isAbortOf, isProblem, reportUnless } from "../../system/bugs.ts";
import { hasCode } from "../connection/server-link.ts";
import type { Device } from "../devices/device.ts";
import type { AttemptInfo } from "../workspace/journal.ts";
import type { Workspace } from "../workspace/workspace.ts";
import { finishAttempt, runAttempt } from "./attempt.ts";
import { untilDiskHasRoom } from "./disk-space.ts";
import { examine, reportHealth } from "./health.ts";
import type { DeviceProvider, WorkContext } from "./work-context.ts";

const CLAIM_TIMEOUT_MS = limits.longestWaitMs + 30_000;
/** The longest between claims that the server answers at once, with nothing or with `conflict`. */
const CLAIM_PAUSE_MS = 1000;
const LEASES_REMEMBERED = 64;

export interface Unfinished {
  workspace: Workspace;
  ticket: AttemptInfo;
}

/** The work of one device: its claims, its attempts and its health checks, never two of them on it at once. */
export class DeviceWorker {
  readonly #site: WorkContext;
  readonly #deviceId: string;
  readonly #find: () => Device | undefined;
  readonly #turns = new Turns();
  readonly #leasesSeen: string[] = [];
  #unfinished: Unfinished[];
  #working: Promise<void> | undefined;
  #checking: Promise<string | undefined> | undefined;
  #nextCheck: NodeJS.Timeout | undefined;
  #checkDue = true;
  #healthConfig = "";

  constructor(site: WorkContext, deviceId: string, find: () => Device | undefined, unfinished: Unfinished[]) {
    this.#site = site;
    this.#deviceId = deviceId;
    this.#find = find;
    this.#unfinished = unfinished;
  }

  /** Starts claiming, if there is reason to. The server must have had a heartbeat with this device. */
  open(device: Device | undefined): void {
    if (this.#site.stopping.aborted) return;
    if (this.#unfinished.length > 0 || device?.repertoire.actions.size) {
      this.#working ??= this.#work().finally(() => {
        this.#working = undefined;
      });
    }
    this.notice(device);
  }

  /** Checks the device's health if it has appeared, has a new check, or is due for one. */
  notice(device: Device | undefined): void {
    const { health, healthIntervalMs } = device?.repertoire ?? {};
    const status = device?.status.status;
    const config = JSON.stringify([health, healthIntervalMs]);
    if (config !== this.#healthConfig || status === "absent" || status === "fault") this.#checkDue = true;
    this.#healthConfig = config;
    const free = this.#turns.idle && !this.#checking && this.#unfinished.length === 0;
    if (!health || status !== "ready" || !this.#checkDue || !free || this.#site.stopping.aborted) return;
    this.#checkDue = false;
    clearTimeout(this.#nextCheck);
    this.#checking = this.#check().finally(() => {
      this.#checking = undefined;
      this.#nextCheck = setTimeout(() => this.#checkSoon(), healthIntervalMs).unref();
    });
  }

  /** Resolves once all its work has ended, after the site has begun stopping. */
  async closed(): Promise<void> {
    await Promise.all([this.#working, this.#checking]);
    clearTimeout(this.#nextCheck);
  }

  #checkSoon(): void {
    this.#checkDue = true;
    this.notice(this.#find());
  }

  readonly #lend: DeviceProvider = async (signal) => {
    const checking = this.#checking;
    const endTurn = await this.#turns.take(signal);
    try {
      const unwell = await checking;
      const device = this.#find();
      if (!device) throw new Problem("The host no longer has this device.");
      const hold = device.acquire();
      return { device, hold, unwell, giveBack: () => hold.release().finally(endTurn) };
    } catch (error) {
      endTurn();
      throw error;
    }
  };

  /** Resolves with the fault, once the server knows of it. It never rejects. */
  async #check(): Promise<string | undefined> {
    const site = this.#site;
    const loan = await this.#lend(site.stopping).catch(ignoring(isProblem, isAbortOf(site.stopping)));
    const hook = loan?.device.repertoire.health;
    const workspace = site.newWorkspace();
    try {
      if (!loan || !hook) return undefined;
      const { device, hold } = loan;
      const env = { MUSTER_DEVICE_ID: this.#deviceId };
      const fault = await examine(
        { device, hold, workspace, sandboxes: site.sandboxes, configDir: site.configDir, env },
        hook,
        site,
      );
      if (fault) site.log.warn(`Device ${device.description.name} is unwell. ${fault}`);
      // An attempt's own report must not be overtaken by this one, so the turn lasts until the server has it.
      await reportHealth(site, this.#deviceId, fault);
      return fault;
    } catch (error) {
      return reportUnless(error, isAbortOf(site.stopping));
    } finally {
      site.discard(workspace);
      await loan?.giveBack();
    }
  }

  async #work(): Promise<void> {
    const site = this.#site;
    for (const { workspace, ticket } of this.#unfinished) {
      this.#isNew(ticket.lease_id);
      await finishAttempt(site, this.#lend, workspace, ticket);
    }
    this.#unfinished = [];
    for (let idleClaims = 0; !site.stopping.aborted; ) {
      const device = this.#find();
      this.notice(device);
      if (!device?.repertoire.actions.size) return;
      const askedAt = performance.now();
      const assignment = await this.#claim();
      if (assignment && this.#isNew(assignment.lease_id)) {
        idleClaims = 0;
        const verdict = await runAttempt(site, this.#lend, assignment);
        if (verdict?.cause === "lab") await untilDiskHasRoom(site, this.#deviceId);
        // A board that was brought back should not sit in quarantine until the next check.
        if (device.repertoire.actions.get(assignment.action)?.recovery) this.#checkDue = true;
      } else {
        const waitMs = askedAt + Math.min(CLAIM_PAUSE_MS, backoffMs(idleClaims++)) - performance.now();
        if (waitMs > 0) await pause(waitMs, site.stopping).catch(ignoring(isAbortOf(site.stopping)));
      }
    }
  }

  async #claim(): Promise<Assignment | null> {
    const { uplink, stopping, log } = this.#site;
    try {
      const claim = { device_id: this.#deviceId, wait_ms: limits.longestWaitMs };
      return (await uplink.request("claim", claim, stopping, CLAIM_TIMEOUT_MS)).assignment;
    } catch (error) {
      reportUnless(error, isProblem, isAbortOf(stopping));
      if (!stopping.aborted && !hasCode(error, "conflict")) log.debug(`A claim was refused. ${messageOf(error)}`);
      return null;
    }
  }

  /** Notes the lease as seen. */
  #isNew(leaseId: string): boolean {
    if (this.#leasesSeen.includes(leaseId)) return false;
    if (this.#leasesSeen.push(leaseId) > LEASES_REMEMBERED) this.#leasesSeen.shift();
    return true;
  }
}
