import { Document, isMap, isScalar, visit } from "yaml";
import type { Labels } from "../../schemas/fields.ts";
import { hasOwnSerial, isAnonymousRom } from "./classify.ts";
import { describeDevice } from "./description.ts";
import { readCache } from "./device-cache.ts";
import { isExcluded, rulesFor } from "./device-spec.ts";
import type { KnownUsb } from "./known-usb.ts";
import type { Port, ResolvedDevice, ResolvedPart } from "./resolve-devices.ts";
import { type Scan, scanOnce } from "./scan-once.ts";
import type { UsbDevice } from "./usb-device.ts";
import { keyOf } from "./usb-identity.ts";

export interface ReportedDevice {
  name: string;
  local_ref: string;
  /** Null until an agent with this state folder has enrolled the device. */
  device_id: string | null;
  identity: "serial" | "port" | "config";
  why: string;
  status: "ready" | "absent" | "fault";
  fault: string | null;
  labels: Labels;
  ports: Port[];
}

export interface ScanReport {
  devices: ReportedDevice[];
  ignored: { vendor: string; product: string; product_name: string | null; usb_port: string; why: string }[];
  /** Rules, as YAML, for the discovered devices that no rule names yet. Empty if there are none. */
  snippet: string;
}

function whyIdentified({ spec, parts: [part] }: ResolvedDevice): string {
  if (spec.identity === "config" || !part?.record) return "The config declares it, so its id follows its name.";
  const { record, usb } = part;
  if (usb && keyOf(usb) !== keyOf(record)) return `It is the board last seen in this socket, now as ${keyOf(usb)}.`;
  if (!record.tied) return "Its serial number is its own, so its id follows it to any socket.";
  let cause = "Its serial number is shared with another device, or a rule says so";
  if (record.serial === undefined) cause = "It has no serial number";
  else if (isAnonymousRom(record)) cause = "All RP2040 boot ROMs share their serial numbers";
  else if (!hasOwnSerial(record)) cause = "Its serial number is a factory default";
  return `${cause}, so its id stays with this socket.`;
}

function whyIgnored({ config }: Scan, device: UsbDevice): string {
  if (isExcluded(config, device, device.usbPort)) return "excluded by the config";
  if (device.kind === "hub") return "a hub";
  return device.kind === "builtin" ? "built into this computer" : "not a serial port, probe or bootloader";
}

function snippetFor({ config }: Scan, resolvedDevices: ResolvedDevice[]): string {
  const unnamed = new Map<KnownUsb, { name: string; labels: Labels }>();
  for (const { spec, parts } of resolvedDevices) {
    const { record, spec: part } = parts[0] as ResolvedPart;
    if (!record || !part.usbRef || rulesFor(config, record, record.usb_port).some(({ name }) => name)) continue;
    const name = spec.name.slice(0, part.port ? -part.port.length - 1 : undefined).replace(/[{}]/g, "");
    unnamed.set(record, { name, labels: { board: spec.labels.board ?? "unknown" } });
  }
  if (unnamed.size === 0) return "";
  const rules = [...unnamed].map(([{ vendor, product, serial, usb_port, tied }, traits]) => ({
    match: tied ? { vendor, product, usb_port } : { vendor, product, serial },
    ...traits,
  }));
  const document = new Document({ rules });
  visit(document, {
    Pair(_, { key, value }) {
      if (isMap(value) && isScalar(key) && key.value !== "rules") value.flow = true;
    },
  });
  return document.toString({ lineWidth: 0 });
}

/** What is attached, and the identity that each device has or would get. */
export async function reportScan(stateDir: string, configFile: string | undefined): Promise<ScanReport> {
  const cache = await readCache(stateDir);
  const found = await scanOnce(configFile, cache.usb);
  const resolvedDevices = [...found.resolvedDevices.values()].filter(
    ({ present, spec }) => present || spec.identity === "config",
  );
  const claimed = resolvedDevices.flatMap(({ parts }) => parts.flatMap(({ claims }) => claims));
  const used = new Set(claimed.map(({ hardware }) => found.attached.get(hardware)));
  return {
    devices: resolvedDevices.map((resolved) => {
      const { spec, parts, present, fault = null } = resolved;
      return {
        name: spec.name,
        local_ref: spec.localRef,
        device_id: cache.device_ids[spec.localRef] ?? null,
        identity: spec.identity,
        why: whyIdentified(resolved),
        status: fault ? "fault" : present ? "ready" : "absent",
        fault,
        labels: describeDevice(resolved).labels ?? {},
        ports: parts.flatMap(({ ports }) => ports),
      };
    }),
    ignored: found.devices
      .filter((device) => !used.has(device))
      .map((device) => ({
        vendor: device.vendor,
        product: device.product,
        product_name: device.productName ?? null,
        usb_port: device.usbPort,
        why: whyIgnored(found, device),
      })),
    snippet: snippetFor(found, resolvedDevices),
  };
}
