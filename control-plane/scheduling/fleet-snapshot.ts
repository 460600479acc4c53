import { LRUCache } from "lru-cache";
import type { Document } from "mongodb";
import { RESERVE } from "../../schemas/entities/work-constants.ts";
import { DEFAULT_POOL } from "../../schemas/selector.ts";
import type { DeviceStore } from "../model/device.ts";
import { blockingProblem, type HostStore } from "../model/host.ts";
import type { GroupTerms } from "../model/work.ts";
import { runnableActions } from "./eligibility.ts";
import { canFill, type HostedDevice, type Options, optionsAmong, shapeOf } from "./group-candidates.ts";
import { demandOf } from "./queue.ts";
import { matching } from "./waiting-reasons.ts";

/** How many devices are read for each role, at the first try and the second. The third reads the whole fleet. */
const DEPTHS = [32, 512];
/** With more different roles than this, one reading of the whole fleet is cheaper. */
const MOST_READS = 96;
/** Reading takes at most about a tenth of the time, however large the fleet is. */
const REUSE_FACTOR = 10;
const LONGEST_REUSE_MS = 10_000;
const BATCH = 1000;
const CANDIDATES_KEPT = 400_000;
const ANY_RESERVABLE = matching({ action: RESERVE, deviceId: undefined, requirements: [], refusedBy: undefined });

/** The first devices that match. It is `partial` if more may follow. */
interface Found {
  devices: HostedDevice[];
  partial: boolean;
}

type Wanted = (device: HostedDevice) => boolean;

function isReady({ device, host }: HostedDevice): boolean {
  if (device.state.presence !== "online" || blockingProblem(host)) return false;
  return runnableActions(host, device, false).includes(RESERVE);
}

/** Whether the devices that have not been read could give the group nothing better. */
function isEnough({ roles, same, same_host }: GroupTerms, byRole: Found[], { sets }: Options, wanted: Wanted): boolean {
  const best = <Each extends HostedDevice>(all: Each[]): Each[] => all.filter((each) => isReady(each) && wanted(each));
  const partial = byRole.filter((found) => found.partial);
  if (partial.length === 0) return true;
  if (same_host || same !== undefined) return sets.some((set) => canFill(roles.length, best(set)));
  // Whatever the other roles take, one of so many is left.
  return partial.every(({ devices }) => best(devices).length >= roles.length);
}

/** If all of one role's devices are known, a group's others must share their host or label with one of those. */
function besideKnown({ same, same_host }: GroupTerms, byRole: Found[]): Document {
  const known = byRole.find(({ partial }) => !partial)?.devices.map(({ device }) => device);
  if (known && same_host) return { host_id: { $in: known.map(({ host_id }) => host_id) } };
  if (!known || same === undefined) return {};
  return { tags: { $in: known.map(({ labels }) => `${same}=${labels[same] ?? DEFAULT_POOL}`) } };
}

/** In the order of ids, so that every server chooses alike however much it has read. */
function merged(byRole: Found[]): HostedDevice[] {
  const byId = new Map(byRole.flatMap(({ devices }) => devices.map((each) => [each.device._id, each])));
  return [...byId.values()].sort((one, other) => (one.device._id < other.device._id ? -1 : 1));
}

/** The devices that can be reserved, on every server. Each part is read when a group first needs it, and then kept. */
export class FleetSnapshot {
  /** On the monotonic clock. It has every change that was stored before then. */
  readonly began = performance.now();
  /** For how long any read has been under way. */
  readingMs = 0;
  readonly #hosts: HostStore;
  readonly #devices: DeviceStore;
  readonly #reads = new Map<string, Promise<Found>>();
  readonly #options = new LRUCache<string, Options>({
    maxSize: CANDIDATES_KEPT,
    sizeCalculation: ({ sets }, shape) => sets.reduce((sum, set) => sum + set.length, shape.length),
  });
  #whole: Promise<Found> | undefined;
  #reading = 0;
  #readingSince = 0;
  #failed = false;

  constructor(hosts: HostStore, devices: DeviceStore) {
    this.#hosts = hosts;
    this.#devices = devices;
  }

  get expired(): boolean {
    const lifeMs = Math.min(REUSE_FACTOR * this.readingMs, LONGEST_REUSE_MS);
    return this.#failed || (this.#reading === 0 && performance.now() > this.began + lifeMs);
  }

  /** The options may leave devices out, but only if they have enough that are ready and `wanted` to do without them. */
  async optionsFor(terms: GroupTerms, wanted: Wanted = () => true): Promise<Options> {
    let byRole: Found[] = [];
    for (const depth of DEPTHS) {
      if (this.#whole || this.#reads.size > MOST_READS) break;
      const [earlier, beside] = [byRole, besideKnown(terms, byRole)];
      byRole = await Promise.all(
        terms.roles.map((role, index) =>
          earlier[index]?.partial === false ? earlier[index] : this.#readRole(role, terms, beside, depth),
        ),
      );
      const options = this.#optionsAmong(terms, depth, () => merged(byRole));
      if (isEnough(terms, byRole, options, wanted)) return options;
    }
    this.#whole ??= this.#read(ANY_RESERVABLE, "_id");
    const { devices } = await this.#whole;
    return this.#optionsAmong(terms, Infinity, () => devices);
  }

  #optionsAmong(terms: GroupTerms, depth: number, devices: () => HostedDevice[]): Options {
    const key = `${depth} ${shapeOf(terms)}`;
    const options = this.#options.get(key) ?? optionsAmong(terms, devices());
    this.#options.set(key, options);
    return options;
  }

  #readRole(role: GroupTerms["roles"][number], terms: GroupTerms, beside: Document, depth: number): Promise<Found> {
    // In this order the first devices of several roles are likely to share hosts.
    const order = terms.same_host ? "host_id" : "_id";
    const key = JSON.stringify([role.device_id, role.selector, beside, order, depth]);
    const found =
      this.#reads.get(key) ?? this.#read([...matching(demandOf({ ...role, action: RESERVE })), beside], order, depth);
    this.#reads.set(key, found);
    return found;
  }

  async #read(conditions: Document[], order: string, limit?: number): Promise<Found> {
    if (this.#reading++ === 0) this.#readingSince = performance.now();
    try {
      const projection = { host_id: 1, state: 1, labels: 1, actions: 1, recovery_actions: 1, move_hold: 1 };
      const records = await this.#devices.collection
        .find({ $and: conditions }, { projection, sort: { [order]: 1 }, limit, batchSize: BATCH })
        .toArray();
      const hosts = await this.#hosts.collection
        .find(
          { _id: { $in: [...new Set(records.map(({ host_id }) => host_id))] } },
          { projection: { state: 1, problems: 1 }, batchSize: BATCH },
        )
        .toArray();
      const hostsById = new Map(hosts.map((host) => [host._id, host]));
      const devices = records.flatMap((device) => {
        const host = hostsById.get(device.host_id);
        return host && host.state.admission !== "revoked" ? { device, host } : [];
      });
      return { devices, partial: records.length === limit };
    } catch (error) {
      this.#failed = true;
      throw error;
    } finally {
      if (--this.#reading === 0) this.readingMs += performance.now() - this.#readingSince;
    }
  }
}
