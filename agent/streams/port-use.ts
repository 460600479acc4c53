import { type CommandTemplate, factsNeededBy } from "../actions/build-command.ts";
import type { Action } from "../config/device-actions.ts";

type Command = CommandTemplate & Partial<Pick<Action, "builtin" | "recovery" | "forward" | "uses_serial">>;

function namesTty(command: Command): boolean {
  return factsNeededBy(command).some((fact) => /(^|\.)tty(_url)?$/.test(fact));
}

/** What becomes of a port that consoles give up: it stays open, or stays open with DTR and RTS dropped, or is closed. */
export type Handover = "hold" | "hang-up" | "close";

/** A tool that is given the tty finds the lines as after a close, since its opening may be meant to reset the board. */
export function handoverTo(command: Command): Handover {
  if (command.uses_serial === "exclusive") return "close";
  return namesTty(command) ? "hang-up" : "hold";
}

/**
 * Whether consoles must give up the device's ports while this runs. A command that names no fact of its device may be
 * a script that reads MUSTER_DEVICE_TTY, and two readers of one port would each get half.
 */
export function usesSerial(command: Command): boolean {
  if (command.builtin) return command.uses_serial !== false;
  const facts = factsNeededBy(command);
  if (namesTty(command)) return true;
  return !!(command.uses_serial ?? (facts.length === 0 && !command.recovery && !command.forward));
}
