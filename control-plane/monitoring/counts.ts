import type { Document } from "mongodb";
import type { HostState } from "../../schemas/entities/fleet.ts";
import type { FleetStatus } from "../../schemas/entities/monitoring.ts";
import { type TaskState, taskState } from "../../schemas/entities/task.ts";
import { isFinal } from "../../schemas/entities/work-constants.ts";
import { canSee, type Viewer, visibleTo } from "../model/operator.ts";
import { allVisibleTo } from "../model/search.ts";
import { OPEN, shownState } from "../model/work.ts";
import type { TaskServices } from "../tasks/index.ts";
import { countVisible } from "./concerns.ts";

const RECENT_TASKS = 1000;

export const OFFLINE_HOSTS = { "state.presence": "offline", "state.admission": "active" };

/** The counts are not of one moment, so a difference could be negative. */
const rest = (whole: number, part: number): number => Math.max(0, whole - part);

export function revokedHostIds({ hosts }: TaskServices): Promise<string[]> {
  return hosts.collection.distinct("_id", { "state.admission": "revoked" });
}

/** The usual states are what remains of the total, since counting them in a pool would read every host there. */
async function countHosts({ hosts }: TaskServices, viewer: Viewer): Promise<FleetStatus["hosts"]> {
  const inState = (state: HostState): Promise<number> => countVisible(hosts, viewer, { "state.admission": state });
  const [all, absent, offline, pending, draining, revoked] = await Promise.all([
    hosts.collection.countDocuments(allVisibleTo(viewer)),
    countVisible(hosts, viewer, { "state.presence": "offline" }),
    countVisible(hosts, viewer, OFFLINE_HOSTS),
    inState("pending"),
    inState("draining"),
    inState("revoked"),
  ]);
  const active = rest(all, pending + draining + revoked);
  return {
    total: pending + active + draining,
    online: rest(all, absent),
    offline,
    states: { pending, active, draining, revoked },
  };
}

/** Likewise, most devices are enrolled and attached, so the few others are counted and subtracted. */
async function countDevices(services: TaskServices, viewer: Viewer): Promise<FleetStatus["devices"]> {
  const { devices } = services;
  const revoked = await revokedHostIds(services);
  const $or: Document[] = [
    { "state.admission": "quarantined" },
    { "state.admission": "retired" },
    { host_id: { $in: revoked } },
  ];
  const _id = {
    admission: "$state.admission",
    attached: { $ne: ["$state.presence", "offline"] },
    revoked: { $in: ["$host_id", revoked] },
  };
  const [all, absent, others] = await Promise.all([
    devices.collection.countDocuments(allVisibleTo(viewer)),
    countVisible(devices, viewer, { "state.presence": "offline" }),
    devices.collection
      .aggregate<{ _id: { admission: string; attached: boolean; revoked: boolean }; count: number }>([
        { $match: { $and: [{ $or }, ...visibleTo(viewer)] } },
        { $group: { _id, count: { $sum: 1 } } },
      ])
      .toArray(),
  ]);
  const sum = (fits: (group: (typeof others)[number]["_id"]) => boolean): number =>
    others.reduce((total, group) => total + (fits(group._id) ? group.count : 0), 0);
  const isQuarantined: Parameters<typeof sum>[0] = ({ admission, revoked }) => admission === "quarantined" && !revoked;
  const ready = rest(all, absent + sum((group) => group.attached));
  const offline = rest(
    absent,
    sum((group) => !group.attached),
  );
  const quarantined = sum(isQuarantined);
  return {
    total: ready + offline + quarantined,
    online: ready + sum((group) => isQuarantined(group) && group.attached),
    offline,
    states: { enrolled: ready + offline, quarantined, retired: sum(({ admission }) => admission === "retired") },
  };
}

async function countTasks({ tasks }: TaskServices, viewer: Viewer): Promise<FleetStatus["tasks"]> {
  const states = Object.fromEntries(taskState.options.map((state) => [state, 0])) as Record<TaskState, number>;
  const recent = tasks.store.collection.aggregate<{ _id: TaskState; count: number }>([
    ...visibleTo(viewer).map(($match) => ({ $match })),
    { $sort: { _id: -1 } },
    { $limit: RECENT_TASKS },
    { $group: { _id: "$state", count: { $sum: 1 } } },
  ]);
  for (const { _id: state, count } of await recent.toArray()) if (isFinal(state)) states[state] = count;
  for (const task of tasks.values()) if (!isFinal(task.state) && canSee(viewer, task)) states[shownState(task.state)]++;
  if (tasks.deferredKeys.length > 0)
    states.queued = await countVisible(tasks.store, viewer, { $and: [OPEN, { state: "queued" }] });
  return { states };
}

export async function countFleet(services: TaskServices, viewer: Viewer): Promise<Omit<FleetStatus, "attention">> {
  const [hosts, devices, tasks] = await Promise.all([
    countHosts(services, viewer),
    countDevices(services, viewer),
    countTasks(services, viewer),
  ]);
  return { hosts, devices, tasks };
}
