import type { AuditEntry } from "../../schemas/entities/access.ts";
import type { TimelineEntry } from "../../schemas/entities/monitoring.ts";
import { failureCauses } from "../../schemas/entities/work-constants.ts";
import type { Audit } from "../access/audit.ts";
import type { DeviceRecord } from "../model/device.ts";
import type { HostRecord } from "../model/host.ts";
import { canSee, type Operator, visibleTo } from "../model/operator.ts";
import { stopOrderOf } from "../model/reservation-changes.ts";
import { type AttemptRecord, isReservation, type WorkRecord } from "../model/work.ts";
import type { Entity } from "../storage/entity.ts";
import type { TaskServices } from "../tasks/index.ts";

const RELATED = 25;
const DEVICES = 100;
/** Of the operators' actions that an entity no longer has itself, this many of the first and of the last are shown. */
const ACTIONS = 50;
const TIMELINE_ENTRIES = 200;
/** The same change to several devices of a host within this time is one entry. */
const TOGETHER_MS = 2000;

export interface TimelineServices extends TaskServices {
  audit: Audit;
}

const byTime = (one: TimelineEntry, other: TimelineEntry): number => Date.parse(one.at) - Date.parse(other.at);

/** An entry that shows no move of a state machine. */
function note(subject: string, at: string, event: string, cause: string, by = "server"): TimelineEntry {
  return { subject, at, event, from: null, to: "", cause, by };
}

function historyOf({ _id: subject, history }: Entity): TimelineEntry[] {
  return history.map((entry) => ({ ...entry, subject }));
}

/** Why an attempt ended, and who ended it. The host only reports an end that was ordered. */
function endingOf(task: WorkRecord, { outcome, cause, host_id }: AttemptRecord): Pick<TimelineEntry, "cause" | "by"> {
  const planned = isReservation(task) && task.hold_ended;
  const order = (planned || cause === "cancelled" || cause === "client_gone") && stopOrderOf(task);
  if (!order)
    return {
      cause: cause ? failureCauses[cause] : "The action succeeded.",
      by: outcome === "lost" ? "server" : host_id,
    };
  const byAnother = order.cause === failureCauses.cancelled && order.by !== task.submitter && order.by !== "server";
  return { cause: isReservation(task) && byAnother ? "It was taken back." : order.cause, by: order.by };
}

/** The start and end of each of a task's leases on this host or device. */
function leasesOf(task: WorkRecord, id: string): TimelineEntry[] {
  const { _id: subject, action, attempts, submitter } = task;
  return attempts
    .filter(({ host_id, device_id }) => host_id === id || device_id === id)
    .flatMap((attempt) => {
      const { started_at, ended_at, outcome, device_id } = attempt;
      const start = { subject, at: started_at.toISOString(), event: "lease", from: "offered", to: "running" };
      const entries = [{ ...start, cause: `${action} on ${device_id}`, by: submitter }];
      if (!ended_at || !outcome) return entries;
      const end = { subject, at: ended_at.toISOString(), event: "end_lease", from: "running", to: outcome };
      return [...entries, { ...end, ...endingOf(task, attempt) }];
    });
}

/** An entity keeps only its recent history. What came before that is filled in from its creation and the audit log. */
export async function wholeHistory({ audit }: TimelineServices, entity: Entity): Promise<TimelineEntry[]> {
  const { _id: id, history, created_at } = entity;
  const oldest = history[0];
  if (!oldest || oldest.from === null) return historyOf(entity);
  const { first, last } = await audit.actionsOn(id, new Date(oldest.at), ACTIONS);
  const later = last.filter(({ audit_id }) => !first.some((action) => action.audit_id === audit_id));
  const actions = [...first, ...later].map(({ at, by, operation, details }: AuditEntry) =>
    note(id, at, operation.split("/")[1] as string, String(details.reason ?? "an operator asked"), by),
  );
  // An action is audited just before it is done, so the last may be the one that the history begins with.
  if (actions.at(-1)?.by === oldest.by) actions.pop();
  if (later.length === ACTIONS) {
    const gap = note(
      id,
      (later[0] as AuditEntry).at,
      "gap",
      "More actions may be missing here. The audit log has all.",
    );
    actions.splice(ACTIONS, 0, gap);
  }
  return [
    note(id, created_at.toISOString(), "create", "its first record"),
    ...actions,
    note(id, oldest.at, "gap", "Before this, only operators' actions are kept."),
    ...historyOf(entity),
  ];
}

/** The devices that this one has replaced, and those that they had. */
async function predecessorsOf(
  { devices }: TimelineServices,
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

/** Joins the entries of one change to several devices, such as the loss of their host. */
function grouped(entries: TimelineEntry[]): TimelineEntry[] {
  const open = new Map<string, TimelineEntry>();
  return entries.sort(byTime).filter((entry) => {
    const { event, to, cause, by, subject } = entry;
    const key = JSON.stringify([event, to, cause, by]);
    const group = open.get(key);
    if (!group || byTime(entry, group) > TOGETHER_MS || group.subject === subject || group.others?.includes(subject)) {
      open.set(key, entry);
      return true;
    }
    group.others = [...(group.others ?? []), subject];
    return false;
  });
}

/** An entity's own entries all stay; those of its devices or predecessors and its tasks fill the rest, newest first. */
export async function timelineOf(
  services: TimelineServices,
  entity: HostRecord | DeviceRecord,
  operator: Operator,
): Promise<TimelineEntry[]> {
  const isDevice = "host_id" in entity;
  const predecessors = isDevice ? await predecessorsOf(services, entity, operator) : [];
  const ids = [entity, ...predecessors].map(({ _id }) => _id);
  const [own, tasks, devices] = await Promise.all([
    wholeHistory(services, entity),
    services.tasks.store.page(
      [{ [isDevice ? "attempts.device_id" : "attempts.host_id"]: { $in: ids } }, ...visibleTo(operator)],
      { limit: RELATED, newestFirst: true },
    ),
    isDevice ? undefined : services.devices.page([{ host_id: entity._id }, ...visibleTo(operator)], { limit: DEVICES }),
  ]);
  const leases = tasks.items.flatMap((task) => ids.flatMap((id) => leasesOf(task, id))).sort(byTime);
  const others = devices?.items ?? predecessors;
  const related = [...leases, ...grouped(others.flatMap(historyOf))].sort(byTime);
  const shown = related.slice(own.length + 1 - TIMELINE_ENTRIES);
  // The times before which each source of entries is incomplete.
  const cuts = [
    shown.length < related.length && shown[0]?.at,
    tasks.cursor && leases[0]?.at,
    devices?.cursor && shown.at(-1)?.at,
    ...others.map(({ history: [oldest] }) => oldest?.from && oldest.at),
  ];
  const cut = cuts
    .filter((at) => typeof at === "string")
    .sort()
    .at(-1);
  const missing = `Before this, some entries of its tasks or ${isDevice ? "predecessors" : "devices"} are left out.`;
  return [...own, ...(cut ? [note(entity._id, cut, "gap", missing)] : []), ...shown].sort(byTime);
}
