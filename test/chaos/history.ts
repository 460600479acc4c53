import { setTimeout as sleep } from "node:timers/promises";
import { Connection } from "../../client/transport/connection.ts";
import { now, record } from "./recorder.js";

/** Only a fleet that is stuck takes this long. */
const TIMEOUT_MS = 120_000;
/** For what may need a deadline to pass. Its cap counts only time served, of which faults and load leave little. */
export const DEADLINE_TIMEOUT_MS = 360_000;

/** What every client saw, in this process and in the agents', and what was done to them. */
export const history = [];
export const note = (entry) => history.push({ ended: now(), ...entry });
record(Connection, note);

/** Waits for something truthy. A condition that throws is not met yet. */
export async function eventually(what: string, condition, timeoutMs = TIMEOUT_MS) {
  const deadline = now() + timeoutMs;
  for (let cause: unknown; ; await sleep(200)) {
    try {
      const value = await condition();
      if (value) return value;
    } catch (error) {
      cause = error;
    }
    if (now() > deadline) throw new Error(`Gave up waiting until ${what}.${cause ? ` ${cause}` : ""}`);
  }
}

/** Waits until `count` entries that fit have been added from now on. */
export function seen(what: string, fits, count = 1) {
  const start = history.length;
  return eventually(what, () => history.slice(start).filter(fits).length >= count);
}
