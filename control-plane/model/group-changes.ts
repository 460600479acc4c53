// A group reserves several devices. One write locks them all and fixes its members' ids. Every later step is decided
// from what is stored, so any server can take it, and can take it again.
import { failureCauses, isFinal } from "../../schemas/entities/work-constants.ts";
import { limits } from "../../schemas/limits.ts";
import { newOrderedId } from "../storage/ids.ts";
import type { DeviceRecord } from "./device.ts";
import { mergeLabels } from "./labels.ts";
import { historyNote } from "./lifecycle.ts";
import { endHold, grant } from "./reservation-changes.ts";
import { reservationLifecycle } from "./reservation-machine.ts";
import type { TaskEvent } from "./task-machine.ts";
import { type GroupRecord, isGroup, type Member, type ReservationRecord, type Role, type WorkRecord } from "./work.ts";
import { advance, andThen, fromNow, giveUpWaiting, requestStop, type WorkChange, withdraw } from "./work-changes.ts";

/** `devices` are in the order of the roles. */
export function lockDevices(group: GroupRecord, devices: Pick<DeviceRecord, "_id" | "labels">[]): WorkChange {
  const members = devices.map(({ _id, labels }, index) => ({
    role: (group.roles[index] as Role).name,
    task_id: newOrderedId("t"),
    device_id: _id,
    pool: labels.pool,
  }));
  const fields = { members, held_devices: devices.map(({ _id }) => _id) };
  return advance(group, { type: "start" }, { cause: "Every role has a free device.", by: "server" }, fields);
}

export function newMember(group: GroupRecord, { role, task_id, device_id, pool }: Member): ReservationRecord {
  const { action, priority, submitter, lease_ms, runs_command, labels, keep_console, share_logs } = group;
  const target = group.roles.find(({ name }) => name === role) as Role;
  return {
    _id: task_id,
    ...{ action, priority, submitter, lease_ms, runs_command, labels, keep_console, share_logs },
    ...reservationLifecycle.begin("submit", { cause: `role ${role} of ${group._id}`, by: submitter }),
    member_of: { group: group._id, role, device_id },
    device_id: target.device_id,
    selector: target.selector,
    tags: mergeLabels(labels, pool === undefined ? undefined : { pool }).tags,
    start_by: fromNow(limits.memberStartMs),
    attempts: [],
    queued_at: group.created_at,
    created_at: new Date(),
    revision: 1,
  };
}

/** Ends a member as its group is ending, or going back to the queue. */
export function stopMember(group: GroupRecord, member: ReservationRecord): WorkChange {
  const { state, restarting, hold_ended, holder_exit_code, stop, lost_role } = group;
  if (!restarting && state !== "ending" && !isFinal(state)) return undefined;
  if (hold_ended) return endHold(member, hold_ended, "server", holder_exit_code);
  const reason = lost_role ? `Its group lost the role ${lost_role}.` : "Its group gave its devices up.";
  return requestStop(member, stop?.cause ?? "cancelled", "server", reason);
}

/** Whether a member's group has its device for it. A backup can catch the two at different moments. */
export function isBacked(member: WorkRecord, group: WorkRecord | undefined): boolean {
  const entry = isGroup(group) && group.members?.find(({ task_id }) => task_id === member._id);
  return Boolean(entry && group.held_devices?.includes(entry.device_id));
}

const hasStopped = ({ state }: ReservationRecord): boolean => state === "ending" || isFinal(state);
const neverStarted = ({ cause }: ReservationRecord): boolean => cause === "not_started";

function loseMember(group: GroupRecord, { member_of }: ReservationRecord): WorkChange {
  const lost_role = member_of?.role;
  const stop = requestStop(group, "cancelled", "server", `It lost the role ${lost_role}.`);
  return stop && { ...stop, lost_role };
}

/** A device that its host never set up costs the group nothing but time: it keeps its place in the queue. */
function restart(group: GroupRecord, members: ReservationRecord[]): WorkChange {
  const lost = members.find(({ state }) => state === "lost");
  if (lost) return loseMember(group, lost);
  if (!group.restarting) {
    const why = { cause: "A host did not take its device's reservation up.", by: "server" };
    return { restarting: true, history: [historyNote(group.state, "restart", why)] };
  }
  if (group.held_devices) return undefined;
  const silent = members.filter(neverStarted).map(({ member_of }) => member_of?.device_id as string);
  const passed_over = [...new Set([...silent, ...(group.passed_over ?? [])])].slice(0, limits.roles);
  const queued = { ...withdraw(group, "It waits for devices again."), passed_over };
  const fresh = { ...queued, members: undefined, restarting: undefined } as WorkChange;
  return group.start_by && group.start_by <= new Date() ? andThen(group, fresh, giveUpWaiting) : fresh;
}

const EVENTS: Partial<Record<ReservationRecord["state"], TaskEvent>> = {
  succeeded: { type: "succeed" },
  failed: { type: "fail" },
  lost: { type: "lose", attemptsRemain: false },
};

/** The outcome is that of the member which was lost, or else of the worst, unless the group was cancelled. */
function conclude(group: GroupRecord, members: ReservationRecord[]): WorkChange {
  const { lost_role, hold_ended, stop, held_devices } = group;
  const worst = members.find(({ state }) => state === "failed") ?? members.find(({ state }) => state !== "succeeded");
  const decisive = lost_role
    ? members.find(({ member_of }) => member_of?.role === lost_role)
    : hold_ended && (worst ?? members[0]);
  const cause = decisive ? decisive.cause : stop?.cause;
  const why = { cause: cause ? failureCauses[cause] : "Every member has ended as planned.", by: "server" };
  const ended = advance(group, (decisive && EVENTS[decisive.state]) || { type: "stop" }, why, { cause });
  return ended && { ...ended, held_devices };
}

/** A group ends with its first member, so it has only as long as the strictest of their hosts allows. */
function timeLeftOf(members: ReservationRecord[]): number | undefined {
  const ends = members.flatMap(({ latest_end }) => latest_end?.getTime() ?? []);
  return ends.length > 0 ? Math.max(1, Math.min(...ends) - Date.now()) : undefined;
}

function step(group: GroupRecord, members: ReservationRecord[]): WorkChange {
  if (isFinal(group.state)) return undefined;
  if (group.state === "ending")
    return members.every(({ state }) => isFinal(state)) ? conclude(group, members) : undefined;
  if (members.length < group.roles.length) return requestStop(group, "cancelled", "server", "A member is missing.");
  if (group.restarting) return restart(group, members);
  const stopped = members.filter(hasStopped);
  const lost = stopped.find((member) => !neverStarted(member));
  if (lost) return loseMember(group, lost);
  if (stopped.length > 0) return restart(group, members);
  return members.every(({ state }) => state === "held") ? grant(group, timeLeftOf(members)) : undefined;
}

/** A group's next change, given its members. It keeps each device's lock until that member's host has finished. */
export function followMembers(group: GroupRecord, members: ReservationRecord[]): WorkChange {
  const done = members.filter(({ state, held_devices }) => isFinal(state) && !held_devices);
  const kept = group.held_devices?.filter((id) => !done.some(({ member_of }) => member_of?.device_id === id)) ?? [];
  // The unique index counts an empty list as a value.
  const held_devices = kept.length > 0 ? kept : undefined;
  const unlock = kept.length < (group.held_devices?.length ?? 0) ? { held_devices } : undefined;
  return andThen(group, unlock, (next) => step(next as GroupRecord, members));
}
