import { hostname } from "node:os";
import type { Collection, Document } from "mongodb";
import { hostState } from "../../schemas/entities/fleet.ts";
import { describeHostProblem } from "../../schemas/entities/host-problem.ts";
import type { Concern, FleetStatus } from "../../schemas/entities/monitoring.ts";
import { isFinal, type TaskState, taskState } from "../../schemas/entities/task.ts";
import { ATTACHED } from "../model/device.ts";
import { flappingSince } from "../model/device-changes.ts";
import { HAS_PROBLEMS, type HostRecord, problemsOf } from "../model/host.ts";
import { canSee, type Viewer, visibleTo } from "../model/operator.ts";
import { OPEN, shownState, unreportedAttempt } from "../model/work.ts";
import { describeUnreported } from "../scheduling/waiting-reasons.ts";
import type { DiskSpace } from "../storage/disk-space.ts";
import type { Entity } from "../storage/entity.ts";
import type { EntityStore } from "../storage/entity-store.ts";
import type { TaskServices } from "../tasks/index.ts";
import { describeConflict } from "./diagnosis.ts";
import { movedDevices } from "./moved.ts";
import { unservable } from "./unservable.ts";

const EXAMPLES = 5;
const RECENT_TASKS = 1000;

export interface StatusServices extends TaskServices {
  diskSpace: DiskSpace;
  serverId: string;
}

const TROUBLED = { ...HAS_PROBLEMS, "state.admission": { $ne: "revoked" } };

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
  if (tasks.deferredKeys.length > 0)
    states.queued = await count(tasks.store, viewer, { $and: [OPEN, { state: "queued" }] });
  return { states };
}

export function countTroubledHosts({ hosts }: TaskServices, viewer: Viewer): Promise<number> {
  return count(hosts, viewer, TROUBLED);
}

export async function countFleet(services: TaskServices, viewer: Viewer): Promise<Omit<FleetStatus, "attention">> {
  const [hosts, devices, tasks] = await Promise.all([
    countHosts(services, viewer),
    countDevices(services, viewer),
    countTasks(services, viewer),
  ]);
  return { hosts, devices, tasks };
}

async function diskShortage({ diskSpace, serverId }: StatusServices): Promise<Concern> {
  const shortage = await diskSpace.shortage();
  const examples = shortage ? [{ id: serverId, name: hostname(), detail: shortage.message }] : [];
  return { concern: "disk_space", kind: "server", count: examples.length, examples };
}

/** Queued tasks that do not fit in this server's memory, and so wait until others have ended. */
async function deferred({ tasks }: TaskServices, viewer: Viewer): Promise<Concern> {
  const found: Concern = { concern: "deferred", kind: "task", count: 0, examples: [] };
  if (tasks.deferredKeys.length === 0) return found;
  const loaded = new Map<string, number>();
  for (const task of tasks.values()) {
    if (task.state === "queued" && canSee(viewer, task))
      loaded.set(task.submitter, (loaded.get(task.submitter) ?? 0) + 1);
  }
  const stored = tasks.store.collection.aggregate<{ _id: string; count: number; id: string }>([
    { $match: { $and: [OPEN, { state: "queued", submitter: { $in: tasks.deferredKeys } }, ...visibleTo(viewer)] } },
    { $group: { _id: "$submitter", count: { $sum: 1 }, id: { $max: "$_id" } } },
    { $sort: { count: -1 } },
  ]);
  for await (const { _id: keyId, count, id } of stored) {
    const excess = count - (loaded.get(keyId) ?? 0);
    if (excess <= 0) continue;
    found.count += excess;
    const detail = `They wait until others have ended. Raise the server's heap, or: \`muster tasks cancel --key ${keyId}\`.`;
    if (found.examples.length < EXAMPLES) found.examples.push({ id, name: `${excess} of the key ${keyId}`, detail });
  }
  return found;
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

export async function fleetStatus(services: StatusServices, viewer: Viewer): Promise<FleetStatus> {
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
    diskShortage(services),
    concern("host_problems", "host", hosts, TROUBLED, (host) => problemsOf(host).map(describeHostProblem).join(" ")),
    concern("pending_hosts", "host", hosts, pending, describePending),
    concern("conflicts", "host", hosts, conflicted, describeConflict),
    movedDevices(services, viewer, EXAMPLES),
    concern("quarantined", "device", devices, quarantined, (device) => device.quarantine?.reason ?? ""),
    concern("faults", "device", devices, faulty, (device) => device.fault ?? ""),
    concern("flapping", "device", devices, flapping, () => "It keeps dropping off and coming back."),
    occupied(services, viewer),
    unservable(services, viewer, EXAMPLES),
    deferred(services, viewer),
  ]);
  return { ...counts, attention: concerns.filter(({ count }) => count > 0) };
}
