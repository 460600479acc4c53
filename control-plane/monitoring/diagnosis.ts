import { describeHostProblem } from "../../schemas/entities/host-problem.ts";
import { failureCauses, type Task } from "../../schemas/entities/task.ts";
import { type DeviceRecord, REMOVED_FROM_CONFIG } from "../model/device.ts";
import { isFlapping } from "../model/device-changes.ts";
import { blockingProblem, type HostRecord, problemsOf } from "../model/host.ts";
import type { Entity } from "../storage/entity.ts";

function applicable(...findings: unknown[]): string[] {
  return findings.filter((finding) => typeof finding === "string");
}

function wentOffline({ history }: Entity): string | undefined {
  const entry = history.findLast(({ from, to }) => from !== to && from !== null && to === "offline");
  return entry && `It has been offline since ${entry.at}: ${entry.cause}.`;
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
  const { _id: id, state, conflict, last_seen_at } = host;
  if (state.admission === "revoked") return ["It has been revoked, which is final."];
  const offline = wentOffline(host) ?? (last_seen_at ? "It is offline." : "It has never connected.");
  return applicable(
    state.admission === "pending" && `It gets no work until it is approved: \`muster hosts approve ${id}\`.`,
    state.admission === "draining" && `It gets no new work until it is resumed: \`muster hosts resume ${id}\`.`,
    state.presence === "offline" && `${offline} Run \`muster agent doctor\` on it.`,
    conflict && `${describeConflict(host)} Run \`muster agent reset\` on the copy.`,
    ...problemsOf(host).map(describeHostProblem),
  );
}

/** `holder` says which task holds the device, as far as the caller may know it. */
export function diagnoseDevice(device: DeviceRecord, host: HostRecord, holder: string | undefined): string[] {
  const { _id: id, state, quarantine, fault } = device;
  const replaced = device.replaced_by ? `, and replaced by ${device.replaced_by}` : "";
  if (state.admission === "retired")
    return [`It is retired${replaced}. To bring it back: \`muster devices restore ${id}\`.`];
  if (device.removed) return applicable(REMOVED_FROM_CONFIG, holder);
  const hostOnline = host.state.presence === "online";
  const blocking = hostOnline && blockingProblem(host);
  return applicable(
    host.state.admission !== "active" && `Its host is ${host.state.admission}, and gets no work.`,
    !hostOnline && host.state.admission !== "revoked" && "Its host is offline.",
    blocking && `Its host takes no work. ${blocking.message}`,
    hostOnline &&
      state.presence === "offline" &&
      `${wentOffline(device) ?? "It is not attached."} Check its cable and power.`,
    fault && `Its host reports a fault: ${fault}`,
    quarantine && `It is quarantined (${quarantine.reason}). To end that: \`muster devices release ${id}\`.`,
    isFlapping(device) && "It keeps dropping off and coming back. Check its cable and its hub's power.",
    device.actions.length === 0 && "Its host's config gives it no actions, so no task can run on it.",
    holder,
  );
}

export function diagnoseTask(
  { task_id, state, waiting, cause, stopping, holds, lease_expires_at, ended_at, attempts, roles, group }: Task,
  host?: HostRecord,
): string[] {
  return applicable(
    waiting?.message,
    ...(roles ?? []).map((role) => role.task_id && `Its role ${role.name} has the reservation ${role.task_id}.`),
    group && `It is one role of ${group}, and begins and ends with that.`,
    state === "offered" && `It has been offered to ${holds}, whose host has a few seconds to take it up.`,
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
