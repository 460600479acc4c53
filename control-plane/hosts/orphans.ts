import type { Document } from "mongodb";
import { deviceLifecycle } from "../devices/machine.ts";
import type { DeviceStore } from "../devices/record.ts";
import type { Step } from "../lifecycle.ts";
import { hostLifecycle } from "./machine.ts";
import type { HostStore } from "./record.ts";

const ONLINE = { "state.presence": "online" };

/** The servers that any host or device is online through. */
export async function serversInUse(hosts: HostStore, devices: DeviceStore): Promise<string[]> {
  const found = await Promise.all([
    hosts.collection.distinct("server_id", ONLINE),
    devices.collection.distinct("server_id", ONLINE),
  ]);
  return [...new Set(found.flat() as string[])];
}

/** Marks as offline whatever was last online through these servers, or through any. */
export async function markOffline(
  hosts: HostStore,
  devices: DeviceStore,
  cause: string,
  serverIds?: string[],
): Promise<void> {
  const why = { cause, by: "server" };
  const filter = { ...ONLINE, ...(serverIds && { server_id: { $in: serverIds } }) };
  // Presence does not depend on admission, so one step of each machine holds for all.
  const fieldsOf = (step: Step<{ presence: string }> | undefined): Document => ({
    "state.presence": step?.state.presence,
    history: step?.history,
  });
  const hostStep = hostLifecycle.step({ admission: "active", presence: "online" }, { type: "disconnect" }, why);
  const deviceStep = deviceLifecycle.step({ admission: "enrolled", presence: "online" }, { type: "lose_host" }, why);
  await Promise.all([
    hosts.updateAll(filter, { ...fieldsOf(hostStep), last_seen_at: new Date() }),
    devices.updateAll(filter, { ...fieldsOf(deviceStep), fault: undefined }),
  ]);
}
