import { hostname } from "node:os";
import { describeHostProblem } from "../../schemas/entities/host-problem.ts";
import { type Concern, type FleetStatus, severity } from "../../schemas/entities/monitoring.ts";
import { expiringKeys } from "../access/key-expiry.ts";
import type { Keys } from "../access/keys.ts";
import { flappingSince } from "../model/device-changes.ts";
import { HAS_PROBLEMS, type HostRecord, problemsOf } from "../model/host.ts";
import { canSee, type Operator, type Viewer, visibleTo } from "../model/operator.ts";
import { OPEN, unreportedAttempt } from "../model/work.ts";
import { describeUnreported } from "../scheduling/waiting-reasons.ts";
import type { DiskSpace } from "../storage/disk-space.ts";
import type { TaskServices } from "../tasks/index.ts";
import { concernOf, countVisible, storedConcern } from "./concerns.ts";
import { countFleet, OFFLINE_HOSTS, revokedHostIds } from "./counts.ts";
import { describeConflict, describeOffline } from "./diagnosis.ts";
import { movedDevices } from "./moved.ts";
import { suspectDevices } from "./suspects.ts";
import { unservable } from "./unservable.ts";
import { upgradeConcerns } from "./upgrades.ts";

/** Looks for one kind of trouble, or several, as far as the operator may know of it. A count of 0 is not shown. */
export type ConcernSource = (
  services: StatusServices,
  operator: Operator,
) => Concern | Concern[] | Promise<Concern | Concern[]>;

export interface StatusServices extends TaskServices {
  diskSpace: DiskSpace;
  keys: Keys;
  serverId: string;
  /** Sources from parts of the server that this folder does not know. */
  concerns?: ConcernSource[];
}

const NOT_REVOKED = { "state.admission": { $ne: "revoked" } };
const TROUBLED = { ...HAS_PROBLEMS, ...NOT_REVOKED };

export function countTroubledHosts({ hosts }: TaskServices, viewer: Viewer): Promise<number> {
  return countVisible(hosts, viewer, TROUBLED);
}

async function diskShortage({ diskSpace, serverId }: StatusServices): Promise<Concern> {
  const shortage = await diskSpace.shortage();
  return concernOf(
    { concern: "disk_space", kind: "server", severity: "error", text: "short of disk space" },
    shortage ? [{ id: serverId, name: hostname(), detail: shortage.message }] : [],
  );
}

function describePending({ address, hardware_serial }: HostRecord): string {
  return `From ${address}, with ${hardware_serial ? `the serial ${hardware_serial}` : "no serial"}.`;
}

function hostConcerns({ hosts }: TaskServices, viewer: Viewer): Promise<Concern[]> {
  const error = { kind: "host", severity: "error" } as const;
  return Promise.all([
    storedConcern(
      { ...error, concern: "offline_hosts", text: "offline", filter: { state: "active", presence: "offline" } },
      hosts,
      viewer,
      OFFLINE_HOSTS,
      describeOffline,
    ),
    storedConcern(
      { ...error, concern: "host_problems", text: "with a problem", filter: { state: "problem" } },
      hosts,
      viewer,
      TROUBLED,
      (host) => problemsOf(host).map(describeHostProblem).join(" "),
    ),
    storedConcern(
      {
        ...error,
        severity: "warning",
        concern: "pending_hosts",
        text: "waiting for approval",
        filter: { state: "pending" },
      },
      hosts,
      viewer,
      { "state.admission": "pending" },
      describePending,
    ),
    storedConcern(
      { ...error, concern: "conflicts", text: "with an identity conflict", filter: { state: "conflict" } },
      hosts,
      viewer,
      { conflict: { $exists: true }, ...NOT_REVOKED },
      describeConflict,
    ),
  ]);
}

async function deviceConcerns(services: TaskServices, viewer: Viewer): Promise<Concern[]> {
  const { devices } = services;
  const warning = { kind: "device", severity: "warning" } as const;
  const inFleet = { host_id: { $nin: await revokedHostIds(services) }, "state.admission": { $ne: "retired" } };
  return Promise.all([
    storedConcern(
      { ...warning, concern: "quarantined", text: "in quarantine", filter: { state: "quarantined" } },
      devices,
      viewer,
      { ...inFleet, "state.admission": "quarantined" },
      (device) => device.quarantine?.reason ?? "",
    ),
    storedConcern(
      { ...warning, severity: "error", concern: "faults", text: "with a fault", filter: { state: "fault" } },
      devices,
      viewer,
      { ...inFleet, "state.presence": "faulty" },
      (device) => device.fault ?? "",
    ),
    storedConcern(
      { ...warning, concern: "flapping", text: "flapping" },
      devices,
      viewer,
      { ...inFleet, flapped_at: { $gt: flappingSince() } },
      () => "It keeps dropping off and coming back.",
    ),
  ]);
}

/** Queued tasks that do not fit in this server's memory, and so wait until others have ended. */
async function deferred({ tasks }: TaskServices, viewer: Viewer): Promise<Concern[]> {
  if (tasks.deferredKeys.length === 0) return [];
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
  const examples: Concern["examples"] = [];
  let total = 0;
  for await (const { _id: keyId, count, id } of stored) {
    const excess = count - (loaded.get(keyId) ?? 0);
    if (excess <= 0) continue;
    total += excess;
    const detail = `They wait until others have ended. Raise the server's heap, or: \`muster tasks cancel --key ${keyId}\`.`;
    examples.push({ id, name: `${excess} of the key ${keyId}`, detail });
  }
  const text = "that the server's memory cannot hold";
  return [concernOf({ concern: "deferred", kind: "task", severity: "warning", text }, examples, total)];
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
  return concernOf(
    { concern: "occupied", kind: "device", severity: "error", text: "occupied by a lost task" },
    found.flat(),
  );
}

async function keysThatExpire({ keys }: StatusServices, operator: Operator): Promise<Concern> {
  const type = { concern: "expiring_keys", kind: "key", severity: "warning", text: "expiring within a week" } as const;
  return concernOf(type, await expiringKeys(keys, operator));
}

const SOURCES: ConcernSource[] = [
  diskShortage,
  hostConcerns,
  movedDevices,
  deviceConcerns,
  suspectDevices,
  occupied,
  unservable,
  deferred,
  upgradeConcerns,
  keysThatExpire,
];

export async function fleetStatus(services: StatusServices, operator: Operator): Promise<FleetStatus> {
  const sources = [...SOURCES, ...(services.concerns ?? [])];
  const [counts, ...found] = await Promise.all([
    countFleet(services, operator),
    ...sources.map((source) => source(services, operator)),
  ]);
  const attention = found.flat().filter(({ count }) => count > 0);
  const rank = (concern: Concern): number => severity.options.indexOf(concern.severity);
  return { ...counts, attention: attention.sort((one, other) => rank(one) - rank(other)) };
}
