import { MusterError } from "../../schemas/errors.ts";
import { canSee, type Operator } from "../model/operator.ts";
import { isHeld } from "../model/work.ts";
import type { TaskServices } from "../tasks/index.ts";

/** An admin may quarantine any device. A runner may only one that it holds, and must say why. */
export async function requireMayQuarantine(
  { devices, tasks }: TaskServices,
  { device_id, reason }: { device_id: string; reason?: string | undefined },
  operator: Operator,
): Promise<void> {
  if (operator.role === "admin") return;
  const { name } = await devices.get(device_id, (device) => canSee(operator, device));
  // Memory may lag behind a grant or a release on another server.
  const holder = await tasks.store.collection.findOne({ held_devices: device_id });
  if (holder?.submitter !== operator.keyId || !isHeld(holder)) {
    throw new MusterError(
      "forbidden",
      `A runner can quarantine only a device that it holds, and key ${operator.keyId} does not hold ${name}. Reserve it first, or ask an admin.`,
    );
  }
  if (!reason?.trim())
    throw new MusterError("invalid_request", "reason: say what is wrong with the device, as with --reason.");
}
