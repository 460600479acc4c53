import { existsSync, realpathSync } from "node:fs";
import { factsNeededBy, type Template } from "../actions/command.ts";
import type { Action } from "../config/actions-of-device.ts";

type Work = Template & Partial<Pick<Action, "builtin" | "recovery" | "forward" | "uses_serial">>;

function namesTty(work: Work): boolean {
  return factsNeededBy(work).some((fact) => /(^|\.)tty$/.test(fact));
}

/** Whether nothing else may have the tty open. A board with USB of its own can take the last close as a signal to reset. */
export function needsPortClosed(work: Work, tty: string): boolean {
  return work.uses_serial === true || (namesTty(work) && existsSync(tty) && realpathSync(tty).includes("ttyACM"));
}

/**
 * Whether consoles must give up the device's ports while this runs. A command that names no fact of its device may be
 * a script that reads MUSTER_DEVICE_TTY, and two readers of one port would each get half.
 */
export function usesSerial(work: Work): boolean {
  if (work.builtin) return work.uses_serial ?? true;
  const facts = factsNeededBy(work);
  if (namesTty(work)) return true;
  return work.uses_serial ?? (facts.length === 0 && !work.recovery && !work.forward);
}
