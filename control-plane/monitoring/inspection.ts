import type { Inspection, TimelineEntry } from "../../schemas/entities/monitoring.ts";
import { failureCauses } from "../../schemas/entities/task.ts";
import { MusterError } from "../../schemas/errors.ts";
import type { Audit } from "../access/audit.ts";
import type { Keys } from "../access/keys.ts";
import type { Tokens } from "../access/tokens.ts";
import { resolveDevice } from "../devices/operations.ts";
import { type DeviceRecord, deviceView } from "../model/device.ts";
import { deviceLifecycle } from "../model/device-machine.ts";
import { type HostRecord, hostView } from "../model/host.ts";
import { hostLifecycle } from "../model/host-machine.ts";
import { canSee, type Operator, visibleTo } from "../model/operator.ts";
import { resolveHost } from "../model/search.ts";
import { taskLifecycle } from "../model/task-machine.ts";
import { isGroup, isReservation, lockOf, type WorkRecord } from "../model/work.ts";
import { lifecycleOf } from "../model/work-changes.ts";
import { describeUnreported } from "../scheduling/waiting-reasons.ts";
import type { Entity } from "../storage/entity.ts";
import type { TaskServices } from "../tasks/index.ts";
import { describeTask, resolveTask } from "../tasks/operations.ts";
import { diagnoseDevice, diagnoseHost, diagnoseTask } from "./diagnosis.ts";
import type { FleetViews } from "./fleet-views.ts";

const RELATED = 25;
const TIMELINE_ENTRIES = 200;
const DEVICE_ID = /\bd_\w{16}\b/;

export interface InspectionServices extends TaskServices {
  keys: Keys;
  audit: Audit;
  tokens: Tokens;
  fleetViews?: FleetViews;
}

type Findings = Omit<Inspection, "names">;

function historyOf({ _id: subject, history }: Entity): TimelineEntry[] {
  return history.map((entry) => ({ ...entry, subject }));
}

/** The start and end of each of a task's leases on this host or device. */
function leasesOf({ _id: subject, action, attempts, submitter }: WorkRecord, id: string): TimelineEntry[] {
  return attempts
    .filter(({ host_id, device_id }) => host_id === id || device_id === id)
    .flatMap(({ started_at, ended_at, outcome, cause, device_id, host_id }) => {
      const start = { subject, at: started_at.toISOString(), event: "lease", from: "offered", to: "running" };
      const entries = [{ ...start, cause: `${action} on ${device_id}`, by: submitter }];
      if (!ended_at || !outcome) return entries;
      const end = { subject, at: ended_at.toISOString(), event: "end_lease", from: "running", to: outcome };
      const by = outcome === "lost" ? "server" : host_id;
      return [...entries, { ...end, cause: cause ? failureCauses[cause] : "The action succeeded.", by }];
    });
}

/** An entity keeps only its recent history. What came before that is filled in from its creation and the audit log. */
async function wholeHistory({ audit }: InspectionServices, entity: Entity): Promise<TimelineEntry[]> {
  const { _id: subject, history, created_at } = entity;
  const oldest = history[0];
  if (!oldest || oldest.from === null) return historyOf(entity);
  const { items } = await audit.list({ target: subject, limit: RELATED });
  const unmoved = { subject, from: null, to: "" };
  const earlier = items
    .filter(({ at, outcome, operation }) => outcome === "ok" && operation !== "tasks/submit" && at < oldest.at)
    .map(({ at, by, operation }) => ({
      ...unmoved,
      at,
      by,
      event: operation.split("/")[1] as string,
      cause: "an operator asked",
    }));
  const creation = {
    ...unmoved,
    at: created_at.toISOString(),
    event: "create",
    cause: "its first record",
    by: "server",
  };
  return [creation, ...earlier, ...historyOf(entity)];
}

/** The devices that this one has replaced, and those that they had. */
async function predecessorsOf(
  { devices }: InspectionServices,
  device: DeviceRecord,
  operator: Operator,
): Promise<DeviceRecord[]> {
  const found = new Map([[device._id, device]]);
  for (const { replaces = [] } of found.values()) {
    const unseen = replaces.filter((id) => !found.has(id) && found.size < RELATED);
    for (const old of await Promise.all(unseen.map((id) => devices.find(id))))
      if (old && canSee(operator, old)) found.set(old._id, old);
  }
  return [...found.values()].slice(1);
}

/** An entity's own entries all stay; those of its devices or predecessors and its tasks fill the rest, newest first. */
async function timelineOf(
  services: InspectionServices,
  entity: HostRecord | DeviceRecord,
  operator: Operator,
): Promise<TimelineEntry[]> {
  const isDevice = "host_id" in entity;
  const paging = { limit: RELATED, newestFirst: true };
  const predecessors = isDevice ? await predecessorsOf(services, entity, operator) : [];
  const ids = [entity, ...predecessors].map(({ _id }) => _id);
  const [own, tasks, devices] = await Promise.all([
    wholeHistory(services, entity),
    services.tasks.store.page(
      [{ [isDevice ? "attempts.device_id" : "attempts.host_id"]: { $in: ids } }, ...visibleTo(operator)],
      paging,
    ),
    isDevice
      ? undefined
      : services.devices.page([{ host_id: entity._id }, ...visibleTo(operator)], { limit: 4 * RELATED }),
  ]);
  const byTime = (one: TimelineEntry, other: TimelineEntry): number => Date.parse(one.at) - Date.parse(other.at);
  const related = [
    ...tasks.items.flatMap((task) => ids.flatMap((id) => leasesOf(task, id))),
    ...(devices?.items ?? predecessors).flatMap(historyOf),
  ];
  return [...own, ...related.sort(byTime).slice(own.length - TIMELINE_ENTRIES)].sort(byTime);
}

async function inspectHost(services: InspectionServices, host: HostRecord, operator: Operator): Promise<Findings> {
  return {
    kind: "host",
    machine: "host",
    id: host._id,
    host: hostView(host),
    ...hostLifecycle.describe(host.state),
    diagnosis: diagnoseHost(host),
    timeline: await timelineOf(services, host, operator),
  };
}

async function inspectDevice(
  services: InspectionServices,
  device: DeviceRecord,
  operator: Operator,
): Promise<Findings> {
  const [host, timeline] = await Promise.all([
    services.hosts.get(device.host_id),
    timelineOf(services, device, operator),
  ]);
  const holder = services.tasks.holderOf(device._id);
  const heldBy =
    holder && canSee(operator, holder)
      ? (describeUnreported(holder) ?? `It is held by ${holder._id} (${holder.action}, from ${holder.submitter}).`)
      : holder && "It is held by a task.";
  const inner = holder && canSee(operator, holder) && services.tasks.holderOf(lockOf(device._id, holder._id));
  const lostInside = inner && describeUnreported(inner);
  const diagnosis = diagnoseDevice(device, host, lostInside ? `${heldBy} ${lostInside}` : heldBy);
  return {
    kind: "device",
    machine: "device",
    id: device._id,
    device: deviceView(device),
    ...deviceLifecycle.describe(device.state),
    diagnosis,
    timeline,
  };
}

async function inspectTask(services: InspectionServices, record: WorkRecord, operator: Operator): Promise<Findings> {
  const [task, host, timeline] = await Promise.all([
    describeTask(services, record, operator),
    record.lease && services.hosts.find(record.lease.host_id),
    wholeHistory(services, record),
  ]);
  return {
    kind: "task",
    id: record._id,
    task,
    ...(isReservation(record)
      ? { machine: isGroup(record) ? "group" : "reservation", ...lifecycleOf(record).describe(record.state) }
      : { machine: "task", ...taskLifecycle.describe(record.state) }),
    diagnosis: diagnoseTask(task, host),
    timeline,
  };
}

async function namesIn(
  { keys, hosts, devices }: InspectionServices,
  timeline: TimelineEntry[],
  operator: Operator,
): Promise<Inspection["names"]> {
  async function nameOf(id: string): Promise<string | undefined> {
    if (id.startsWith("k_")) return (await keys.find(id))?.name;
    const found = id.startsWith("h_") ? await hosts.find(id) : id.startsWith("d_") && (await devices.find(id));
    return found && canSee(operator, found) ? found.name : undefined;
  }
  const ids = [
    ...new Set(timeline.flatMap(({ subject, by, cause }) => [subject, by, ...(DEVICE_ID.exec(cause) ?? [])])),
  ];
  const names = await Promise.all(ids.map(nameOf));
  return Object.fromEntries(ids.flatMap((id, index) => (names[index] === undefined ? [] : [[id, names[index]]])));
}

async function findAndInspect(services: InspectionServices, reference: string, operator: Operator): Promise<Findings> {
  const { hosts, devices, tasks } = services;
  const [host, device, task] = await Promise.allSettled([
    resolveHost(hosts, reference, operator),
    resolveDevice(hosts, devices, reference, operator),
    resolveTask(tasks, reference, operator),
  ]);
  const found = [host, device, task].flatMap((outcome) => (outcome.status === "fulfilled" ? [outcome.value._id] : []));
  const refusals = [host, device, task].flatMap((outcome) => (outcome.status === "rejected" ? [outcome.reason] : []));
  const trouble = refusals.find((error) => !(error instanceof MusterError && error.code === "not_found"));
  if (!found.includes(reference)) {
    if (trouble) throw trouble;
    if (found.length > 1) throw new MusterError("conflict", `"${reference}" fits ${found.join(" and ")}. Give an id.`);
  }
  const id = found.includes(reference) ? reference : found[0];
  if (host.status === "fulfilled" && host.value._id === id) return inspectHost(services, host.value, operator);
  if (device.status === "fulfilled" && device.value._id === id) return inspectDevice(services, device.value, operator);
  if (task.status === "fulfilled") return inspectTask(services, task.value, operator);
  throw new MusterError(
    "not_found",
    `No host, device or task is known as "${reference}". A pending host goes by its id.`,
  );
}

export async function inspect(
  services: InspectionServices,
  reference: string,
  operator: Operator,
): Promise<Inspection> {
  const findings = await findAndInspect(services, reference, operator);
  return { ...findings, names: await namesIn(services, findings.timeline, operator) };
}
