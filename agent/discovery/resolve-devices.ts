import { existsSync, realpathSync } from "node:fs";
import { isDeepStrictEqual } from "node:util";
import { isSystemError } from "../../system/bugs.ts";
import { tryIgnoring } from "../../system/try.ts";
import { parsePortUrl } from "../config/port-url.ts";
import type { AgentConfig, Match, Uart } from "../config/schema.ts";
import {
  type DeviceSpec,
  declaredSpec,
  discoveredSpecs,
  isEnrollable,
  MAIN_PART,
  matches,
  type PartSpec,
  rulesFor,
} from "./device-spec.ts";
import type { KnownUsb } from "./known-usb.ts";
import { accessFault } from "./port-access.ts";
import type { UsbDevice } from "./usb-device.ts";
import { type Identified, identify, keyOf } from "./usb-identity.ts";

export interface Port {
  name: string;
  /** The tty as it is named right now. A simulated port has none. */
  path?: string;
  /** For a port on a terminal server. Its `path` is then a pty of the agent's. */
  url?: string;
  uart: Uart;
}

export interface Part {
  name: string;
  present: boolean;
  /** The hardware as it is right now, which may be a bootloader. */
  usb?: UsbDevice | undefined;
  /** While it is absent: the empty socket where it last was, in the form of `busPath`. */
  socket?: string | undefined;
  ports: Port[];
}

export interface ResolvedPart extends Part {
  spec: PartSpec;
  /** The hardware that is this part, or last was. */
  record?: KnownUsb | undefined;
  /** The hardware that it uses exclusively: whole USB devices or files, or one port of each. */
  claims: { hardware: string; port?: string | undefined }[];
  fault?: string | undefined;
  /** A task has used this hardware, so no other may replace it until the device is free. */
  pinned?: boolean;
}

/** A device's spec, matched to the hardware that is attached. */
export interface ResolvedDevice {
  spec: DeviceSpec;
  parts: ResolvedPart[];
  present: boolean;
  fault?: string | undefined;
  /** Another device has some of the same hardware. */
  conflicting?: boolean;
}

export interface Resolution extends Identified {
  /** By local reference. */
  resolvedDevices: Map<string, ResolvedDevice>;
  /** Resolves one device again, as one in use. It looks at its files afresh, but at no USB device and no other device. */
  resolveAgain(device: ResolvedDevice): ResolvedDevice;
}

/** A port on a terminal server has a `path` while it is connected, and a `fault` if this host can never use it. */
export interface RemoteState {
  path?: string | undefined;
  fault?: string | undefined;
}

export interface ResolveInput {
  config: AgentConfig;
  devices: UsbDevice[];
  devRoot: string;
  known: KnownUsb[];
  /** The previous result, and which of its devices are in use. Those keep their specs and hardware. */
  earlier?: ReadonlyMap<string, ResolvedDevice>;
  inUse?: ReadonlySet<string>;
  /** By URL. Without it, every port on a terminal server is taken to be there. */
  remoteState?: (url: string) => RemoteState;
}

interface Hardware extends Identified {
  records: Map<string, KnownUsb>;
  devRoot: string;
  hubs: UsbDevice[];
  remoteState: (url: string) => RemoteState;
}

export function underDevRoot(path: string, devRoot: string): string {
  return path.startsWith("/dev/") && !path.startsWith(`${devRoot}/`) ? devRoot + path.slice("/dev".length) : path;
}

function portsOf(spec: PartSpec, usb: UsbDevice): Port[] {
  const names = new Map(Object.entries(spec.portNames ?? {}).map(([name, id]) => [id, name]));
  const ttys = Object.entries(usb.ttys).filter(([id]) => (spec.port ?? id) === id);
  return ttys.map(([id, path]) => {
    const name = spec.name === MAIN_PART ? (names.get(id) ?? id) : spec.port ? spec.name : `${spec.name}.${id}`;
    return { name, path, uart: spec.uart };
  });
}

/** Another device that has moved into the socket must not have its power cut for this one. */
function emptySocket(socket: string, { attached, hubs }: Hardware): string | undefined {
  const [, hubPort, number] = /^(.+)\.(\d+)$/.exec(socket) ?? [];
  // A socket that the config gives by its port numbers alone could be on several controllers.
  const [hub, ...others] = hubs.filter(({ usbPort }) => usbPort === hubPort || usbPort.endsWith(`-${hubPort}`));
  if (!hub || others.some(({ usbPort }) => usbPort !== hub.usbPort)) return undefined;
  const taken = [...attached.values(), ...hubs].some(({ usbPort }) => usbPort === `${hub.usbPort}.${number}`);
  return taken ? undefined : `${hub.busPath}.${number}`;
}

function resolveOnUsb(spec: PartSpec, record: KnownUsb | undefined, hardware: Hardware): ResolvedPart {
  const usb = record && hardware.attached.get(record.ref);
  const claims = record ? [{ hardware: record.ref, port: spec.port }] : [];
  if (!usb) {
    const where = record?.usb_port ?? spec.match?.usb_port;
    const socket = where && emptySocket(where, hardware);
    return { name: spec.name, spec, record, claims, present: false, socket, ports: [] };
  }
  const ports = portsOf(spec, usb);
  const needsNode = ports.length === 0 && ["probe", "dfu", "adb", "fastboot"].includes(usb.kind);
  const files = needsNode ? [usb.node] : ports.map(({ path }) => path);
  const fault =
    spec.port && ports.length === 0 && keyOf(usb) === keyOf(record)
      ? `The device in ${usb.usbPort} has no port ${spec.port} now. See its ports with \`muster agent scan\`.`
      : files.map((file) => file && accessFault(file)).find(Boolean);
  return { name: spec.name, spec, record, claims, present: true, usb, ports, fault };
}

function resolveAmbiguous(spec: PartSpec, candidates: KnownUsb[], hardware: Hardware): ResolvedPart {
  const sockets = candidates.map((record) => record.usb_port).join(", ");
  return {
    ...resolveOnUsb(spec, undefined, hardware),
    present: true,
    claims: candidates.map(({ ref }) => ({ hardware: ref, port: spec.port })),
    fault: `${candidates.length} attached devices fit it. Say which, by a match on serial or usb_port: ${sockets}.`,
  };
}

function resolveByMatch(spec: PartSpec, match: Match, hardware: Hardware): ResolvedPart {
  const fitting = hardware.known.filter((record) =>
    [record, ...record.other_looks, hardware.attached.get(record.ref) ?? record].some((ids) =>
      matches(match, ids, record.usb_port),
    ),
  );
  const present = fitting.filter(({ ref }) => hardware.attached.has(ref));
  if (present.length > 1) return resolveAmbiguous(spec, present, hardware);
  return resolveOnUsb(spec, present[0] ?? fitting.sort((a, b) => b.turn - a.turn)[0], hardware);
}

function resolveByPath(spec: PartSpec, given: string, hardware: Hardware, earlier?: KnownUsb): ResolvedPart {
  const path = underDevRoot(given, hardware.devRoot);
  const real = process.platform === "win32" ? path : tryIgnoring(isSystemError, () => realpathSync.native(path));
  // A link such as /dev/serial/by-id/... leads to a USB device, which must not be enrolled a second time.
  for (const [ref, usb] of hardware.attached) {
    const port = Object.keys(usb.ttys).find((id) => usb.ttys[id] === real);
    if (!port) continue;
    // Devices with the same ids share one name in by-id, which leads to whichever udev saw last.
    const duplicates = hardware.known.filter(
      (record) => hardware.attached.has(record.ref) && keyOf(record) === keyOf(usb),
    );
    if (duplicates.length > 1 && path.includes("/by-id/")) return resolveAmbiguous(spec, duplicates, hardware);
    return resolveOnUsb({ ...spec, port }, hardware.records.get(ref), hardware);
  }
  if (real === undefined) {
    // The link is gone while the board is in its bootloader.
    const now = earlier && hardware.attached.get(earlier.ref);
    const elsewhere = now && keyOf(now) === keyOf(earlier);
    return resolveOnUsb(spec, earlier && !elsewhere ? hardware.records.get(earlier.ref) : undefined, hardware);
  }
  const ports = [{ name: spec.name, path, uart: spec.uart }];
  const fault = existsSync(`${real}/.`) ? `${path} is a folder, not a serial port.` : accessFault(path);
  return { name: spec.name, spec, claims: [{ hardware: real }], present: true, ports, fault };
}

function resolveRemote(spec: PartSpec, url: string, { path, fault }: RemoteState): ResolvedPart {
  const ports = path ? [{ name: spec.name, path, url, uart: spec.uart }] : [];
  return { name: spec.name, spec, claims: [{ hardware: url }], present: !!(path ?? fault), ports, fault };
}

function resolveDevice(
  deviceSpec: DeviceSpec,
  hardware: Hardware,
  earlier: ResolvedDevice | undefined,
  inUse: boolean,
): ResolvedDevice {
  const parts = deviceSpec.parts.map((spec): ResolvedPart => {
    const before = earlier?.parts.find(({ name }) => name === spec.name);
    if (spec.usbRef) return resolveOnUsb(spec, hardware.records.get(spec.usbRef), hardware);
    if (spec.path && parsePortUrl(spec.path)) return resolveRemote(spec, spec.path, hardware.remoteState(spec.path));
    if (spec.path) return resolveByPath(spec, spec.path, hardware, before?.record);
    // A device in use keeps its hardware through a reset, even if another match has been plugged in meanwhile.
    if (inUse && before?.record && (before.present || before.pinned) && !spec.match?.usb_port) {
      return { ...resolveOnUsb(spec, hardware.records.get(before.record.ref), hardware), pinned: true };
    }
    if (spec.match) return resolveByMatch(spec, spec.match, hardware);
    const ports = deviceSpec.driver === "simulated" ? [{ name: spec.name, uart: spec.uart }] : [];
    return { name: spec.name, spec, claims: [], present: true, ports };
  });
  const missing = parts.find((part) => !part.present && !part.spec.optional);
  const present = !missing || parts.some((part) => part.present && !part.spec.shared);
  const faulty = parts.find((part) => part.fault);
  const fault = missing
    ? `Its part ${missing.name} is not attached. If it comes and goes with the power, mark it optional in the config.`
    : faulty && (faulty.name === MAIN_PART ? faulty.fault : `Part ${faulty.name}: ${faulty.fault}`);
  return { spec: deviceSpec, parts, present, fault: present ? fault : undefined };
}

/** Whether a device has the same hardware, files and faults in both. */
export function isSameResolution(one: ResolvedDevice, other: ResolvedDevice): boolean {
  const comparable = ({ parts, ...rest }: ResolvedDevice): unknown => [
    rest,
    parts.map(({ pinned: _, ...part }) => part),
  ];
  return isDeepStrictEqual(comparable(one), comparable(other));
}

/** Who has which hardware, so that no two devices can be leased with the same. */
class Claims {
  readonly #holders = new Map<string, { owner: ResolvedDevice; part: ResolvedPart; port: string | undefined }[]>();

  add(owner: ResolvedDevice): void {
    for (const part of owner.parts) {
      for (const { hardware, port } of part.claims) {
        this.#holders.set(hardware, [...(this.#holders.get(hardware) ?? []), { owner, part, port }]);
      }
    }
  }

  conflictWith(resolved: ResolvedDevice): ResolvedDevice | undefined {
    return resolved.parts.flatMap(({ claims, spec }) =>
      claims.flatMap(({ hardware, port }) =>
        (this.#holders.get(hardware) ?? []).filter(
          (other) =>
            other.owner !== resolved &&
            !(spec.shared && other.part.spec.shared) &&
            (port === undefined || other.port === undefined || port === other.port),
        ),
      ),
    )[0]?.owner;
  }
}

/** Works out which fleet devices there are, and which hardware each has. */
export function resolveDevices({
  config,
  devices,
  devRoot,
  known,
  earlier,
  inUse = new Set(),
  remoteState = (url) => ({ path: url }),
}: ResolveInput): Resolution {
  const working = [...inUse].flatMap((localRef) => earlier?.get(localRef) ?? []);
  const declared = config.devices.map((device) => declaredSpec(config, device));
  const declaredMatches = declared.flatMap(({ parts }) => parts.flatMap(({ match }) => match ?? []));
  const identified = identify(known, devices, {
    wanted: (device) =>
      isEnrollable(config, device, device.usbPort) ||
      declaredMatches.some((match) => matches(match, device, device.usbPort)),
    tied: (device) => rulesFor(config, device, device.usbPort).some((rule) => rule.identity === "port"),
    inUse: new Set(working.flatMap(({ parts }) => parts.flatMap(({ record }) => record?.ref ?? []))),
  });
  const records = new Map(identified.known.map((each) => [each.ref, each]));
  const hardware = { ...identified, devRoot, records, remoteState, hubs: devices.filter(({ kind }) => kind === "hub") };

  const resolvedDevices = new Map<string, ResolvedDevice>();
  const claims = new Claims();
  const add = (spec: DeviceSpec, skipOnConflict: boolean): void => {
    const { localRef } = spec;
    if (resolvedDevices.has(localRef)) return;
    const resolved = resolveDevice(spec, hardware, earlier?.get(localRef), inUse.has(localRef));
    if (skipOnConflict && claims.conflictWith(resolved)) return;
    resolvedDevices.set(localRef, resolved);
    claims.add(resolved);
  };
  for (const spec of [...working.map((each) => each.spec), ...declared]) add(spec, false);
  for (const resolved of resolvedDevices.values()) {
    const other = resolved.present && claims.conflictWith(resolved);
    // A device in use is marked as conflicting only if the other is in use too.
    if (!other || (inUse.has(resolved.spec.localRef) && !inUse.has(other.spec.localRef))) continue;
    resolved.conflicting = true;
    resolved.fault = `It has the same hardware as ${other.spec.name}. Give each its own in the config.`;
  }
  for (const record of identified.known) {
    if (!isEnrollable(config, record, record.usb_port)) continue;
    for (const spec of discoveredSpecs(config, record)) add(spec, true);
  }
  const resolveAgain = (device: ResolvedDevice): ResolvedDevice => resolveDevice(device.spec, hardware, device, true);
  return { ...identified, resolvedDevices, resolveAgain };
}
