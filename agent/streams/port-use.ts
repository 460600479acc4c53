import { existsSync, realpathSync } from "node:fs";
import { type CommandTemplate, factsNeededBy } from "../actions/build-command.ts";
import type { Action } from "../config/device-actions.ts";

type Command = CommandTemplate & Partial<Pick<Action, "builtin" | "recovery" | "forward" | "uses_serial">>;

function namesTty(command: Command): boolean {
  return factsNeededBy(command).some((fact) => /(^|\.)tty$/.test(fact));
}

/** Whether the tty must be fully closed. A board with native USB can take the last close as a signal to reset. */
export function needsPortClosed(command: Command, tty: string): boolean {
  return command.uses_serial === true || (namesTty(command) && existsSync(tty) && realpathSync(tty).includes("ttyACM"));
}

/**
 * Whether consoles must give up the device's ports while this runs. A command that names no fact of its device may be
 * a script that reads MUSTER_DEVICE_TTY, and two readers of one port would each get half.
 */
export function usesSerial(command: Command): boolean {
  if (command.builtin) return command.uses_serial ?? true;
  const facts = factsNeededBy(command);
  if (namesTty(command)) return true;
  return command.uses_serial ?? (facts.length === 0 && !command.recovery && !command.forward);
}
