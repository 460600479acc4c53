import type { LineStep, Lines } from "../../../schemas/protocol/stream.ts";

/** pyserial sleeps for 50 ms after each change of a line, or for 100 ms with `ign_set_control`. */
const SAME_MOMENT_MS = 150;

export interface LineChange {
  line: keyof Lines;
  on: boolean;
  /** When it was asked for, in milliseconds. */
  at: number;
}

/**
 * Turns changes that came one at a time into steps with the same pauses between them, up to the time `end`.
 *
 * With one exception. An ESP32 enters its bootloader if DTR goes on and RTS off at once: in between, with both on, its
 * reset circuit lets the chip start with the boot pin high. esptool asks for the two back to back, and pyserial's sleep
 * would separate them. So that pair becomes one step.
 */
export function sequenceOf(changes: LineChange[], end: number): LineStep[] {
  const steps: LineStep[] = [];
  for (const [index, { line, on, at }] of changes.entries()) {
    const hold_ms = Math.round((changes[index + 1]?.at ?? end) - at);
    const [previous, step] = [changes[index - 1], steps.at(-1)];
    const swaps = line === "rts" && !on && previous?.line === "dtr" && previous.on && at - previous.at < SAME_MOMENT_MS;
    if (step && swaps) Object.assign(step, { rts: false, hold_ms });
    else steps.push({ [line]: on, hold_ms });
  }
  return steps;
}
