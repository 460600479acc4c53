import ms from "ms";
import { withTimeLimit } from "../../system/async.ts";
import type { Action, Builtin } from "../config/actions-of-device.ts";
import type { Param } from "../config/actions-params.ts";
import { CannotStart } from "../process/executable.ts";
import type { Reservation } from "../tasks/reservation.ts";
import { type ActionContext, type Run, runCommand } from "./action-context.ts";
import type { Params, Signature } from "./inputs.ts";
import { Failure } from "./result.ts";
import { serialAction } from "./serial-action.ts";
import { simulatedActions } from "./simulated-actions.ts";

/** What a shell gives for a command that it cannot find. */
const NOT_FOUND = 127;

export interface Job extends Run {
  params: Params;
  files: Map<string, string>;
  /** Set for the action `reserve`, before its hook. */
  reservation?: Reservation;
}

/** An action that can run. It resolves with the task's `output`, and rejects if it fails. */
export interface Performer extends Signature {
  perform(bench: ActionContext, job: Job, action: Action): Promise<unknown>;
}

function requireSuccess(code: number): void {
  if (code !== 0) throw new Failure("action", `The action exited with ${code}.`, code);
}

const argv: Param = {
  expected: "a list of a program and its arguments, given after --",
  read: (value) =>
    Array.isArray(value) && value[0] && value.every((word) => typeof word === "string" && !word.includes("\0"))
      ? value
      : undefined,
};

const exec: Performer = {
  params: { argv },
  files: "any",
  async perform(bench, { params, ...run }, { env }) {
    const verbatim = params.get("argv") as string[];
    const code = await runCommand(bench, { env }, run, { verbatim }).catch((error: unknown) => {
      // A mistyped command is no fault of the lab, and must not count towards a quarantine.
      throw error instanceof CannotStart ? new Failure("action", error.message, NOT_FOUND) : error;
    });
    requireSuccess(code);
  },
};

const reserve: Performer = { perform: (_, { reservation, signal }) => (reservation as Reservation).serve(signal) };

const builtins: Record<Builtin, Performer> = { exec, reserve, serial: serialAction, ...simulatedActions };

export function performerOf(action: Action): Performer {
  if (action.builtin) return builtins[action.builtin];
  return {
    params: action.params,
    files: action.files,
    perform: async (bench, job) => requireSuccess(await runCommand(bench, action, job)),
  };
}

/** Runs an action on a bench, within its own time limit. */
export function perform(action: Action, bench: ActionContext, job: Job): Promise<unknown> {
  const tooLong = (): Error => new Failure("timeout", `The host allows ${action.name} ${ms(action.timeout ?? 0)}.`);
  return withTimeLimit(action.timeout, tooLong, job.signal, (signal) =>
    performerOf(action).perform(bench, { ...job, signal }, action),
  );
}
