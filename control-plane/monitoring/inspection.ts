import type { Inspection } from "../../schemas/entities/monitoring.ts";
import { MusterError } from "../../schemas/errors.ts";
import type { Keys } from "../access/keys.ts";
import type { Tokens } from "../access/tokens.ts";
import { resolveDevice } from "../devices/operations.ts";
import type { DeviceRecord } from "../model/device.ts";
import { deviceLifecycle } from "../model/device-machine.ts";
import type { HostRecord } from "../model/host.ts";
import { hostLifecycle } from "../model/host-machine.ts";
import { canSee, type Operator } from "../model/operator.ts";
import { resolveHost } from "../model/search.ts";
import { taskLifecycle } from "../model/task-machine.ts";
import { isGroup, isReservation, lockOf, type WorkRecord } from "../model/work.ts";
import { lifecycleOf } from "../model/work-changes.ts";
import { ReservationViews } from "../reservations/views.ts";
import { describeUnreported } from "../scheduling/waiting-reasons.ts";
import { describeTask, resolveTask } from "../tasks/operations.ts";
import { diagnoseDevice, diagnoseHost, diagnoseTask } from "./diagnosis.ts";
import type { FleetViews } from "./fleet-views.ts";
import { describeSuspicion } from "./suspects.ts";
import { type TimelineServices, timelineOf, wholeHistory } from "./timeline.ts";

const NAMED_ID = /\b[dk]_\w{16}\b/g;

export interface InspectionServices extends TimelineServices {
  keys: Keys;
  tokens: Tokens;
  fleetViews: FleetViews;
}

type Findings = Omit<Inspection, "names">;

async function inspectHost(services: InspectionServices, host: HostRecord, operator: Operator): Promise<Findings> {
  return {
    kind: "host",
    machine: "host",
    id: host._id,
    host: await services.fleetViews.host(host),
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
  const [view, host, timeline] = await Promise.all([
    services.fleetViews.device(device, operator),
    services.hosts.get(device.host_id),
    timelineOf(services, device, operator),
  ]);
  const holder = services.tasks.holderOf(device._id);
  const until = view.holder?.until ? ` until ${view.holder.until}` : "";
  const heldBy =
    holder && canSee(operator, holder)
      ? (describeUnreported(holder) ??
        `It is held by ${holder._id} (${holder.action}, from ${holder.submitter})${until}.`)
      : holder && `It is held by a ${isReservation(holder) ? "reservation" : "task"}.`;
  const inner = holder && canSee(operator, holder) && services.tasks.holderOf(lockOf(device._id, holder._id));
  const lostInside = inner && describeUnreported(inner);
  const diagnosis = diagnoseDevice(device, host, lostInside ? `${heldBy} ${lostInside}` : heldBy);
  const suspicion = device.state.admission === "enrolled" && !device.removed && describeSuspicion(services, device._id);
  const { states, accepts } = deviceLifecycle.describe(device.state);
  return {
    kind: "device",
    machine: "device",
    id: device._id,
    device: view,
    states,
    // A release also clears a suspicion, which is no state of the machine.
    accepts: suspicion ? [...accepts, "release"] : accepts,
    diagnosis: suspicion ? [...diagnosis, suspicion] : diagnosis,
    timeline,
  };
}

async function inspectTask(services: InspectionServices, record: WorkRecord, operator: Operator): Promise<Findings> {
  const [task, host, device, timeline] = await Promise.all([
    describeTask({ ...services, reservations: new ReservationViews(services, services.keys) }, record, operator),
    record.lease && services.hosts.find(record.lease.host_id),
    record.lease && services.devices.find(record.lease.device_id),
    wholeHistory(services, record),
  ]);
  return {
    kind: "task",
    id: record._id,
    task,
    ...(isReservation(record)
      ? { machine: isGroup(record) ? "group" : "reservation", ...lifecycleOf(record).describe(record.state) }
      : { machine: "task", ...taskLifecycle.describe(record.state) }),
    diagnosis: diagnoseTask(task, host, device && canSee(operator, device) ? device : undefined),
    timeline,
  };
}

async function namesIn(
  { keys, hosts, devices }: InspectionServices,
  { timeline, diagnosis, device }: Findings,
  operator: Operator,
): Promise<Inspection["names"]> {
  async function nameOf(id: string): Promise<string | undefined> {
    if (id.startsWith("k_")) return (await keys.find(id))?.name;
    const found = id.startsWith("h_") ? await hosts.find(id) : id.startsWith("d_") && (await devices.find(id));
    return found && canSee(operator, found) ? found.name : undefined;
  }
  const texts = [...diagnosis, ...timeline.map(({ cause }) => cause)];
  const ids = [
    ...new Set([
      ...timeline.flatMap(({ subject, others = [], by }) => [subject, ...others, by]),
      ...texts.flatMap((text) => text.match(NAMED_ID) ?? []),
      ...(device ? [device.host_id] : []),
    ]),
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
  return { ...findings, names: await namesIn(services, findings, operator) };
}
