import { existsSync, realpathSync } from "node:fs";
import { isSystemError, reportUnless } from "../../system/bugs.ts";
import { matches } from "../config/match.ts";
import type { AgentConfig, Match, Uart } from "../config/schema.ts";
import {
  type DeviceSpec,
  declaredBlueprint,
  discoveredBlueprints,
  isEnrollable,
  MAIN_PART,
  type PartPlan,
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

export interface PlacedPart extends Part {
  plan: PartPlan;
  /** The hardware that is this part, or last was. */
  record?: KnownUsb | undefined;
  /** What it keeps from other devices: whole USB devices or files, or one port of each. */
  claims: { hardware: string; port?: string | undefined }[];
  fault?: string | undefined;
  /** Work has had this hardware, so no other may stand in for it. */
  kept?: boolean;
}

/** A fleet device, laid over what is attached. */
export interface ResolvedDevice {
  blueprint: DeviceSpec;
  parts: PlacedPart[];
  present: boolean;
  fault?: string | undefined;
  /** Another device has some of the same hardware. */
  contested?: boolean;
}

export interface Layout extends Identified {
  /** By local reference. */
  placements: Map<string, ResolvedDevice>;
}

export interface Scene {
  config: AgentConfig;
  devices: UsbDevice[];
  devRoot: string;
  known: KnownUsb[];
  /** The layout before this one, and which of its devices are in use. Those keep their blueprints and hardware. */
  earlier?: ReadonlyMap<string, ResolvedDevice>;
  inUse?: ReadonlySet<string>;
}

interface Hardware extends Identified {
  records: Map<string, KnownUsb>;
  devRoot: string;
  hubs: UsbDevice[];
}

export function underDevRoot(path: string, devRoot: string): string {
  return path.startsWith("/dev/") && !path.startsWith(`${devRoot}/`) ? devRoot + path.slice("/dev".length) : path;
}

function realPath(path: string): string | undefined {
  try {
    return realpathSync.native(path);
  } catch (error) {
    return reportUnless(error, isSystemError);
  }
}

function portsOf(plan: PartPlan, usb: UsbDevice): Port[] {
  const names = new Map(Object.entries(plan.portNames ?? {}).map(([name, id]) => [id, name]));
  const ttys = Object.entries(usb.ttys).filter(([id]) => (plan.port ?? id) === id);
  return ttys.map(([id, path]) => {
    const name = plan.name === MAIN_PART ? (names.get(id) ?? id) : plan.port ? plan.name : `${plan.name}.${id}`;
    return { name, path, uart: plan.uart };
  });
}

/** Another device that has moved into the socket must not have its power cut for this one. */
function emptySocket({ usb_port }: KnownUsb, { attached, hubs }: Hardware): string | undefined {
  if ([...attached.values(), ...hubs].some(({ usbPort }) => usbPort === usb_port)) return undefined;
  const [, hubPort, number] = /^(.+)\.(\d+)$/.exec(usb_port) ?? [];
  const hub = hubs.find(({ usbPort }) => usbPort === hubPort);
  return hub && `${hub.busPath}.${number}`;
}

function placeOnUsb(plan: PartPlan, record: KnownUsb | undefined, hardware: Hardware): PlacedPart {
  const usb = record && hardware.attached.get(record.ref);
  const claims = record ? [{ hardware: record.ref, port: plan.port }] : [];
  if (!usb) {
    const socket = record && emptySocket(record, hardware);
    return { name: plan.name, plan, record, claims, present: false, socket, ports: [] };
  }
  const ports = portsOf(plan, usb);
  const needsNode = ports.length === 0 && ["probe", "dfu", "adb", "fastboot"].includes(usb.kind);
  const files = needsNode ? [usb.node] : ports.map(({ path }) => path);
  const fault =
    plan.port && ports.length === 0 && keyOf(usb) === keyOf(record)
      ? `The device in ${usb.usbPort} has no port ${plan.port} now. See its ports with \`muster agent scan\`.`
      : files.map((file) => file && accessFault(file)).find(Boolean);
  return { name: plan.name, plan, record, claims, present: true, usb, ports, fault };
}

function placeNowhere(plan: PartPlan, candidates: KnownUsb[], hardware: Hardware): PlacedPart {
  const sockets = candidates.map((record) => record.usb_port).join(", ");
  return {
    ...placeOnUsb(plan, undefined, hardware),
    present: true,
    claims: candidates.map(({ ref }) => ({ hardware: ref, port: plan.port })),
    fault: `${candidates.length} attached devices fit it. Say which, by a match on serial or usb_port: ${sockets}.`,
  };
}

function placeByMatch(plan: PartPlan, match: Match, hardware: Hardware): PlacedPart {
  const fitting = hardware.known.filter((record) =>
    [record, ...record.other_looks, hardware.attached.get(record.ref) ?? record].some((look) =>
      matches(match, look, record.usb_port),
    ),
  );
  const present = fitting.filter(({ ref }) => hardware.attached.has(ref));
  if (present.length > 1) return placeNowhere(plan, present, hardware);
  return placeOnUsb(plan, present[0] ?? fitting.sort((a, b) => b.turn - a.turn)[0], hardware);
}

function placeByPath(plan: PartPlan, given: string, hardware: Hardware, earlier?: KnownUsb): PlacedPart {
  const path = underDevRoot(given, hardware.devRoot);
  const real = process.platform === "win32" ? path : realPath(path);
  // A link such as /dev/serial/by-id/... leads to a USB device, which must not be enrolled a second time.
  for (const [ref, usb] of hardware.attached) {
    const port = Object.keys(usb.ttys).find((id) => usb.ttys[id] === real);
    if (!port) continue;
    // Twins have one name in by-id, and it leads to whichever udev saw last.
    const twins = hardware.known.filter((record) => hardware.attached.has(record.ref) && keyOf(record) === keyOf(usb));
    if (twins.length > 1 && path.includes("/by-id/")) return placeNowhere(plan, twins, hardware);
    return placeOnUsb({ ...plan, port }, hardware.records.get(ref), hardware);
  }
  if (real === undefined) {
    // The link is gone while the board is in its bootloader.
    const now = earlier && hardware.attached.get(earlier.ref);
    const elsewhere = now && keyOf(now) === keyOf(earlier);
    return placeOnUsb(plan, earlier && !elsewhere ? hardware.records.get(earlier.ref) : undefined, hardware);
  }
  const ports = [{ name: plan.name, path, uart: plan.uart }];
  const fault = existsSync(`${real}/.`) ? `${path} is a folder, not a serial port.` : accessFault(path);
  return { name: plan.name, plan, claims: [{ hardware: real }], present: true, ports, fault };
}

function place(
  blueprint: DeviceSpec,
  hardware: Hardware,
  earlier: ResolvedDevice | undefined,
  inUse: boolean,
): ResolvedDevice {
  const parts = blueprint.parts.map((plan): PlacedPart => {
    const before = earlier?.parts.find(({ name }) => name === plan.name);
    if (plan.usbRef) return placeOnUsb(plan, hardware.records.get(plan.usbRef), hardware);
    if (plan.path) return placeByPath(plan, plan.path, hardware, before?.record);
    // Work keeps its hardware through a reset, even if something else that fits has been plugged in meanwhile.
    if (inUse && before?.record && (before.present || before.kept) && !plan.match?.usb_port) {
      return { ...placeOnUsb(plan, hardware.records.get(before.record.ref), hardware), kept: true };
    }
    if (plan.match) return placeByMatch(plan, plan.match, hardware);
    return { name: plan.name, plan, claims: [], present: true, ports: [{ name: plan.name, uart: plan.uart }] };
  });
  const missing = parts.find((part) => !part.present && !part.plan.optional);
  const present = !missing || parts.some((part) => part.present && !part.plan.shared);
  const faulty = parts.find((part) => part.fault);
  const fault = missing
    ? `Its part ${missing.name} is not attached. If it comes and goes with the power, mark it optional in the config.`
    : faulty && (faulty.name === MAIN_PART ? faulty.fault : `Part ${faulty.name}: ${faulty.fault}`);
  return { blueprint, parts, present, fault: present ? fault : undefined };
}

/** Who has which hardware, so that no two devices can be leased with the same. */
class Claims {
  readonly #holders = new Map<string, { owner: ResolvedDevice; part: PlacedPart; port: string | undefined }[]>();

  add(owner: ResolvedDevice): void {
    for (const part of owner.parts) {
      for (const { hardware, port } of part.claims) {
        this.#holders.set(hardware, [...(this.#holders.get(hardware) ?? []), { owner, part, port }]);
      }
    }
  }

  rivalOf(placement: ResolvedDevice): ResolvedDevice | undefined {
    return placement.parts.flatMap(({ claims, plan }) =>
      claims.flatMap(({ hardware, port }) =>
        (this.#holders.get(hardware) ?? []).filter(
          (other) =>
            other.owner !== placement &&
            !(plan.shared && other.part.plan.shared) &&
            (port === undefined || other.port === undefined || port === other.port),
        ),
      ),
    )[0]?.owner;
  }
}

/** Works out which fleet devices there are, and which hardware each has. */
export function resolveDevices({ config, devices, devRoot, known, earlier, inUse = new Set() }: Scene): Layout {
  const working = [...inUse].flatMap((localRef) => earlier?.get(localRef) ?? []);
  const declared = config.devices.map((device) => declaredBlueprint(config, device));
  const declaredMatches = declared.flatMap(({ parts }) => parts.flatMap(({ match }) => match ?? []));
  const identified = identify(known, devices, {
    wanted: (device) =>
      isEnrollable(config, device, device.usbPort) ||
      declaredMatches.some((match) => matches(match, device, device.usbPort)),
    tied: (device) => rulesFor(config, device, device.usbPort).some((rule) => rule.identity === "port"),
    inUse: new Set(working.flatMap(({ parts }) => parts.flatMap(({ record }) => record?.ref ?? []))),
  });
  const records = new Map(identified.known.map((each) => [each.ref, each]));
  const hardware = { ...identified, devRoot, records, hubs: devices.filter(({ kind }) => kind === "hub") };

  const placements = new Map<string, ResolvedDevice>();
  const claims = new Claims();
  const add = (blueprint: DeviceSpec, yields: boolean): void => {
    const { localRef } = blueprint;
    if (placements.has(localRef)) return;
    const placement = place(blueprint, hardware, earlier?.get(localRef), inUse.has(localRef));
    if (yields && claims.rivalOf(placement)) return;
    placements.set(localRef, placement);
    claims.add(placement);
  };
  for (const blueprint of [...working.map((each) => each.blueprint), ...declared]) add(blueprint, false);
  for (const placement of placements.values()) {
    const rival = placement.present && claims.rivalOf(placement);
    // Work under way gives way only to other work.
    if (!rival || (inUse.has(placement.blueprint.localRef) && !inUse.has(rival.blueprint.localRef))) continue;
    placement.contested = true;
    placement.fault = `It has the same hardware as ${rival.blueprint.name}. Give each its own in the config.`;
  }
  for (const record of identified.known) {
    if (!isEnrollable(config, record, record.usb_port)) continue;
    for (const blueprint of discoveredBlueprints(config, record)) add(blueprint, true);
  }
  return { ...identified, placements };
}
