import { isDeepStrictEqual } from "node:util";
import { hasOwnSerial, isAnonymousRom, isBootloader } from "./classify.ts";
import type { KnownUsb } from "./known-usb.ts";
import type { UsbDevice, UsbIds } from "./usb-device.ts";

const OTHER_IDS_KEPT = 4;

export interface IdentityPolicy {
  /** Whether a device never seen before is worth remembering. */
  wanted(device: UsbDevice): boolean;
  /** Whether the config says that such a device's serial number repeats. */
  tied(device: UsbDevice): boolean;
  /** The references of the devices in use. */
  inUse: ReadonlySet<string>;
}

export interface Identified {
  known: KnownUsb[];
  /** What is attached, by reference. */
  attached: Map<string, UsbDevice>;
}

export function keyOf({ vendor, product, serial }: UsbIds): string {
  return `${vendor}:${product}:${serial ?? ""}`;
}

function allIdsOf(record: KnownUsb): UsbIds[] {
  return [record, ...record.other_looks];
}

function hasIds(record: KnownUsb, ids: UsbIds): boolean {
  return allIdsOf(record).some((each) => keyOf(each) === keyOf(ids));
}

function idsOf({ vendor, product, serial, kind }: UsbIds): UsbIds {
  return { vendor, product, serial, kind };
}

function index<Item>(items: Item[], keys: (item: Item) => string[]): (key: string) => Item[] {
  const groups = new Map<string, Item[]>();
  for (const item of items) {
    for (const key of keys(item)) groups.get(key)?.push(item) ?? groups.set(key, [item]);
  }
  return (key) => groups.get(key) ?? [];
}

/** The record after seeing its device. Its usual ids stay, unless it has so far been seen only as a bootloader. */
function updateRecord(record: KnownUsb, device: UsbDevice): KnownUsb {
  const usual = keyOf(record) === keyOf(device);
  const ports = [...new Set([...record.ports, ...Object.keys(device.ttys)])].sort();
  // A device can be seen before its driver has bound.
  if (usual) return { ...record, ports, kind: record.kind === "other" ? device.kind : record.kind };
  if (isBootloader(record) && !isBootloader(device) && device.kind !== "other") {
    const others = allIdsOf(record).filter((ids) => keyOf(ids) !== keyOf(device));
    const names = { vendor_name: device.vendorName, product_name: device.productName };
    return {
      ...record,
      ...idsOf(device),
      ...names,
      ports,
      other_looks: others.slice(0, OTHER_IDS_KEPT).map(idsOf),
    };
  }
  if (hasIds(record, device) || isAnonymousRom(device)) return record;
  return { ...record, other_looks: [idsOf(device), ...record.other_looks].slice(0, OTHER_IDS_KEPT) };
}

function newRecord(device: UsbDevice, tied: boolean, taken: ReadonlyMap<string, unknown>): KnownUsb {
  const base = `usb:${keyOf(device)}${tied ? `@${device.usbPort}` : ""}`;
  let ref = base;
  for (let count = 2; taken.has(ref); count++) ref = `${base}#${count}`;
  return {
    ref,
    ...idsOf(device),
    vendor_name: device.vendorName,
    product_name: device.productName,
    other_looks: [],
    ports: [],
    usb_port: device.usbPort,
    turn: 0,
    tied,
    revision: 0,
  };
}

/** Decides which known device each attached one is. No two get the same reference. It changes none of its inputs. */
export function identify(known: KnownUsb[], devices: UsbDevice[], policy: IdentityPolicy): Identified {
  const lastSeenIn = index(
    known.toSorted((a, b) => b.turn - a.turn),
    (record) => [record.usb_port],
  );
  const byUsualIds = index(known, (record) => [keyOf(record)]);
  const byOtherIds = index(known, (record) => record.other_looks.map(keyOf));
  const attachedByIds = index(devices, (device) => [keyOf(device)]);

  const repeated = new Set(known.filter((record) => record.tied).map(keyOf));
  for (const device of devices) {
    const duplicates = attachedByIds(keyOf(device)).filter(({ unreadable }) => !unreadable);
    if (duplicates.length > 1 || policy.tied(device)) repeated.add(keyOf(device));
  }
  const isUnique = (ids: UsbIds): boolean => hasOwnSerial(ids) && !repeated.has(keyOf(ids));
  const bySerial = (device: UsbDevice): KnownUsb[] => (isUnique(device) ? byUsualIds(keyOf(device)) : []);

  /** The ways to recognise a device, surest first. Each is tried on every device before the next is. */
  const strategies: ((device: UsbDevice) => KnownUsb[])[] = [
    // Its own serial number, in any socket.
    (device) => (isBootloader(device) ? [] : bySerial(device)),
    // A board in use came back on its socket under other ids. The same ids with another serial are another board.
    (device) =>
      lastSeenIn(device.usbPort).filter(
        (record) =>
          policy.inUse.has(record.ref) &&
          bySerial(device).every((owner) => owner.usb_port === device.usbPort) &&
          (hasIds(record, device) ||
            !allIdsOf(record).some(({ vendor, product }) => vendor === device.vendor && product === device.product)),
      ),
    // A boot ROM that all chips share is the board last seen in its socket, unless that was an adapter or a phone.
    (device) =>
      lastSeenIn(device.usbPort)
        .slice(0, 1)
        .filter(({ kind }) => isAnonymousRom(device) && !["serial", "adb", "fastboot"].includes(kind)),
    // A device in this socket has had these ids before.
    (device) => lastSeenIn(device.usbPort).filter((record) => hasIds(record, device)),
    bySerial,
    // A board moved with firmware that it was given while in use.
    (device) => {
      const owners = byOtherIds(keyOf(device));
      return isUnique(device) && !isBootloader(device) && owners.length === 1 ? owners : [];
    },
    // It kept its serial number and socket but changed its ids, as a phone does on its way to fastboot.
    (device) =>
      lastSeenIn(device.usbPort).filter(
        ({ serial }) => isUnique(device) && serial?.toLowerCase() === device.serial?.toLowerCase(),
      ),
  ];

  // While the socket where a device was is unreadable, a move cannot be told from a second device with its ids.
  let unmatched = devices.filter(
    (device) =>
      device.unreadable || !isUnique(device) || !attachedByIds(keyOf(device)).some(({ unreadable }) => unreadable),
  );
  const attached = new Map<string, UsbDevice>();
  for (const strategy of strategies) {
    unmatched = unmatched.filter((device) => {
      const record = strategy(device).find(({ ref }) => !attached.has(ref));
      if (record) attached.set(record.ref, device);
      return !record;
    });
  }
  const records = new Map(known.map((record) => [record.ref, record]));
  for (const device of unmatched.filter(policy.wanted)) {
    const record = newRecord(device, !isUnique(device), records);
    records.set(record.ref, record);
    attached.set(record.ref, device);
  }

  const updated = [...records.values()].map((record) => {
    const device = attached.get(record.ref);
    const next = { ...(device ? updateRecord(record, device) : record) };
    next.tied = !isUnique(next);
    if (device) {
      const [last] = lastSeenIn(device.usbPort);
      next.usb_port = device.usbPort;
      if (last !== record) next.turn = (last?.turn ?? 0) + 1;
    }
    return isDeepStrictEqual(next, record) ? record : { ...next, revision: record.revision + 1 };
  });
  return { known: updated, attached };
}
