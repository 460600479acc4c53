import type { Action } from "../config/actions-of-device.ts";
import { factsNeededBy, type Template } from "../work/command.ts";

type Work = Template & Partial<Pick<Action, "builtin" | "recovery" | "forward" | "uses_serial">>;

/**
 * Whether consoles must give up the device's ports while this runs. A command that names no fact of its device may be
 * a script that reads MUSTER_DEVICE_TTY, and two readers of one port would each get half.
 */
export function usesSerial(work: Work): boolean {
  if (work.builtin) return work.uses_serial ?? true;
  const facts = factsNeededBy(work);
  if (facts.some((fact) => /(^|\.)tty$/.test(fact))) return true;
  return work.uses_serial ?? (facts.length === 0 && !work.recovery && !work.forward);
}
