import { POWER } from "../../schemas/entities/power.ts";
import { messageFor } from "../actions/verdict.ts";
import type { Device } from "../devices/device.ts";
import type { AttemptInfo, Verdict } from "../workspace/journal.ts";

const REASONS = {
  off: "The device has been switched off. Switch it on with `muster power on`.",
  booting: "The device has only just been switched on.",
};

/** A lab fault on a device that is down on purpose is not the device's, so it must not count towards a quarantine. */
export function excuseDowntime(verdict: Verdict, { action }: AttemptInfo, device: Device | undefined): Verdict {
  if (verdict.cause !== "lab" || !device?.downtime) return verdict;
  const message = action === POWER ? verdict.message : messageFor(`${REASONS[device.downtime]} ${verdict.message}`);
  return { ...verdict, message, host_fault: true };
}
