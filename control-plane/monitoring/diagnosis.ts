import { describeHostProblem } from "../../schemas/entities/host-problem.ts";
import type { Task } from "../../schemas/entities/task.ts";
import { failureCauses } from "../../schemas/entities/work-constants.ts";
import { blockersOf, DELAYS } from "../model/blockers.ts";
import type { DeviceRecord } from "../model/device.ts";
import { downtimeOf, isFlapping } from "../model/device-changes.ts";
import { type HostRecord, problemsOf } from "../model/host.ts";
import type { Entity } from "../storage/entity.ts";

const MOVE_HOLD =
  "It may be a quarantined board that has moved, and gets no work for the few heartbeats that it takes to tell.";

function applicable(...findings: unknown[]): string[] {
  return findings.filter((finding) => typeof finding === "string");
}

function wentOffline({ history }: Entity): string | undefined {
  const entry = history.findLast(({ from, to }) => from !== to && from !== null && to === "offline");
  return entry && `It has been offline since ${entry.at}: ${entry.cause}.`;
}

/** A board that is off may still have its port, and so be online. */
function describePresence(device: DeviceRecord): string | undefined {
  const downtime = downtimeOf(device);
  if (downtime === "off") return `It has been switched off. To switch it on: \`muster power on ${device._id}\`.`;
  if (device.state.presence !== "offline") return undefined;
  if (downtime) return "It has been switched on, and is booting.";
  return `${wentOffline(device) ?? "It is not attached."} Check its cable and power.`;
}

export function describeOffline(host: HostRecord): string {
  if (!host.last_seen_at) return "It has never connected.";
  const cause = host.history.findLast(({ from, to }) => from === "online" && to === "offline")?.cause;
  return `It is offline${cause ? ` (${cause})` : ""}, and was last heard at ${host.last_seen_at.toISOString()}.`;
}

export function describeConflict({ conflict }: HostRecord): string {
  return `A second machine, at ${conflict?.address}, has its identity.`;
}

/** Each `diagnose` function lists what blocks an entity, and how to fix it. */
export function diagnoseHost(host: HostRecord): string[] {
  const { _id: id, state, conflict } = host;
  if (state.admission === "revoked") return ["It has been revoked, which is final."];
  return applicable(
    state.admission === "pending" && `It gets no work until it is approved: \`muster hosts approve ${id}\`.`,
    state.admission === "draining" && `It gets no new work until it is resumed: \`muster hosts resume ${id}\`.`,
    state.presence === "offline" && `${describeOffline(host)} Run \`muster agent doctor\` on it.`,
    conflict && `${describeConflict(host)} Run \`muster agent reset\` on the copy.`,
    ...problemsOf(host).map(describeHostProblem),
    host.upgrade?.failure && `Its last upgrade failed. ${host.upgrade.failure}`,
  );
}

/** `holder` says which task holds the device, as far as the caller may know it. */
export function diagnoseDevice(device: DeviceRecord, host: HostRecord, holder: string | undefined): string[] {
  const { _id: id, state, quarantine, fault } = device;
  const replaced = device.replaced_by ? `, and replaced by ${device.replaced_by}` : "";
  if (state.admission === "retired")
    return [`It is retired${replaced}. To bring it back: \`muster devices restore ${id}\`.`];
  const blockers = blockersOf(device, host).map(({ message }) => message);
  if (device.removed) return applicable(...blockers, holder);
  const hostOnline = host.state.presence === "online";
  return applicable(
    ...blockers,
    !hostOnline && host.state.admission !== "revoked" && "Its host is offline.",
    hostOnline && (device.move_hold ? MOVE_HOLD : describePresence(device)),
    fault && `Its host reports a fault: ${fault}`,
    quarantine && `It is quarantined (${quarantine.reason}). To end that: \`muster devices release ${id}\`.`,
    isFlapping(device) && "It keeps dropping off and coming back. Check its cable and its hub's power.",
    device.actions.length === 0 && "Its host's config gives it no actions, so no task can run on it.",
    holder,
  );
}

export function diagnoseTask(
  { task_id, state, waiting, cause, stopping, holds, lease_expires_at, ended_at, attempts, roles, group }: Task,
  host: HostRecord | undefined,
  device: DeviceRecord | undefined,
): string[] {
  return applicable(
    waiting?.message,
    ...(roles ?? []).map((role) => role.task_id && `Its role ${role.name} has the reservation ${role.task_id}.`),
    group && `It is one role of ${group}, and begins and ends with that.`,
    state === "offered" && `It has been offered to ${holds}, whose host has a few seconds to take it up.`,
    device?.delay && `Its device ${DELAYS[device.delay]}`,
    host?.state.presence === "online" &&
      device?.state.presence === "offline" &&
      `Its device, ${device._id}, is absent.`,
    stopping && "Its host has been told to stop it, and has yet to report.",
    host?.state.presence === "offline" &&
      `Its host is offline. The attempt is lost unless that returns by ${lease_expires_at}.`,
    cause && failureCauses[cause],
    ended_at &&
      holds &&
      !stopping &&
      `Its action may still be running on ${holds}. To stop it: \`muster tasks cancel ${task_id}\`.`,
    attempts.some(({ uploading }) => uploading) && "Its host is still sending its log and files.",
    attempts.at(-1)?.upload_error,
  );
}
