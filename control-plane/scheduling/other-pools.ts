import type { Waiting } from "../../schemas/entities/task.ts";
import { DEFAULT_POOL } from "../../schemas/selector.ts";
import type { DeviceStore } from "../model/device.ts";
import { requirementConditions } from "../model/labels.ts";
import { type Viewer, visibleTo } from "../model/operator.ts";
import { type GroupTerms, requirementsOf } from "../model/work.ts";
import type { TaskTarget } from "./queue.ts";

const POOLS_NAMED = 5;

/** A term that selects the pool. */
function poolTerm(pool: string): string {
  return `pool=${/^[\w.-]+$/.test(pool) ? pool : `"${pool.replace(/["\\]/g, "\\$&")}"`}`;
}

/** The viewer's pools that have a device which could ever run the target, if that did not name a pool. */
async function poolsMatching(devices: DeviceStore, target: TaskTarget, viewer: Viewer): Promise<string[]> {
  if (target.device_id) return [];
  const conditions = [
    ...requirementConditions(requirementsOf(target).filter(({ key }) => key !== "pool")),
    { actions: target.action, "state.admission": { $ne: "retired" }, removed: { $exists: false } },
    ...visibleTo(viewer),
  ];
  const pools = devices.collection.aggregate<{ _id: string }>([
    { $match: { $and: conditions } },
    { $group: { _id: { pool: { $ifNull: ["$labels.pool", DEFAULT_POOL] }, host: "$host_id" } } },
    { $lookup: { from: "hosts", localField: "_id.host", foreignField: "_id", as: "host" } },
    { $match: { "host.state.admission": { $ne: "revoked" } } },
    { $group: { _id: "$_id.pool" } },
  ]);
  return (await pools.toArray()).map(({ _id }) => _id).sort();
}

/** A sentence that names the viewer's pools in which the target would match, unless it looks in one of those. */
export async function otherPoolsHint(
  devices: DeviceStore,
  target: TaskTarget,
  viewer: Viewer,
): Promise<string | undefined> {
  const pools = await poolsMatching(devices, target, viewer);
  const terms = requirementsOf(target).filter(({ key }) => key === "pool");
  const searched = (pool: string): boolean =>
    terms.every(({ negated, values }) => (values?.includes(pool) ?? true) !== negated);
  if (pools[0] === undefined || pools.some(searched)) return undefined;
  const more = pools.length > POOLS_NAMED ? ` and ${pools.length - POOLS_NAMED} more` : "";
  const where = `${pools.length > 1 ? "pools" : "pool"} ${pools.slice(0, POOLS_NAMED).join(", ")}${more}`;
  return `It matches in the ${where}: use ${poolTerm(pools[0])} in the selector.`;
}

/** If nothing matches, adds which other pools of the viewer's would. For a group, it does so for each role. */
export async function nameOtherPools<Services extends { devices: DeviceStore }>(
  { devices }: Services,
  target: TaskTarget & Partial<GroupTerms>,
  viewer: Viewer,
  waiting: Waiting,
): Promise<Waiting> {
  if (waiting.reason !== "no_match") return waiting;
  const { action, roles } = target;
  const hints = roles?.map(async (role) => {
    const hint = await otherPoolsHint(devices, { ...role, action }, viewer);
    return hint && `For the role ${role.name}: ${hint}`;
  }) ?? [otherPoolsHint(devices, target, viewer)];
  return { ...waiting, message: [waiting.message, ...(await Promise.all(hints))].filter(Boolean).join(" ") };
}
