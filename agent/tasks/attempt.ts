import ms from "ms";
import { createActor, toPromise, waitFor } from "xstate";
import type { Assignment } from "../../schemas/entities/task.ts";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { at, never, onAbort, unlessAborted } from "../../system/async.ts";
import { ignoring, isSystemError } from "../../system/bugs.ts";
import { type ActionContext, requireUsable, runHook } from "../actions/action-context.ts";
import { checkInputs } from "../actions/inputs.ts";
import { type Job, performerOf } from "../actions/perform.ts";
import { Failure, type Verdict } from "../actions/result.ts";
import type { Action, DeviceActions } from "../config/actions-of-device.ts";
import { thisBoot } from "../workspace/boot-id.ts";
import type { AttemptInfo } from "../workspace/journal.ts";
import { listOutputs, type Output } from "../workspace/outputs.ts";
import type { Workspace } from "../workspace/workspace.ts";
import { attemptMachine, type Steps } from "./attempt-machine.ts";
import { Delivery } from "./delivery.ts";
import { examine, reportHealth } from "./health.ts";
import { Lease } from "./lease.ts";
import { Transfers } from "./transfers.ts";
import { performReachably } from "./with-streams.ts";
import type { DeviceGrant, DeviceProvider, WorkContext } from "./work-context.ts";

/** What the server has sooner than this is not worth a flush to disk, which only a power cut calls for. */
const FLUSH_AFTER_MS = 250;

/** Joins a lease, a borrowed device and an action into one attempt. The machine decides the order of these steps. */
class Attempt implements Steps {
  readonly #site: WorkContext;
  readonly #lend: DeviceProvider;
  readonly #ticket: AttemptInfo;
  readonly #assignment: Assignment | undefined;
  readonly #workspace: Workspace;
  readonly #lease: Lease;
  readonly #delivery: Delivery;
  readonly #transfers: Transfers;
  /** Stops everything up to the end of the action. Its reason is the attempt's failure. */
  readonly #halt = new AbortController();
  readonly #undo: (() => void)[] = [];
  #acting = false;
  /** A recovery action is to bring back a device that is absent, faulty or quarantined. */
  #recovering = false;
  #outputs: Output[] | undefined;
  #loan: DeviceGrant | undefined;
  #unwell: string | undefined;
  /** Set by `prepare` or `resume`, before any step that needs them. */
  #bench!: ActionContext;
  #repertoire!: DeviceActions;
  #action!: Action;
  #job!: Job;

  constructor(
    site: WorkContext,
    lend: DeviceProvider,
    workspace: Workspace,
    ticket: AttemptInfo,
    assignment?: Assignment,
  ) {
    this.#site = site;
    this.#lend = lend;
    this.#workspace = workspace;
    this.#ticket = ticket;
    this.#assignment = assignment;
    this.#lease = new Lease(site.uplink, ticket);
    this.#transfers = new Transfers(site, ticket.task_id, workspace);
    this.#delivery = new Delivery(site, ticket, workspace, this.#transfers);
  }

  /** Resolves once the server has the verdict. Uploads may go on in the background. */
  async run(): Promise<void> {
    const { retryable } = this.#ticket;
    const interrupt = (why: string) => (): void => this.#halt.abort(new Failure("interrupted", why));
    const cutOff = interrupt("The host could not keep its lease, so it stopped the attempt.");
    this.#undo.push(onAbort(this.#site.stopping, interrupt("The agent was stopped.")));
    this.#lease.on("cancel", () => this.#cancel());
    this.#lease.on("lost", () => (retryable || !this.#acting || this.#job.reservation) && cutOff());
    const leaveEnclosing = this.#site.enclosing && onAbort(this.#site.enclosing, () => this.#cancel());
    if (retryable) this.#lease.on("lapsing", cutOff);
    const earlier = this.#assignment ? undefined : { ...this.#workspace.journal.entries };
    if (earlier) this.#lease.keep();
    const actor = createActor(attemptMachine, { input: { steps: this, earlier } }).start();
    const over = toPromise(actor)
      .then(({ settled }) => (settled ? this.#site.discard(this.#workspace) : this.#workspace.shelve()))
      .finally(() => {
        for (const undo of this.#undo) undo();
      });
    this.#site.inBackground(over);
    await waitFor(actor, (state) => state.matches("uploading") || state.status !== "active");
    leaveEnclosing?.();
    this.#lease.letGo();
  }

  async takeUp(): Promise<boolean> {
    try {
      this.#workspace.create();
      this.#workspace.journal.record({ ticket: this.#ticket, boot: thisBoot() });
      this.#flushSoon(() => this.#workspace.journal.sync());
    } catch (error) {
      const advice = "Free some space there, or make it writable.";
      this.#halt.abort(new Problem(`The host cannot write to its state folder (${messageOf(error)}). ${advice}`));
    }
    const answered = new Promise<void>((resolve) => this.#lease.once("renewed", resolve).once("lost", resolve));
    this.#lease.keep();
    await unlessAborted(answered, this.#site.stopping).catch(() => this.#halt.signal.throwIfAborted());
    if (this.#assignment?.timeout_ms) this.#undo.push(at(this.#deadline, () => this.#cancel()));
    return !this.#lease.lost;
  }

  async prepare(): Promise<void> {
    const { signal } = this.#halt;
    const assignment = this.#assignment as Assignment;
    const { unwell } = await this.#borrow(signal);
    const action = this.#repertoire.actions.get(assignment.action);
    if (!action) throw new Problem(`The host's config no longer has the action ${assignment.action} for this device.`);
    const params = checkInputs(assignment, performerOf(action));
    const takesUnhealthy = action.recovery && !assignment.by_selector;
    if (unwell && !takesUnhealthy) throw new Problem(unwell);
    const files = await this.#transfers.fetchInputs(assignment.files, signal);
    const { device, hold } = this.#bench;
    if (action.recovery) await hold.resolve();
    if (!action.recovery || (device.placement.fault && !takesUnhealthy)) await requireUsable(this.#bench, signal);
    const { present, fault } = device.placement;
    this.#recovering = Boolean(action.recovery && (unwell || assignment.quarantined || fault || !present));
    signal.throwIfAborted();
    this.#action = action;
    this.#job = { params, files, signal, boundTo: this.#ticket.retryable ? this.#lease : undefined };
    this.#workspace.journal.record({ began: true });
  }

  async resume(): Promise<void> {
    await this.#borrow(this.#site.stopping);
  }

  /** Skipped while recovering: a hook that needs the board would keep it from ever being brought back. */
  async before(): Promise<void> {
    const before = this.#recovering ? undefined : this.#repertoire.before;
    const { signal, boundTo } = this.#job;
    if (this.#action.builtin === "reserve") {
      const { Reservation } = await import("./reservation.ts");
      this.#job.reservation = new Reservation(this.#site, this.#bench, this.#ticket);
      await this.#job.reservation.listenBefore(before);
    }
    if (before) await runHook(this.#bench, before, { signal, boundTo });
  }

  async act(): Promise<unknown> {
    this.#lease.checkTime();
    this.#halt.signal.throwIfAborted();
    this.#acting = true;
    return performReachably(this.#site, this.#ticket, this.#action, this.#bench, this.#job);
  }

  async after(verdict: Verdict): Promise<void> {
    await this.#job?.reservation?.ports.close();
    const { after, health } = this.#repertoire;
    if (after || health) this.#workspace.journal.note({ verdict });
    if (!after) return;
    const bench = { ...this.#bench, env: { ...this.#bench.env, MUSTER_OUTCOME: verdict.outcome } };
    await runHook(bench, after, { signal: never() }).catch((error: unknown) => {
      if (verdict.outcome !== "succeeded") this.#workspace.spool.remark(messageOf(error));
      throw error;
    });
  }

  async checkHealth(): Promise<void> {
    const { health } = this.#repertoire;
    this.#unwell = health && (await examine(this.#bench, health, this.#site));
    if (this.#unwell) this.#workspace.spool.remark(`The device is quarantined. ${this.#unwell}`);
  }

  async collect(): Promise<void> {
    const { outDir, spool } = this.#workspace;
    const [closing] = await Promise.allSettled([this.#site.sandboxes.close(this.#workspace)]);
    const { outputs, failure } = await listOutputs(outDir, (text) => spool.remark(text));
    this.#outputs = outputs;
    if (closing.status === "rejected") {
      spool.remark(messageOf(closing.reason));
      throw closing.reason;
    }
    if (failure) throw new Failure("action", failure);
  }

  async release(result: Verdict): Promise<void> {
    this.#workspace.spool.end();
    this.#workspace.journal.note({ result, unwell: this.#unwell });
    this.#flushSoon(() => this.#workspace.flush());
    await this.#loan?.giveBack();
  }

  async report(verdict: Verdict): Promise<void> {
    const { task_id, device_id, action } = this.#ticket;
    const { outDir, journal } = this.#workspace;
    const { began, unwell } = journal.entries;
    if (unwell) await reportHealth(this.#site, device_id, unwell);
    // An earlier agent may have collected them, and made its remarks.
    this.#outputs ??= began ? (await listOutputs(outDir, () => {})).outputs : [];
    await this.#delivery.report(verdict, this.#outputs, () => this.#halt.signal.aborted);
    const ending = verdict.cause ? `${verdict.outcome} (${verdict.cause})` : verdict.outcome;
    const summary = `Task ${task_id} (${action}) on ${device_id}: ${ending}.`;
    if (verdict.cause === "lab") this.#site.log.warn(`${summary} ${verdict.message}`);
    else this.#site.log.info(summary);
  }

  upload(verdict: Verdict): Promise<void> {
    return this.#delivery.finishUploads(verdict);
  }

  #flushSoon(flush: () => Promise<void>): void {
    const timer = setTimeout(() => flush().catch(ignoring(isSystemError)), FLUSH_AFTER_MS);
    this.#undo.push(() => clearTimeout(timer));
  }

  get #deadline(): number {
    return this.#lease.takenAt + (this.#assignment?.timeout_ms ?? Infinity);
  }

  /** The server sends a cancellation at the time limit too. */
  #cancel(): void {
    if (performance.now() >= this.#deadline)
      this.#halt.abort(
        new Failure("timeout", `The task ran past its limit of ${ms(this.#assignment?.timeout_ms ?? 0)}.`),
      );
    else {
      this.#halt.abort(new Failure("cancelled", "The task was cancelled."));
      this.#delivery.giveWay();
    }
  }

  async #borrow(signal: AbortSignal): Promise<DeviceGrant> {
    const { sandboxes, configDir } = this.#site;
    const { task_id, device_id, action, attempt } = this.#ticket;
    this.#loan = await this.#lend(signal);
    const { device, hold } = this.#loan;
    const env = {
      MUSTER_TASK_ID: task_id,
      MUSTER_ATTEMPT: `${attempt}`,
      MUSTER_ACTION: action,
      MUSTER_DEVICE_ID: device_id,
    };
    this.#bench = { device, hold, workspace: this.#workspace, sandboxes, configDir, env };
    // The hooks go around a whole reservation, not around each run inside it.
    const unhooked = this.#ticket.reservation && { before: undefined, after: undefined, health: undefined };
    this.#repertoire = { ...device.repertoire, ...unhooked };
    return this.#loan;
  }
}

/** Takes up an offer and sees it through. Resolves with its verdict once the server has that, or the agent is leaving. */
export async function runAttempt(
  site: WorkContext,
  lend: DeviceProvider,
  assignment: Assignment,
): Promise<Verdict | undefined> {
  const { params: _params, files: _files, timeout_ms: _timeout, ...ticket } = assignment;
  const workspace = site.newWorkspace();
  await new Attempt(site, lend, workspace, ticket, assignment).run();
  return workspace.journal.entries.result;
}

/** Cleans up after an attempt that an earlier agent left, and reports it. Its action never runs again. */
export function finishAttempt(
  site: WorkContext,
  lend: DeviceProvider,
  workspace: Workspace,
  ticket: AttemptInfo,
): Promise<void> {
  workspace.reopen();
  return new Attempt(site, lend, workspace, ticket).run();
}
