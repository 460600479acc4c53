import { selectorMatches } from "../../schemas/selector.ts";
import type { DeviceRecord } from "../model/device.ts";
import type { HostRecord } from "../model/host.ts";
import type { Demand } from "./queue.ts";

const NONE: string[] = [];

/** The actions that a device may be given now. Only a task that names it can have it while it is quarantined or faulty. */
export function runnableActions(host: HostRecord, device: DeviceRecord, named: boolean): string[] {
  const { admission, presence } = device.state;
  if (host.state.admission !== "active" || host.state.presence !== "online") return NONE;
  if (admission === "retired" || device.removed) return NONE;
  if (admission === "quarantined" || device.move_hold || presence === "faulty")
    return named ? device.recovery_actions : NONE;
  return presence === "online" ? device.actions : device.recovery_actions;
}

export function canRun(host: HostRecord, device: DeviceRecord, demand: Demand): boolean {
  const { action, deviceId, requirements, refusedBy } = demand;
  return (
    runnableActions(host, device, deviceId !== undefined).includes(action) &&
    selectorMatches(requirements, device.labels) &&
    !refusedBy?.includes(device.signatures?.digest ?? "")
  );
}
