import ms from "ms";
import { createActor, toPromise, waitFor } from "xstate";
import { POWER } from "../../schemas/entities/power.ts";
import type { Assignment } from "../../schemas/entities/task.ts";
import { RESERVE } from "../../schemas/entities/work-constants.ts";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { at, never, onAbort, unlessAborted } from "../../system/async.ts";
import { ignoring, isSystemError } from "../../system/bugs.ts";
import { type ActionContext, requireUsable } from "../actions/action-context.ts";
import { checkInputs } from "../actions/check-inputs.ts";
import { runHook } from "../actions/run-command.ts";
import { Failure } from "../actions/verdict.ts";
import type { Hook } from "../config/device-actions.ts";
import { type AttemptInfo, thisBoot, type Verdict } from "../workspace/journal.ts";
import { listOutputs, type Output } from "../workspace/outputs.ts";
import type { Workspace } from "../workspace/workspace.ts";
import { attemptMachine, type Steps } from "./attempt-machine.ts";
import { excuseDowntime } from "./downtime.ts";
import { FileTransfers } from "./file-transfers.ts";
import { reportHealth, runHealthCheck } from "./health-check.ts";
import { asFailedDownload, missingAction, unwritableState } from "./host-faults.ts";
import { Lease } from "./lease.ts";
import { ResultDelivery } from "./result-delivery.ts";
import { type PreparedAction, runAction } from "./run-action.ts";
import { type AttemptScope, type DeviceGrant, type WorkContext, withoutHooks } from "./work-context.ts";

/** A flush to disk only matters after a power cut, so it is skipped if the server has the result within this time. */
const FLUSH_AFTER_MS = 250;

/** What an attempt keeps on disk, from which a later agent can finish it. */
export interface SavedAttempt {
  workspace: Workspace;
  info: AttemptInfo;
}

/** One attempt at a task: its lease, its device and its action. `attemptMachine` calls these steps in order. */
class Attempt implements Steps {
  readonly #work: WorkContext;
  readonly #scope: AttemptScope;
  readonly #info: AttemptInfo;
  readonly #assignment: Assignment | undefined;
  readonly #workspace: Workspace;
  readonly #lease: Lease;
  readonly #delivery: ResultDelivery;
  readonly #transfers: FileTransfers;
  /** Stops everything up to the end of the action. Its reason is the attempt's failure. */
  readonly #controller = new AbortController();
  readonly #cleanups: (() => void)[] = [];
  #acting = false;
  #outputs: Output[] | undefined;
  #healthFault: string | undefined;
  /** Set by `prepare` or `resume`, before any step that needs them. */
  #grant!: DeviceGrant;
  #context!: ActionContext;
  /** Set only by `prepare`: an attempt that is resumed never runs its action. */
  #prepared!: PreparedAction & { before: Hook | undefined };

  constructor(work: WorkContext, scope: AttemptScope, { workspace, info }: SavedAttempt, assignment?: Assignment) {
    this.#work = work;
    this.#scope = scope;
    this.#workspace = workspace;
    this.#info = info;
    this.#assignment = assignment;
    this.#lease = new Lease(work.serverLink, info);
    this.#transfers = new FileTransfers(work, info.task_id, workspace);
    this.#delivery = new ResultDelivery(work, info, workspace, this.#transfers);
  }

  /** Resolves once the server has the verdict. Uploads may go on in the background. */
  async run(): Promise<void> {
    const { retryable } = this.#info;
    const interrupt = (why: string) => (): void => this.#controller.abort(new Failure("interrupted", why));
    const onLeaseLost = interrupt("The host could not keep its lease, so it stopped the attempt.");
    this.#cleanups.push(onAbort(this.#work.stopping, interrupt("The agent was stopped.")));
    this.#lease.on("cancel", () => this.#cancel());
    this.#lease.on("lost", () => (retryable || !this.#acting || this.#prepared.handler.endsWithLease) && onLeaseLost());
    const stopWatchingScope = this.#scope.ended && onAbort(this.#scope.ended, () => this.#cancel());
    if (retryable) this.#lease.on("expiring", onLeaseLost);
    const earlier = this.#assignment ? undefined : { ...this.#workspace.journal.entries };
    if (earlier) this.#lease.start();
    const actor = createActor(attemptMachine, { input: { steps: this, earlier } }).start();
    const finished = toPromise(actor)
      .then(({ settled }) => (settled ? this.#work.discard(this.#workspace) : this.#workspace.keepForNextAgent()))
      .finally(() => {
        for (const cleanup of this.#cleanups) cleanup();
      });
    void this.#work.background.track(finished);
    await waitFor(actor, (state) => state.matches("uploading") || state.status !== "active");
    stopWatchingScope?.();
    this.#lease.stop();
  }

  async acceptOffer(): Promise<boolean> {
    try {
      this.#workspace.create();
      this.#workspace.journal.record({ ticket: this.#info, boot: thisBoot() });
      this.#flushSoon(() => this.#workspace.journal.sync());
    } catch (error) {
      this.#controller.abort(unwritableState(error));
    }
    const answered = new Promise<void>((resolve) => this.#lease.once("renewed", resolve).once("lost", resolve));
    this.#lease.start();
    await unlessAborted(answered, this.#work.stopping).catch(() => this.#controller.signal.throwIfAborted());
    if (this.#assignment?.timeout_ms) this.#cleanups.push(at(this.#deadline, () => this.#cancel()));
    return !this.#lease.lost;
  }

  async prepare(): Promise<void> {
    const { signal } = this.#controller;
    const assignment = this.#assignment as Assignment;
    const { healthFault, actions } = await this.#acquireDevice(signal);
    const action = actions.byName.get(assignment.action);
    if (!action) throw missingAction(assignment.action);
    const handler = await this.#scope.handlerFor(action, this.#context, this.#info);
    const params = checkInputs(assignment, handler);
    // Whoever named a healthy device has not asked for one that fails its check.
    if (healthFault && !assignment.quarantined) throw new Problem(healthFault);
    const files = await this.#transfers.fetchInputs(assignment.files, signal).catch(asFailedDownload);
    const { device, lock } = this.#context;
    if (action.recovery) await lock.resolve();
    if (!action.recovery || (device.resolved.fault && assignment.by_selector))
      await requireUsable(this.#context, signal);
    const { present, fault } = device.resolved;
    // A recovery skips `before`: if that hook needs a working board, the recovery could never run.
    const recovering = action.recovery && (assignment.quarantined || fault || !present);
    signal.throwIfAborted();
    const args = { params, files, signal, lease: this.#info.retryable ? this.#lease : undefined };
    this.#prepared = { action, handler, args, context: this.#context, before: recovering ? undefined : actions.before };
    this.#workspace.journal.record({ began: true });
  }

  async resume(): Promise<void> {
    await this.#acquireDevice(this.#work.stopping);
  }

  async before(): Promise<void> {
    const { handler, args, before } = this.#prepared;
    await handler.setUp?.(before, args);
    if (before) await runHook(this.#context, before, { signal: args.signal, lease: args.lease });
  }

  async act(): Promise<unknown> {
    this.#lease.checkTime();
    this.#controller.signal.throwIfAborted();
    this.#acting = true;
    return runAction(this.#work.streamDialer, this.#info.lease_id, this.#prepared);
  }

  async after(verdict: Verdict): Promise<void> {
    await this.#prepared?.handler.tearDown?.();
    const { after, health } = this.#grant.actions;
    if (after || health) this.#workspace.journal.tryRecord({ verdict });
    if (!after) return;
    const context = { ...this.#context, env: { ...this.#context.env, MUSTER_OUTCOME: verdict.outcome } };
    await runHook(context, after, { signal: never() }).catch((error: unknown) => {
      if (verdict.outcome !== "succeeded") this.#workspace.spool.writeNotice(messageOf(error));
      throw error;
    });
  }

  async checkHealth(): Promise<void> {
    const health = this.#grant.device.downtime ? undefined : this.#grant.actions.health;
    this.#healthFault = health && (await runHealthCheck(this.#work, this.#context, health));
    if (this.#healthFault) this.#workspace.spool.writeNotice(`The device is quarantined. ${this.#healthFault}`);
  }

  async collect(): Promise<void> {
    const { outDir, spool } = this.#workspace;
    const [closing] = await Promise.allSettled([this.#work.sandboxes.close(this.#workspace)]);
    const { outputs, failure } = await listOutputs(outDir, (text) => spool.writeNotice(text));
    this.#outputs = outputs;
    if (closing.status === "rejected") {
      spool.writeNotice(messageOf(closing.reason));
      throw closing.reason;
    }
    if (failure) throw new Failure("action", failure);
  }

  judge(verdict: Verdict, error: unknown): Promise<Verdict> {
    return this.#work.hostFaults.judge(this.#info, excuseDowntime(verdict, this.#info, this.#grant?.device), error);
  }

  async release(result: Verdict): Promise<void> {
    this.#workspace.spool.end();
    this.#workspace.journal.tryRecord({ result, unwell: this.#healthFault });
    this.#flushSoon(() => this.#workspace.flush());
    await this.#grant?.release();
  }

  async report(verdict: Verdict): Promise<void> {
    const { task_id, device_id, action } = this.#info;
    const { outDir, journal } = this.#workspace;
    const { began, unwell: healthFault } = journal.entries;
    if (healthFault) await reportHealth(this.#work, device_id, healthFault);
    // Unset if an earlier agent collected them. That agent has already logged the notices.
    this.#outputs ??= began ? (await listOutputs(outDir, () => {})).outputs : [];
    await this.#delivery.report(verdict, this.#outputs);
    const ending = verdict.cause ? `${verdict.outcome} (${verdict.cause})` : verdict.outcome;
    const summary = `Task ${task_id} (${action}) on ${device_id}: ${ending}.`;
    if (verdict.cause === "lab") this.#work.log.warn(`${summary} ${verdict.message}`);
    else this.#work.log.info(summary);
  }

  upload(verdict: Verdict): Promise<void> {
    return this.#delivery.finishUploads(verdict);
  }

  #flushSoon(flush: () => Promise<void>): void {
    const timer = setTimeout(() => flush().catch(ignoring(isSystemError)), FLUSH_AFTER_MS);
    this.#cleanups.push(() => clearTimeout(timer));
  }

  get #deadline(): number {
    return this.#lease.takenAt + (this.#assignment?.timeout_ms ?? Infinity);
  }

  /** The server sends a cancellation at the time limit too. */
  #cancel(): void {
    if (performance.now() >= this.#deadline) {
      const limit = ms(this.#assignment?.timeout_ms ?? 0);
      this.#controller.abort(new Failure("timeout", `The task ran past its limit of ${limit}.`));
    } else {
      this.#controller.abort(new Failure("cancelled", "The task was cancelled."));
      // A release arrives as a cancellation, and its holder wants the whole console.
      if (this.#info.action !== RESERVE) this.#delivery.deprioritize();
    }
  }

  async #acquireDevice(signal: AbortSignal): Promise<DeviceGrant> {
    const { sandboxes, configDir } = this.#work;
    const { task_id, device_id, action, attempt } = this.#info;
    this.#grant = await this.#scope.acquire(signal);
    // A hook could undo the switching, and a device that is unwell must still be switched.
    if (this.#grant.actions.byName.get(action)?.builtin === POWER)
      this.#grant = { ...this.#grant, actions: withoutHooks(this.#grant.actions), healthFault: undefined };
    const { device, lock } = this.#grant;
    const env = { MUSTER_TASK_ID: task_id, MUSTER_ATTEMPT: `${attempt}`, MUSTER_ACTION: action };
    this.#context = { deviceId: device_id, device, lock, workspace: this.#workspace, sandboxes, configDir, env };
    return this.#grant;
  }
}

/** Runs an offered task. Resolves with its verdict once the server has that, or the agent is exiting. */
export async function runAttempt(
  work: WorkContext,
  scope: AttemptScope,
  assignment: Assignment,
): Promise<Verdict | undefined> {
  const { params: _params, files: _files, timeout_ms: _timeout, ...info } = assignment;
  const workspace = work.newWorkspace();
  await new Attempt(work, scope, { workspace, info }, assignment).run();
  return workspace.journal.entries.result;
}

/** Cleans up after an attempt that an earlier agent left, and reports it. Its action never runs again. */
export function finishAttempt(work: WorkContext, scope: AttemptScope, record: SavedAttempt): Promise<void> {
  record.workspace.reopen();
  return new Attempt(work, scope, record).run();
}
