import type { Document } from "mongodb";
import pLimit from "p-limit";
import type { Stats, StatsGrouping } from "../../schemas/entities/stats.ts";
import { limits } from "../../schemas/limits.ts";
import type { ValidRequest } from "../../schemas/operations/index.ts";
import { DEFAULT_POOL } from "../../schemas/selector.ts";
import type { Keys } from "../access/keys.ts";
import type { DeviceRecord } from "../model/device.ts";
import { selectorConditions } from "../model/labels.ts";
import { type Viewer, visibleTo } from "../model/operator.ts";
import { firstOrderedId } from "../storage/ids.ts";
import type { TaskServices } from "../tasks/index.ts";
import { revokedHostIds } from "./counts.ts";
import { type Scan, scanRuns } from "./run-scan.ts";
import { RunTally } from "./run-tally.ts";

/** Only a task's submission is indexed, so one that has ended is looked for no further than this before the period. */
const LOOK_BACK_MS = 86_400_000;
/** As many as run at once. Each more gives another row for every device. */
const SLICES = 4;
const FIELDS = {
  device: "attempts.device_id",
  pool: "attempts.device_id",
  action: "action",
  key: "submitter",
} as const;

/** Each scan keeps one of MongoDB's cores busy. */
const fewAtATime = pLimit(SLICES);
/** A request holds the fleet in memory. */
const oneAtATime = pLimit(1);

type Services = TaskServices & { keys: Keys };
type Request = ValidRequest<"controller", "fleet/stats">;

interface Row {
  id: string;
  name: string;
  host_id: string | undefined;
  availableMs: number;
  tally: RunTally;
}

/** A range of task ids, and the interval of the series that its runs count in. */
interface Slice {
  ids: Document;
  interval: number;
  mayBeEarlier: boolean;
}

/** Equal parts of the time between two moments. The first and last parts are open, to the period's ends. */
function slicesBetween(first: number, last: number, count: number, from: Date): Slice[] {
  const bound = (index: number): string =>
    firstOrderedId("t", index === 0 ? from : new Date(first + (index * (last - first)) / count));
  return Array.from({ length: count }, (_, interval) => ({
    ids: { $gte: bound(interval), ...(interval + 1 < count && { $lt: bound(interval + 1) }) },
    interval,
    mayBeEarlier: false,
  }));
}

/** Slices are scanned side by side. Without a series they divide only the time that has tasks, to share the work. */
async function slicesOf({ tasks }: Services, { from, to }: Scan, intervals: number | undefined): Promise<Slice[]> {
  const [start, lookBack] = [firstOrderedId("t", from), firstOrderedId("t", new Date(+from - LOOK_BACK_MS))];
  const stillHolding = [...tasks.holders()].map(({ _id }) => _id).filter((id) => id < lookBack);
  const earlier = [{ $gte: lookBack, $lt: start }, { $in: stillHolding }].map((ids) => ({
    ids,
    interval: 0,
    mayBeEarlier: true,
  }));
  if (intervals) return [...earlier, ...slicesBetween(+from, +to, intervals, from)];
  const edge = async (order: 1 | -1): Promise<number> => {
    const options = { sort: { _id: order }, projection: { created_at: 1 } };
    return Math.max(
      +from,
      +((await tasks.store.collection.findOne({ _id: { $gte: start } }, options))?.created_at ?? from),
    );
  };
  const [first, last] = await Promise.all([edge(1), edge(-1)]);
  return [...earlier, ...slicesBetween(first, Math.max(first, last), SLICES, from)];
}

function rowIdOf(by: StatsGrouping, device: DeviceRecord): string {
  return by === "pool" ? (device.labels?.pool ?? DEFAULT_POOL) : device._id;
}

async function compute(services: Services, request: Request, viewer: Viewer): Promise<Stats> {
  const { by, since_ms, selector, intervals } = request;
  const to = new Date();
  const from = new Date(Math.max(0, +to - since_ms));
  const narrowing = [...selectorConditions(selector), ...visibleTo(viewer)];
  const projection = { name: 1, host_id: 1, "labels.pool": 1, "state.admission": 1, removed: 1, created_at: 1 };
  const reading = services.devices.collection
    .find({ $and: [{}, ...narrowing] }, { projection, batchSize: 10_000 })
    .toArray();
  const deviceIds = narrowing.length > 0 ? (await reading).map(({ _id }) => _id) : undefined;
  const devices = new Map<string, DeviceRecord>();
  const fleetRead = reading.then((fleet) => {
    for (const device of fleet) devices.set(device._id, device);
  });
  const scan = { field: FIELDS[by], from, to, visible: visibleTo(viewer), deviceIds };
  const byDevice = scan.field === "attempts.device_id";

  const rows = new Map<string, Row>();
  function rowFor(value: string): Row {
    const device = byDevice ? devices.get(value) : undefined;
    // The devices of a simulation are deleted, though its tasks stay.
    const id = device ? rowIdOf(by, device) : by === "pool" ? "" : value;
    const named = by === "device" ? device : undefined;
    if (!rows.has(id))
      rows.set(id, { id, name: named?.name ?? id, host_id: named?.host_id, availableMs: 0, tally: new RunTally() });
    return rows.get(id) as Row;
  }
  const total = new RunTally();
  const series = Array.from({ length: intervals ?? 0 }, () => new RunTally());
  const used = new Set<string>();
  async function count({ ids, interval, mayBeEarlier }: Slice): Promise<void> {
    for await (const [value, batch] of scanRuns(services.taskScans, scan, ids, mayBeEarlier)) {
      // MongoDB scans while this process decodes the fleet.
      await fleetRead;
      for (const tally of [rowFor(value).tally, total, series[interval]]) tally?.add(batch);
      used.add(value);
    }
  }
  const [revoked] = await Promise.all([
    revokedHostIds(services).then((ids) => new Set(ids)),
    fleetRead,
    slicesOf(services, scan, intervals).then((slices) => fewAtATime.map(slices, count)),
  ]);

  let fleetMs = 0;
  for (const { _id, host_id, state, removed, created_at } of devices.values()) {
    const inFleet = state.admission !== "retired" && !removed && !revoked.has(host_id);
    const availableMs = +to - Math.max(+from, +created_at);
    if (inFleet) fleetMs += availableMs;
    if (byDevice && (inFleet || used.has(_id))) rowFor(_id).availableMs += availableMs;
  }
  const items = [...rows.values()]
    .sort((one, other) => one.tally.compare(other.tally) || (one.name < other.name ? -1 : 1))
    .slice(0, limits.pageItems)
    .map(({ availableMs, tally, ...named }) => ({ ...named, ...tally.figures(byDevice ? availableMs : fleetMs) }));
  if (by === "key")
    await Promise.all(items.map(async (item) => (item.name = (await services.keys.find(item.id))?.name ?? item.id)));
  const startOf = (index: number): string => new Date(+from + (index * (+to - +from)) / series.length).toISOString();
  return {
    ...{ by, from: from.toISOString(), to: to.toISOString() },
    items,
    omitted: rows.size - items.length,
    total: total.figures(fleetMs),
    series: intervals ? series.map((tally, index) => ({ from: startOf(index), ...tally.counts() })) : undefined,
  };
}

/** Counts the runs of the tasks that the viewer can see, on the devices that it can see. Nothing is stored for this. */
export function fleetStats(services: Services, request: Request, viewer: Viewer): Promise<Stats> {
  return oneAtATime(() => compute(services, request, viewer));
}
