import type { Document } from "mongodb";
import { hostState } from "../../schemas/entities/fleet.ts";
import type { FleetStatus } from "../../schemas/entities/monitoring.ts";
import { isFinal, type TaskState, taskState } from "../../schemas/entities/task.ts";
import { ATTACHED } from "../model/device.ts";
import { canSee, type Viewer, visibleTo } from "../model/operator.ts";
import { OPEN, shownState } from "../model/work.ts";
import type { TaskServices } from "../tasks/index.ts";
import { countVisible } from "./concerns.ts";

const RECENT_TASKS = 1000;

export const OFFLINE_HOSTS = { "state.presence": "offline", "state.admission": "active" };

export function revokedHostIds({ hosts }: TaskServices): Promise<string[]> {
  return hosts.collection.distinct("_id", { "state.admission": "revoked" });
}

async function countHosts({ hosts }: TaskServices, viewer: Viewer): Promise<FleetStatus["hosts"]> {
  const [online, offline, ...counts] = await Promise.all([
    countVisible(hosts, viewer, { "state.presence": "online" }),
    countVisible(hosts, viewer, OFFLINE_HOSTS),
    ...hostState.options.map((state) => countVisible(hosts, viewer, { "state.admission": state })),
  ]);
  const states = Object.fromEntries(
    hostState.options.map((state, index) => [state, counts[index]]),
  ) as FleetStatus["hosts"]["states"];
  return { total: states.pending + states.active + states.draining, online, offline, states };
}

/** Most devices are enrolled, so they are counted by presence, which an index answers, and the few others subtracted. */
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
  const [attached, absent, others] = await Promise.all([
    countVisible(devices, viewer, ATTACHED),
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
  // The counts are not of one moment, so a difference could be negative.
  const ready = Math.max(0, attached - sum((group) => group.attached));
  const offline = Math.max(0, absent - sum((group) => !group.attached));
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
