import type { Waiting } from "../../schemas/entities/task.ts";
import { RESERVE } from "../../schemas/entities/work-constants.ts";
import type { DeviceStore } from "../model/device.ts";
import type { HostStore } from "../model/host.ts";
import type { GroupTerms } from "../model/work.ts";
import type { Options } from "./group-candidates.ts";
import { explainWaiting } from "./waiting-reasons.ts";

/** Why a group has no devices yet. The reason is `no_match` only if those that are enrolled could never serve it. */
export async function explainGroup(
  hosts: HostStore,
  devices: DeviceStore,
  { possible, sets }: Options,
  terms: GroupTerms,
): Promise<Waiting> {
  if (sets.length > 0)
    return { reason: "busy", message: "Some of the devices that it needs are busy. It gets them all at once." };
  for (const role of terms.roles) {
    const { reason, message } = await explainWaiting(hosts, devices, { ...role, action: RESERVE });
    if (reason !== "busy" && possible === (reason !== "no_match"))
      return { reason, message: `For the role ${role.name}: ${message}` };
  }
  const where = `${terms.same_host ? " on one host" : ""}${terms.same ? ` with the same ${terms.same}` : ""}`;
  const need = `The roles need ${terms.roles.length} different devices${where}`;
  const fault = possible
    ? "too few of those that match are ready: the rest are offline, faulty, quarantined or on hosts that take no work"
    : "too few that match are enrolled";
  return { reason: possible ? "offline" : "no_match", message: `${need}, and ${fault}. See \`muster devices list\`.` };
}
