import type { Action, Builtin } from "../config/device-actions.ts";
import { builtinSignatures, signatureOf } from "../config/signatures.ts";
import { MissingProgram } from "../process/executable.ts";
import type { ActionHandler } from "./action-context.ts";
import { powerHandler } from "./power-action.ts";
import { runCommand } from "./run-command.ts";
import { simulatedActions } from "./simulated-actions.ts";
import { Failure, requireSuccess } from "./verdict.ts";

/** What a shell gives for a command that it cannot find. */
const NOT_FOUND = 127;

const exec: ActionHandler = {
  ...builtinSignatures.exec,
  async run(context, { params, ...options }, action) {
    const verbatim = params.get("argv") as string[];
    const code = await runCommand(context, { env: action.env }, options, { verbatim, action }).catch(
      (error: unknown) => {
        // A mistyped command is no fault of the lab, and must not count towards a quarantine.
        throw error instanceof MissingProgram ? new Failure("action", error.message, NOT_FOUND) : error;
      },
    );
    requireSuccess(code, action);
  },
};

export const builtinHandlers: Record<Exclude<Builtin, "reserve" | "serial">, ActionHandler> = {
  exec,
  power: powerHandler,
  ...simulatedActions,
};

/** The handler of an action that has a `run` command in the config. */
export function commandHandler(action: Action): ActionHandler {
  return {
    ...signatureOf(action),
    run: async (context, args) => requireSuccess(await runCommand(context, action, args, { action }), action),
  };
}
