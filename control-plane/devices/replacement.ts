import { MusterError } from "../../schemas/errors.ts";
import { type DeviceRecord, type DeviceStore, deviceLabels } from "../model/device.ts";
import { changeAdmission, type DeviceChange } from "../model/device-changes.ts";
import type { HostRecord } from "../model/host.ts";
import { changeOperatorLabels } from "../model/labels.ts";
import { historyNote } from "../model/lifecycle.ts";
import type { LabelInheritance } from "./label-inheritance.ts";
import { carryQuarantine } from "./moves.ts";

const REPLACED_KEPT = 16;

function requireReplaceable({ _id, replaced_by }: DeviceRecord, newId: string): void {
  if (!replaced_by || replaced_by === newId) return;
  const advice = `Replace that device instead, or first run \`muster devices restore ${_id}\`.`;
  throw new MusterError("conflict", `${_id} has already been replaced by ${replaced_by}. ${advice}`);
}

/** Labels that an operator gave the new device stay. So does its release from a quarantine that it was already given. */
function takeOver(device: DeviceRecord, old: DeviceRecord, host: HostRecord, by: string): DeviceChange {
  if (device.state.admission === "retired")
    throw new MusterError("conflict", `${device._id} is retired. Run \`muster devices restore ${device._id}\` first.`);
  const operator_labels = changeOperatorLabels(old.operator_labels, {}, { set: device.operator_labels });
  const carriedBefore = device.moved?.from === old._id && device.moved.quarantine === old.quarantine?.reason;
  const carried = carriedBefore ? undefined : carryQuarantine(device, old);
  const note = historyNote(device.state.admission, "replace", { cause: `it replaces ${old._id}`, by });
  return {
    ...carried,
    operator_labels,
    ...deviceLabels(host, { ...device, operator_labels }),
    replaces: [...new Set([...(device.replaces ?? []), old._id])].slice(-REPLACED_KEPT),
    history: [note, ...(carried?.history ?? [])],
  };
}

/**
 * Hands an old device's labels and quarantine to a new one, and resolves with that. Retiring the old one clears its
 * quarantine, so it comes last: a repeat finishes what a crash has left, and after that does nothing.
 */
export async function replaceDevice(
  devices: DeviceStore,
  inheritance: LabelInheritance,
  { oldId, newId, by }: { oldId: string; newId: string; by: string },
): Promise<DeviceRecord> {
  if (oldId === newId)
    throw new MusterError("invalid_request", `Both are ${oldId}. Give the old device, then the new.`);
  const [old, known] = await Promise.all([devices.get(oldId), devices.get(newId)]);
  requireReplaceable(old, newId);
  if (old.replaced_by) return known;
  const replacement = await inheritance.withHost(known.host_id, (host) =>
    devices.update(newId, (device) => takeOver(device, old, host, by)),
  );
  await devices.update(oldId, (device) => {
    requireReplaceable(device, newId);
    if (device.replaced_by) return undefined;
    const why = { cause: `replaced by ${newId}`, by };
    const retired = changeAdmission(device, "retire", why) ?? { history: [historyNote("retired", "replace", why)] };
    return { ...retired, replaced_by: newId };
  });
  return replacement;
}
