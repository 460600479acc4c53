import type { IndexDescription } from "mongodb";
import type { Device, DeviceDelay } from "../../schemas/entities/fleet.ts";
import type { Labels } from "../../schemas/fields.ts";
import { type Audience, EVERY_SERVER } from "../storage/audience.ts";
import type { Change, Entity } from "../storage/entity.ts";
import type { EntityStore } from "../storage/entity-store.ts";
import type { DeviceStateValue } from "./device-machine.ts";
import type { HostLabelLayers } from "./host.ts";
import { type Labelled, mergeLabels } from "./labels.ts";

/** What the host says about a device when it enrolls it. */
export interface DeviceDescription {
  name: string;
  /** `metadata` is JSON text: it is the host's own data, and never part of a query. */
  driver: { type: string; metadata?: string };
  actions: string[];
  recovery_actions: string[];
  /** Names only. Absent if it has none. */
  services?: string[] | undefined;
  /** The `timeout` of its action `reserve`. */
  reservation_limit_ms?: number | undefined;
  /** Its actions' parameters and files. Only the digest is kept in memory. */
  signatures?: { digest: string; json?: string } | undefined;
  own_labels: Labels;
}

export interface DeviceRecord extends Entity, Labelled, DeviceDescription {
  state: DeviceStateValue;
  host_id: string;
  local_ref: string;
  operator_labels: Labels;
  /** What its host says, while it is `faulty`. */
  fault?: string;
  /** Why its host holds its work back for now, while it is attached. */
  delay?: DeviceDelay;
  /** Its host's config no longer has it, so the host takes no work for it. */
  removed?: true;
  /** `automatic`: a health check or repeated lab faults caused it, so a passing health check ends it. */
  quarantine?: { reason: string; by: string; automatic: boolean };
  /** It is yet to be compared with the pool's absent devices. See devices/moves.ts. */
  move_check?: true;
  /** It may be attached, and be a quarantined board that has moved. Until that is known it gets work as one would. */
  move_hold?: true;
  /** The absent device that it seemed to be, and the reason of any quarantine that it got from that. */
  moved?: { from: string; by: "serial" | "name"; at: Date; quarantine?: string };
  /** Set by `devices/replace`. */
  replaces?: string[];
  replaced_by?: string;
  /** When an operator last released it. Its earlier failures no longer make it a suspect. */
  released_at?: Date;
  /** How many tasks in a row have ended in a lab fault. */
  lab_faults?: number;
  /** When it last dropped off, if that was one of several times in a short while. */
  flapped_at?: Date;
  /** The host's connection that last reported the device present, and the server that it was on. */
  connection: number;
  server_id?: string;
}

export const REMOVED_FROM_CONFIG =
  "The device is no longer in its host's config. Put it back there, or use `muster devices retire`.";

export const ATTACHED = { "state.presence": { $in: ["online", "faulty"] } };

export type DeviceStore = EntityStore<DeviceRecord>;

export const deviceIndexes: IndexDescription[] = [
  { key: { host_id: 1, local_ref: 1 }, unique: true },
  { key: { name: 1 } },
  { key: { actions: 1, _id: 1 } },
  { key: { "state.presence": 1, _id: 1 } },
  {
    key: { "state.admission": 1, _id: 1 },
    partialFilterExpression: { "state.admission": { $in: ["quarantined", "retired"] } },
  },
  { key: { removed: 1 }, sparse: true },
  { key: { flapped_at: 1 }, sparse: true },
  { key: { "moved.from": 1 }, sparse: true },
  { key: { tags: 1, _id: 1 } },
];

/**
 * An attached device concerns the server that it was reported to: a host that moves has it rewritten, and so read, by its
 * first heartbeat. An absent one's host may be anywhere. Every scheduler must know of a device that leaves or is forgiven.
 * So with new labels, since a former server's late write can make an absent device seem attached there.
 */
export function deviceAudience(device: DeviceRecord, change?: Change<DeviceRecord>): Audience {
  if (!change) return [];
  const forSchedulers =
    (change.state ?? device.state).admission !== device.state.admission ||
    ("removed" in change && change.removed !== device.removed) ||
    change.released_at !== undefined ||
    change.labels !== undefined;
  if (forSchedulers) return EVERY_SERVER;
  if (device.state.presence !== "offline") return [device.server_id];
  // Only its host's own server sets this.
  return change.server_id ? [] : EVERY_SERVER;
}

/** An operator's labels outrank a token's, which outrank the host's own. Within a rank, the device's beat its host's. */
export function deviceLabels(
  host: HostLabelLayers,
  device: Pick<DeviceRecord, "own_labels" | "operator_labels">,
): Labelled {
  const { own_labels, token_labels, operator_labels } = host;
  return mergeLabels(own_labels, device.own_labels, token_labels, operator_labels, device.operator_labels);
}

export function deviceView(device: DeviceRecord): Device {
  const { type, metadata } = device.driver;
  return {
    device_id: device._id,
    host_id: device.host_id,
    local_ref: device.local_ref,
    name: device.name,
    driver: metadata === undefined ? { type } : { type, metadata: JSON.parse(metadata) },
    labels: device.labels,
    removable_labels: Object.keys(device.operator_labels),
    actions: device.removed ? [] : device.actions,
    recovery_actions: device.removed ? [] : device.recovery_actions,
    services: (!device.removed && device.services) || [],
    state: device.state.admission,
    online: device.state.presence !== "offline",
    fault: device.fault ?? null,
    quarantine: device.quarantine ? { reason: device.quarantine.reason, by: device.quarantine.by } : null,
    reservation_limit_ms: device.reservation_limit_ms,
    moved_from: device.moved?.from,
    replaces: device.replaces,
    replaced_by: device.replaced_by,
    created_at: device.created_at.toISOString(),
    revision: device.revision,
    history: device.history,
  };
}
