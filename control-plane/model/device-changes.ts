import type { Downtime } from "../../schemas/entities/power.ts";
import type { FailureCause } from "../../schemas/entities/work-constants.ts";
import type { Change } from "../storage/entity.ts";
import type { DeviceRecord, DeviceStore } from "./device.ts";
import { type DeviceEventType, deviceLifecycle } from "./device-machine.ts";
import { type Cause, historyNote } from "./lifecycle.ts";

const LAB_FAULTS_BEFORE_QUARANTINE = 3;
const FLAPPING_DROPS = 3;
const FLAPPING_WINDOW_MS = 600_000;

/** An action or a holder may well have reset or switched it, so this cause does not count as flapping. */
export const DROPPED_IN_USE = "it went absent while in use";

export type DeviceChange = Change<DeviceRecord> | undefined;

/** An operator's quarantine replaces an automatic one, so that no passing check can end it. */
export function quarantine(device: DeviceRecord, why: Cause, automatic: boolean): DeviceChange {
  const fields = { quarantine: { reason: why.cause, by: why.by, automatic } };
  const step = deviceLifecycle.step(device.state, { type: "quarantine" }, why);
  if (step) return { ...step, ...fields };
  return device.quarantine?.automatic && !automatic ? takeOverQuarantine(why) : undefined;
}

function takeOverQuarantine(why: Cause): DeviceChange {
  return {
    quarantine: { reason: why.cause, by: why.by, automatic: false },
    history: [historyNote("quarantined", "quarantine", why)],
  };
}

/** Gives a quarantine another reason. The history keeps the earlier one. */
export function rewordQuarantine({ quarantine }: DeviceRecord, why: Cause): DeviceChange {
  return quarantine && quarantine.reason !== why.cause ? takeOverQuarantine(why) : undefined;
}

/** Any change of admission but a quarantine clears the quarantine and the count of lab faults. */
export function changeAdmission({ state }: DeviceRecord, type: DeviceEventType, why: Cause): DeviceChange {
  const step = deviceLifecycle.step(state, { type }, why);
  return step && { ...step, quarantine: undefined, lab_faults: undefined };
}

export function loseHost({ state }: Pick<DeviceRecord, "state">, why: Cause): DeviceChange {
  const step = deviceLifecycle.step(state, { type: "lose_host" }, why);
  return step && { fault: undefined, delay: undefined, ...step };
}

export function healthChange(device: DeviceRecord, healthy: boolean, message: string | undefined): DeviceChange {
  const by = device.host_id;
  if (!healthy)
    return quarantine(device, { cause: `Its health check failed${message ? `: ${message}` : "."}`, by }, true);
  if (!device.quarantine?.automatic) return undefined;
  return changeAdmission(device, "release", { cause: "Its health check passed.", by });
}

/** Counts lab faults in a row. An action that got to run, well or badly, shows that the lab works. */
export function recordAttempt(
  devices: DeviceStore,
  known: DeviceRecord,
  cause: FailureCause | undefined,
): Promise<unknown> | undefined {
  if (cause !== "lab" && !known.lab_faults) return undefined;
  const count = (device: DeviceRecord): DeviceChange => {
    if (cause !== "lab")
      return device.lab_faults && (!cause || cause === "action") ? { lab_faults: undefined } : undefined;
    const faults = (device.lab_faults ?? 0) + 1;
    const why = { cause: `${faults} tasks in a row ended in a lab fault.`, by: "server" };
    return { ...(faults >= LAB_FAULTS_BEFORE_QUARANTINE && quarantine(device, why, true)), lab_faults: faults };
  };
  return devices.update(known._id, count, known);
}

export function flappingSince(): Date {
  return new Date(Date.now() - FLAPPING_WINDOW_MS);
}

export function isFlapping({ flapped_at }: DeviceRecord): boolean {
  return flapped_at !== undefined && flapped_at > flappingSince();
}

/** Set while its host has switched it off, or is waiting for it to boot. */
export function downtimeOf({ driver }: Pick<DeviceRecord, "driver">): Downtime | undefined {
  return JSON.parse(driver.metadata ?? "{}").power;
}

/** Marks a device that is detaching as flapping, if it has done so repeatedly and its host has not just switched it. */
export function noteDrop({ history, driver }: DeviceRecord): DeviceChange {
  if (downtimeOf({ driver })) return undefined;
  const since = flappingSince().toISOString();
  const earlier = history.filter(
    ({ event, at, cause }) => event === "detach" && at > since && cause !== DROPPED_IN_USE,
  ).length;
  return earlier + 1 >= FLAPPING_DROPS ? { flapped_at: new Date() } : undefined;
}
