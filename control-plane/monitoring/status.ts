import type { Collection, Document } from "mongodb";
import { hostState } from "../../schemas/entities/fleet.ts";
import { describeHostProblem } from "../../schemas/entities/host-problem.ts";
import type { Concern, FleetStatus } from "../../schemas/entities/monitoring.ts";
import { isFinal, type TaskState, taskState } from "../../schemas/entities/task.ts";
import { ATTACHED } from "../model/device.ts";
import { flappingSince } from "../model/device-changes.ts";
import { HAS_PROBLEMS, type HostRecord, problemsOf } from "../model/host.ts";
import { canSee, type Viewer, visibleTo } from "../model/operator.ts";
import { shownState, unreportedAttempt, type WorkRecord } from "../model/work.ts";
import { describeUnreported, explainWaiting } from "../scheduling/waiting-reasons.ts";
import type { Entity } from "../storage/entity.ts";
import type { EntityStore } from "../storage/entity-store.ts";
import type { TaskServices } from "../tasks/index.ts";
import { describeConflict } from "./diagnosis.ts";

const EXAMPLES = 5;
const RECENT_TASKS = 1000;
/** Only the queue's largest groups are checked, so that a status stays quick however many there are. */
const GROUPS_CHECKED = 200;

export const TROUBLED = { ...HAS_PROBLEMS, "state.admission": { $ne: "revoked" } };

function count({ collection }: { collection: unknown }, viewer: Viewer, condition: Document): Promise<number> {
  return (collection as Collection).countDocuments({ $and: [condition, ...visibleTo(viewer)] });
}

async function countHosts({ hosts }: TaskServices, viewer: Viewer): Promise<FleetStatus["hosts"]> {
  const [online, ...counts] = await Promise.all([
    count(hosts, viewer, { "state.presence": "online" }),
    ...hostState.options.map((state) => count(hosts, viewer, { "state.admission": state })),
  ]);
  const states = Object.fromEntries(hostState.options.map((state, index) => [state, counts[index]]));
  return { online, states: states as FleetStatus["hosts"]["states"] };
}

async function countDevices({ devices }: TaskServices, viewer: Viewer): Promise<FleetStatus["devices"]> {
  const [online, offline, quarantined, retired] = await Promise.all([
    count(devices, viewer, ATTACHED),
    count(devices, viewer, { "state.presence": "offline" }),
    count(devices, viewer, { "state.admission": "quarantined" }),
    count(devices, viewer, { "state.admission": "retired" }),
  ]);
  return { online, states: { enrolled: Math.max(0, online + offline - quarantined - retired), quarantined, retired } };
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

async function unservable({ scheduler, tasks, hosts, devices }: TaskServices, viewer: Viewer): Promise<Concern> {
  const groups = [...scheduler.queue.heads()]
    .map(({ id, size }) => ({ task: tasks.cached(id) as WorkRecord, size }))
    .filter(({ task }) => canSee(viewer, task))
    .sort((one, other) => other.size - one.size)
    .slice(0, GROUPS_CHECKED);
  const explained = await Promise.all(
    groups.map(async (group) => ({ ...group, waiting: await explainWaiting(hosts, devices, group.task) })),
  );
  const stuck = explained.filter(({ waiting }) => waiting.reason !== "busy");
  const examples = stuck.slice(0, EXAMPLES).map(({ task, waiting }) => ({
    id: task._id,
    name: `${task.action} on ${task.device_id ?? task.selector}`,
    detail: waiting.message,
  }));
  return { concern: "unservable", kind: "task", count: stuck.reduce((sum, { size }) => sum + size, 0), examples };
}

/** Devices that wait for a lost task to end. On a host that is offline they could take no work anyway. */
async function occupied({ tasks, hosts, devices }: TaskServices, viewer: Viewer): Promise<Concern> {
  const found = await Promise.all(
    [...tasks.holders()].map(async (task) => {
      const attempt = canSee(viewer, task) && unreportedAttempt(task);
      if (!attempt) return [];
      const [host, device] = await Promise.all([hosts.get(attempt.host_id), devices.get(attempt.device_id)]);
      if (host.state.presence === "offline" || !canSee(viewer, device)) return [];
      return { id: device._id, name: device.name, detail: describeUnreported(task) as string };
    }),
  );
  const examples = found.flat();
  return { concern: "occupied", kind: "device", count: examples.length, examples: examples.slice(0, EXAMPLES) };
}

function describePending({ address, hardware_serial }: HostRecord): string {
  return `From ${address}, with ${hardware_serial ? `the serial ${hardware_serial}` : "no serial"}.`;
}

export async function fleetStatus(services: TaskServices, viewer: Viewer): Promise<FleetStatus> {
  async function concern<Doc extends Entity & { name: string }>(
    name: Concern["concern"],
    kind: Concern["kind"],
    store: EntityStore<Doc>,
    condition: Document,
    detail: (doc: Doc) => string,
  ): Promise<Concern> {
    const filter: object = { $and: [condition, ...visibleTo(viewer)] };
    const docs = (await store.collection.find(filter, { limit: EXAMPLES }).toArray()) as Doc[];
    const examples = docs.map((doc) => ({ id: doc._id, name: doc.name, detail: detail(doc) }));
    const total = docs.length < EXAMPLES ? docs.length : await count(store, viewer, condition);
    return { concern: name, kind, count: total, examples };
  }

  const { hosts, devices } = services;
  const pending = { "state.admission": "pending" };
  const conflicted = { conflict: { $exists: true }, "state.admission": { $ne: "revoked" } };
  const quarantined = { "state.admission": "quarantined" };
  const faulty = { "state.presence": "faulty", "state.admission": { $ne: "retired" } };
  const flapping = { flapped_at: { $gt: flappingSince() } };
  const [counts, ...concerns] = await Promise.all([
    countFleet(services, viewer),
    concern("host_problems", "host", hosts, TROUBLED, (host) => problemsOf(host).map(describeHostProblem).join(" ")),
    concern("pending_hosts", "host", hosts, pending, describePending),
    concern("conflicts", "host", hosts, conflicted, describeConflict),
    concern("quarantined", "device", devices, quarantined, (device) => device.quarantine?.reason ?? ""),
    concern("faults", "device", devices, faulty, (device) => device.fault ?? ""),
    concern("flapping", "device", devices, flapping, () => "It keeps dropping off and coming back."),
    occupied(services, viewer),
    unservable(services, viewer),
  ]);
  return { ...counts, attention: concerns.filter(({ count }) => count > 0) };
}
