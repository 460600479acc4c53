// Recognises a board that has come from another host, or from another entry of the config. It is a new device all the
// same: only its quarantine follows it, until an operator confirms the move with `devices/replace`.
import { z } from "zod";
import { DEFAULT_POOL } from "../../schemas/selector.ts";
import type { DeviceDescription, DeviceRecord, DeviceStore } from "../model/device.ts";
import { type DeviceChange, quarantine } from "../model/device-changes.ts";
import type { HostRecord, HostStore } from "../model/host.ts";
import type { Labelled } from "../model/labels.ts";
import { historyNote } from "../model/lifecycle.ts";

/** More devices than this with one serial or name are not one board's travels. */
const MOST_MATCHES = 32;

const untiedUsb = z.object({ usb: z.tuple([z.object({ tied: z.literal(false), ports: z.array(z.string()) })]) });

interface Stores {
  hosts: HostStore;
  devices: DeviceStore;
}

interface Match {
  device: DeviceRecord;
  host: HostRecord;
}

export interface Move {
  from: DeviceRecord;
  by: "serial" | "name";
}

/** `twin`: the one other device with its serial shows as attached. */
export type Finding = (Move & { twin?: undefined }) | { twin: DeviceRecord } | undefined;

function untiedUsbOf({ driver }: DeviceDescription): { ports: string[] } | undefined {
  return untiedUsb.safeParse(JSON.parse(driver.metadata ?? "{}")).data?.usb[0];
}

/** Its USB serial, unless its host knows that to be a factory default, or has seen it twice. */
function ownSerial(device: DeviceDescription): string | undefined {
  const { serial } = device.own_labels;
  return serial && untiedUsbOf(device) ? serial : undefined;
}

function declaredName({ own_labels, driver, name }: DeviceDescription): string | undefined {
  return own_labels.identity === "config" && driver.type !== "simulated" ? name : undefined;
}

type PendingCheck = Pick<DeviceRecord, "move_check" | "move_hold">;

/** Asks for a check when the device is next reported attached, if it has a serial or a declared name that it had not. */
export function checkIfNew(now: DeviceDescription, before?: DeviceDescription): PendingCheck {
  const isNew = (read: typeof ownSerial): boolean => read(now) !== undefined && read(now) !== (before && read(before));
  return isNew(ownSerial) || isNew(declaredName) ? { move_check: true, move_hold: true } : {};
}

/** The same for a change of labels, since a host often gets its pool only after it has joined. */
export function checkIfPoolChanged(device: DeviceRecord, { labels }: Labelled): PendingCheck {
  return labels.pool === device.labels.pool ? {} : checkIfNew(device);
}

/** The pool's other devices that fit, have ever been attached, and are on admitted hosts. Undefined for too many. */
async function othersWith({ hosts, devices }: Stores, self: DeviceRecord, fit: object): Promise<Match[] | undefined> {
  const others = { _id: { $ne: self._id }, "state.admission": { $ne: "retired" }, connection: { $gt: 0 } };
  const filter = { $and: [fit, others, { tags: `pool=${self.labels.pool ?? DEFAULT_POOL}` }] };
  const found = await devices.collection.find(filter, { limit: MOST_MATCHES + 1 }).toArray();
  if (found.length > MOST_MATCHES) return undefined;
  const matches = await Promise.all(found.map(async (device) => ({ device, host: await hosts.get(device.host_id) })));
  return matches.filter(({ host }) => host.admitted_at);
}

/** Where the board was last. Of one board's devices, all but the first have moved: two that have not are two boards. */
function latestOf(self: DeviceRecord, matches: Match[]): Match | undefined {
  const firsts = matches.filter(({ device }) => !device.moved).length;
  const returning = matches.some(({ device }) => device.moved?.from === self._id);
  if (firsts + Number(returning && !self.moved) > 1) return undefined;
  const arrival = ({ device }: Match): number => (device.moved?.at ?? device.created_at).getTime();
  return matches.toSorted((one, other) => arrival(other) - arrival(one))[0];
}

function isAttached({ device }: Match): boolean {
  return device.state.presence !== "offline";
}

/** A host that is merely offline says nothing of its boards. */
function isKnownToBeGone({ device, host }: Match): boolean {
  if (device.removed || host.state.admission === "revoked") return true;
  const lost = device.history.findLast(({ to }) => to === "offline");
  return lost?.event === "detach" || host.state.presence === "online";
}

async function findBySerial(stores: Stores, self: DeviceRecord): Promise<Finding> {
  const serial = ownSerial(self);
  if (serial === undefined) return undefined;
  const { vendor, port } = self.own_labels;
  const found = await othersWith(stores, self, { tags: `serial=${serial}`, "own_labels.vendor": vendor });
  // Each port of an adapter that a rule splits is a device.
  const matches = found?.filter(({ device }) => !port || (device.own_labels.port ?? port) === port) ?? [];
  // A config can give the ports of one adapter to several boards.
  const severalPorts = (untiedUsbOf(self)?.ports.length ?? 0) > 1;
  const isSibling = (device: DeviceRecord): boolean =>
    severalPorts && device.host_id === self.host_id && declaredName(device) !== undefined && !device.removed;
  if (matches.some(({ device }) => ownSerial(device) !== serial || isSibling(device))) return undefined;
  const latest = latestOf(self, matches);
  if (!latest || matches.some((match) => match !== latest && isAttached(match))) return undefined;
  return isAttached(latest) ? { twin: latest.device } : { from: latest.device, by: "serial" };
}

/** Many hosts may declare one name, so a name counts only where all else fits. */
async function findByName(stores: Stores, self: DeviceRecord): Promise<Finding> {
  if (declaredName(self) === undefined) return undefined;
  const matches = (await othersWith(stores, self, { name: self.name })) ?? [];
  const latest = latestOf(self, matches);
  if (!latest || matches.some(isAttached) || !declaredName(latest.device) || !isKnownToBeGone(latest)) return undefined;
  const serials = [self, latest.device].flatMap((device) => ownSerial(device) ?? []);
  return new Set(serials).size > 1 ? undefined : { from: latest.device, by: "name" };
}

/** Looks for the device that this one was before. */
export async function findFormerDevice(stores: Stores, self: DeviceRecord): Promise<Finding> {
  if (self.state.admission === "retired") return undefined;
  return (await findBySerial(stores, self)) ?? findByName(stores, self);
}

export function carryQuarantine(device: DeviceRecord, old: DeviceRecord): DeviceChange {
  if (!old.quarantine) return undefined;
  const { reason, by, automatic } = old.quarantine;
  const change = quarantine(device, { cause: `carried from ${old._id}: ${reason}`, by }, automatic);
  return change && { ...change, quarantine: old.quarantine };
}

/** Ends a device's check for a move, with what was found. */
export function concludeCheck(device: DeviceRecord, move: Move | undefined): DeviceChange {
  if (!device.move_check) return undefined;
  if (!move) return { move_check: undefined, move_hold: undefined };
  const { from: old, by } = move;
  const carried = carryQuarantine(device, old);
  const why = { cause: `it has the ${by} of the absent ${old._id}`, by: "server" };
  return {
    ...carried,
    move_check: undefined,
    move_hold: undefined,
    moved: { from: old._id, by, at: new Date(), quarantine: old.quarantine?.reason },
    history: [historyNote(device.state.admission, "move", why), ...(carried?.history ?? [])],
  };
}
