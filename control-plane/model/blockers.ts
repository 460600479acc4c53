import type { DeviceBlocker, DeviceDelay } from "../../schemas/entities/fleet.ts";
import { type DeviceRecord, REMOVED_FROM_CONFIG } from "./device.ts";
import { blockingProblem, type HostRecord } from "./host.ts";

export const DELAYS: Record<DeviceDelay, string> = {
  health_check: "is running its health check, and work waits until that ends.",
  host_fault: "is paused for up to a minute, since its last task failed through a fault of its host.",
};

/** What keeps work from a device, besides its own state and presence. The most lasting comes first. */
export function blockersOf(
  device: DeviceRecord,
  host: Pick<HostRecord, "state" | "problems"> | undefined,
): DeviceBlocker[] {
  if (device.removed) return [{ reason: "removed", message: REMOVED_FROM_CONFIG }];
  const { admission = "active", presence } = host?.state ?? {};
  const problem = host && presence === "online" && blockingProblem(host);
  const found: DeviceBlocker[] = [];
  if (admission !== "active")
    found.push({ reason: `host_${admission}`, message: `Its host is ${admission}, and gets no work.` });
  if (problem) found.push({ reason: "host_problem", message: `Its host takes no work. ${problem.message}` });
  if (device.delay) found.push({ reason: device.delay, message: `It ${DELAYS[device.delay]}` });
  return found;
}
