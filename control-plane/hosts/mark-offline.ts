import type { Document } from "mongodb";
import { ATTACHED, type DeviceStore } from "../model/device.ts";
import { deviceLifecycle } from "../model/device-machine.ts";
import type { HostStore } from "../model/host.ts";
import { hostLifecycle } from "../model/host-machine.ts";
import type { Step } from "../model/lifecycle.ts";
import type { LastHeard } from "./last-heard.ts";

/** The servers that any host or device is online through. */
export async function serversInUse(hosts: HostStore, devices: DeviceStore): Promise<string[]> {
  const found = await Promise.all([
    hosts.collection.distinct("server_id", { "state.presence": "online" }),
    devices.collection.distinct("server_id", ATTACHED),
  ]);
  return [...new Set(found.flat() as string[])];
}

/** Marks as offline whatever was last online through these servers, or through any. */
export async function markOffline(
  hosts: HostStore,
  devices: DeviceStore,
  cause: string,
  serverIds: string[] | undefined,
  lastHeard: LastHeard,
): Promise<void> {
  const why = { cause, by: "server" };
  const among = (presence: string): Document => ({
    "state.presence": presence,
    ...(serverIds && { server_id: { $in: serverIds } }),
  });
  // Presence does not depend on admission, so one step of each machine holds for all.
  const fieldsOf = (step: Step<{ presence: string }> | undefined): Document => ({
    "state.presence": step?.state.presence,
    history: step?.history,
  });
  const hostStep = hostLifecycle.step({ admission: "active", presence: "online" }, { type: "disconnect" }, why);
  async function markHosts(): Promise<void> {
    const used: string[] = serverIds ?? ((await hosts.collection.distinct("server_id", among("online"))) as string[]);
    for (const [server_id, at] of await lastHeard.byServer()) {
      if (!used.includes(server_id)) continue;
      const heardSince = { "state.presence": "online", server_id, last_seen_at: { $lt: at } };
      await hosts.updateAll(heardSince, { ...fieldsOf(hostStep), last_seen_at: at }, serverIds);
    }
    await hosts.updateAll(among("online"), fieldsOf(hostStep), serverIds);
  }
  await Promise.all([
    markHosts(),
    ...(["online", "faulty"] as const).map((presence) => {
      const step = deviceLifecycle.step({ admission: "enrolled", presence }, { type: "lose_host" }, why);
      return devices.updateAll(among(presence), { ...fieldsOf(step), fault: undefined, delay: undefined }, serverIds);
    }),
  ]);
}
