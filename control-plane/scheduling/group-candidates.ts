import { RESERVE } from "../../schemas/entities/work-constants.ts";
import { DEFAULT_POOL, selectorMatches } from "../../schemas/selector.ts";
import type { DeviceRecord } from "../model/device.ts";
import { blockingProblem, type HostRecord } from "../model/host.ts";
import type { GroupTerms } from "../model/work.ts";
import { runnableActions } from "./eligibility.ts";
import { type Fitting, match } from "./matching.ts";
import { demandOf } from "./queue.ts";

export interface HostedDevice {
  device: DeviceRecord;
  host: HostRecord;
}

export interface Candidate extends Fitting, HostedDevice {}

export interface Options {
  /** Whether the devices that are enrolled could fill the roles, were they all well. */
  possible: boolean;
  /** Sets of devices that may go together, each of which can fill the roles once enough of them are free. */
  sets: Candidate[][];
}

/** The same text for groups that could use the same devices. */
export function shapeOf({ roles, same_host, same }: GroupTerms): string {
  return JSON.stringify([roles.map(({ device_id, selector }) => [device_id, selector]), same_host, same]);
}

/** What the devices of one group must have in common. Undefined if this one lacks it. */
function commonValue({ same_host, same }: GroupTerms, { host_id, labels }: DeviceRecord): string | undefined {
  const host = same_host ? host_id : "";
  if (same === undefined) return host;
  if (Object.hasOwn(labels, same)) return `${host} ${labels[same]}`;
  return same === "pool" ? `${host} ${DEFAULT_POOL}` : undefined;
}

export function canFill(count: number, candidates: Candidate[]): boolean {
  return candidates.length >= count && match(count, candidates) !== undefined;
}

export function optionsAmong(terms: GroupTerms, fleet: Iterable<HostedDevice>): Options {
  const demands = terms.roles.map((role) => demandOf({ ...role, action: RESERVE }));
  const named = demands.reduce((bits, { deviceId }, role) => (deviceId ? bits | (1 << role) : bits), 0);
  const byValue = new Map<string, Candidate[]>();
  for (const { device, host } of fleet) {
    let roles = 0;
    demands.forEach(({ deviceId = device._id, requirements }, role) => {
      if (deviceId === device._id && selectorMatches(requirements, device.labels)) roles |= 1 << role;
    });
    const value = roles ? commonValue(terms, device) : undefined;
    if (value === undefined) continue;
    if (!byValue.has(value)) byValue.set(value, []);
    byValue.get(value)?.push({ device, host, roles });
  }
  const possible = [...byValue.values()].filter((set) => canFill(demands.length, set));
  function usable(absentToo: boolean): Candidate[][] {
    function narrow(candidate: Candidate): Candidate | [] {
      const { device, host, roles } = candidate;
      if (blockingProblem(host) || !runnableActions(host, device, true).includes(RESERVE)) return [];
      const attached = device.state.presence === "online";
      if ((attached || absentToo) && runnableActions(host, device, false).includes(RESERVE)) return candidate;
      return roles & named ? { device, host, roles: roles & named } : [];
    }
    return possible.map((set) => set.flatMap(narrow)).filter((set) => canFill(demands.length, set));
  }
  // As for one device, a selector falls back to those that are absent only if the rest cannot do.
  const attached = usable(false);
  return { possible: possible.length > 0, sets: attached.length > 0 ? attached : usable(true) };
}
