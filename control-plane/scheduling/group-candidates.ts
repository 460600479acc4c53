import { LRUCache } from "lru-cache";
import { RESERVE } from "../../schemas/entities/work-constants.ts";
import { DEFAULT_POOL, selectorMatches } from "../../schemas/selector.ts";
import type { DeviceRecord, DeviceStore } from "../model/device.ts";
import { blockingProblem, type HostRecord, type HostStore } from "../model/host.ts";
import type { GroupTerms } from "../model/work.ts";
import { runnableActions } from "./eligibility.ts";
import { type Fitting, match } from "./matching.ts";
import { demandOf } from "./queue.ts";

/** Reading the fleet takes at most about a tenth of the time, however large it is. */
const REUSE_FACTOR = 10;
const BATCH = 2000;
const CANDIDATES_KEPT = 400_000;

export interface Candidate extends Fitting {
  device: DeviceRecord;
  host: HostRecord;
}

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

export function optionsAmong(terms: GroupTerms, fleet: Iterable<[DeviceRecord, HostRecord]>): Options {
  const demands = terms.roles.map((role) => demandOf({ ...role, action: RESERVE }));
  const named = demands.reduce((bits, { deviceId }, role) => (deviceId ? bits | (1 << role) : bits), 0);
  const byValue = new Map<string, Candidate[]>();
  for (const [device, host] of fleet) {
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

/** The devices that can be reserved, on every server, as they were at one moment. */
export class FleetSnapshot {
  readonly #fleet: [DeviceRecord, HostRecord][];
  readonly #options = new LRUCache<string, Options>({
    maxSize: CANDIDATES_KEPT,
    sizeCalculation: ({ sets }, shape) => sets.reduce((sum, set) => sum + set.length, shape.length),
  });

  constructor(fleet: [DeviceRecord, HostRecord][]) {
    this.#fleet = fleet;
  }

  optionsFor(terms: GroupTerms): Options {
    const shape = shapeOf(terms);
    const options = this.#options.get(shape) ?? optionsAmong(terms, this.#fleet);
    this.#options.set(shape, options);
    return options;
  }
}

/** Reads snapshots, one at a time, and shares each among those who ask for one soon after. */
export class FleetReader {
  readonly #hosts: HostStore;
  readonly #devices: DeviceStore;
  #last: { began: number; tookMs: number; snapshot: WeakRef<FleetSnapshot> } | undefined;
  #reading: Promise<unknown> | undefined;

  constructor(hosts: HostStore, devices: DeviceStore) {
    this.#hosts = hosts;
    this.#devices = devices;
  }

  /** With `fresh`, it has every change that was stored before the call. */
  async read(fresh = false): Promise<FleetSnapshot> {
    const asked = performance.now();
    while (this.#reading) await this.#reading;
    const last = this.#last;
    const recent = last && asked <= last.began + (fresh ? 0 : REUSE_FACTOR * Math.min(last.tookMs, 1000));
    const kept = recent && last.snapshot.deref();
    if (kept) return kept;
    const reading = this.#load().finally(() => {
      this.#reading = undefined;
    });
    this.#reading = reading;
    return reading;
  }

  async #load(): Promise<FleetSnapshot> {
    const began = performance.now();
    const inService = { actions: RESERVE, "state.admission": { $ne: "retired" }, removed: { $exists: false } };
    const projection = { host_id: 1, state: 1, labels: 1, actions: 1, recovery_actions: 1, move_hold: 1 };
    const [devices, hosts] = await Promise.all([
      this.#devices.collection.find(inService, { projection, sort: { _id: 1 }, batchSize: BATCH }).toArray(),
      this.#hosts.collection
        .find(
          { "state.admission": { $exists: true, $ne: "revoked" } },
          { projection: { state: 1, problems: 1 }, batchSize: BATCH },
        )
        .toArray(),
    ]);
    const hostsById = new Map(hosts.map((host) => [host._id, host]));
    const fleet = devices.map((device): [DeviceRecord, HostRecord] => [
      device,
      hostsById.get(device.host_id) as HostRecord,
    ]);
    const snapshot = new FleetSnapshot(fleet.filter(([, host]) => host));
    this.#last = { began, tookMs: performance.now() - began, snapshot: new WeakRef(snapshot) };
    return snapshot;
  }
}
