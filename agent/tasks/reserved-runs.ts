import { once } from "node:events";
import type { Assignment } from "../../schemas/entities/task.ts";
import type { ActionContext, ActionHandler } from "../actions/action-context.ts";
import { Failure } from "../actions/verdict.ts";
import type { Action } from "../config/device-actions.ts";
import { usesSerial } from "../streams/port-use.ts";
import { runAttempt } from "./attempt.ts";
import { type AttemptScope, type WorkContext, withoutHooks } from "./work-context.ts";

/** A run whose action has `forward`, such as a GDB server. It may never end by itself. */
interface ServingRun {
  leaseId: string;
  action: Action;
  stop: AbortController;
  ended: Promise<unknown>;
}

function usesProbe({ uses_probe, builtin }: Action): boolean {
  return uses_probe ?? (builtin === undefined || builtin === "exec");
}

/** Why an action cannot run beside one that serves a port, if it cannot. */
function conflictOf(serving: Action, next: Action): string | undefined {
  if (next.forward) return "since a reservation runs one action with a forwarded port at a time";
  if (usesSerial(serving)) return "since it had the serial port";
  if (!usesProbe(serving) || !usesProbe(next)) return undefined;
  return "which may need the same probe. If either needs none, give it `uses_probe: false` in the host's config";
}

/**
 * The runs inside a reservation, which go one at a time. One that serves a port gives up its turn once its action has
 * begun. A later run goes beside it if it can, and otherwise stops it first.
 */
export class ReservedRuns {
  readonly #work: WorkContext;
  readonly #parent: AttemptScope;
  readonly #held: Pick<ActionContext, "device" | "lock">;
  #serving: ServingRun | undefined;

  constructor(work: WorkContext, parent: AttemptScope, held: Pick<ActionContext, "device" | "lock">) {
    this.#work = work;
    this.#parent = parent;
    this.#held = held;
  }

  /** The lease of the run that has given up its turn. */
  get serving(): string | undefined {
    return this.#serving?.leaseId;
  }

  /** Resolves when the next run may have its turn. `reservationEnded` cancels the run. */
  async run(assignment: Assignment, reservationEnded: AbortSignal): Promise<void> {
    const { device, lock } = this.#held;
    const leaseId = assignment.lease_id;
    const gaveUpTurn = new AbortController();
    const serve = (action: Action): AbortSignal => {
      this.#serving = { leaseId, action, stop: new AbortController(), ended };
      gaveUpTurn.abort();
      return this.#serving.stop.signal;
    };
    const scope: AttemptScope = {
      ended: reservationEnded,
      acquire: async () => ({
        device,
        lock,
        actions: withoutHooks(device.actions),
        // By then the ports may be lent to the run whose turn it is.
        release: async () => (gaveUpTurn.signal.aborted ? undefined : lock.sharedPorts?.record()),
      }),
      handlerFor: async (action, ...rest) => this.#wrap(await this.#parent.handlerFor(action, ...rest), action, serve),
    };
    const ended: Promise<unknown> = runAttempt(this.#work, scope, assignment).finally(() => {
      if (this.serving === leaseId) this.#serving = undefined;
    });
    await Promise.race([ended, once(gaveUpTurn.signal, "abort")]);
  }

  /** Resolves once the run that serves a port, if any, has been cleaned up. The reservation must have ended. */
  async ended(): Promise<void> {
    await this.#serving?.ended;
  }

  #wrap(handler: ActionHandler, action: Action, serve: (action: Action) => AbortSignal): ActionHandler {
    return {
      ...handler,
      // Only now, so that a run with bad inputs stops nothing.
      setUp: async (before, args) => {
        await this.#makeRoomFor(action);
        args.signal.throwIfAborted();
        await handler.setUp?.(before, args);
      },
      run: (context, args) => {
        const signal = action.forward ? AbortSignal.any([args.signal, serve(action)]) : args.signal;
        return handler.run(context, { ...args, signal }, action);
      },
    };
  }

  async #makeRoomFor(next: Action): Promise<void> {
    const serving = this.#serving;
    const conflict = serving && conflictOf(serving.action, next);
    if (!conflict) return;
    serving.stop.abort(new Failure("cancelled", `It was stopped for ${next.name}, ${conflict}.`));
    await serving.ended;
  }
}
