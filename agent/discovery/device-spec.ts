import type { Labels } from "../../schemas/fields.ts";
import { limits } from "../../schemas/limits.ts";
import type { Vars } from "../config/device-values.ts";
import { shortHostname } from "../config/load.ts";
import type { Power } from "../config/power-schema.ts";
import {
  type AgentConfig,
  type DeclaredDevice,
  type DeclaredPart,
  type Match,
  PLACEHOLDER,
  type Rule,
  type Uart,
} from "../config/schema.ts";
import { enrollsByDefault } from "./classify.ts";
import type { KnownUsb } from "./known-usb.ts";
import { printableText, type UsbIds } from "./usb-device.ts";

/** The name of the only part of a device that lists none. */
export const MAIN_PART = "main";

export interface PartSpec extends DeclaredPart {
  name: string;
  /** For a discovered device, the reference of its hardware. */
  usbRef?: string;
  /** Port ids by the names that a rule gives them. */
  portNames?: Record<string, string>;
  uart: Uart;
}

/** A fleet device as the config and the rules define it, whatever is attached at the moment. */
export interface DeviceSpec {
  localRef: string;
  name: string;
  driver: "usb" | "serial" | "board" | "simulated" | "none";
  identity: "serial" | "port" | "config";
  labels: Labels;
  /** These may be secret: they are never described to the server. */
  vars: Vars;
  /** By name, each as HOST:PORT with its placeholders. `serviceAddress` fills them in. */
  services: Record<string, string>;
  power?: Power | undefined;
  parts: PartSpec[];
}

export function matches(match: Match, ids: UsbIds, usbPort: string): boolean {
  return (
    (match.vendor ?? ids.vendor) === ids.vendor &&
    (match.product ?? ids.product) === ids.product &&
    (match.serial ?? ids.serial) === ids.serial &&
    (match.kind ?? ids.kind) === ids.kind &&
    (match.usb_port === undefined || match.usb_port === usbPort || usbPort.endsWith(`-${match.usb_port}`))
  );
}

export function isExcluded(config: AgentConfig, ids: UsbIds, usbPort: string): boolean {
  return config.exclude.some((match) => matches(match, ids, usbPort));
}

export function isEnrollable(config: AgentConfig, ids: UsbIds, usbPort: string): boolean {
  const included = enrollsByDefault(ids) || config.include.some((match) => matches(match, ids, usbPort));
  return included && !isExcluded(config, ids, usbPort);
}

export function rulesFor(config: AgentConfig, ids: UsbIds, usbPort: string): Rule[] {
  return config.rules.filter(({ match }) => matches(match, ids, usbPort));
}

export function usbLabels(record: KnownUsb): Labels {
  const { vendor, product, serial, vendor_name, product_name, usb_port, kind } = record;
  const facts = Object.entries({ vendor, product, serial, vendor_name, product_name, usb_port, kind });
  return Object.fromEntries(facts.filter((fact): fact is [string, string] => fact[1] !== undefined));
}

export function declaredSpec(config: AgentConfig, device: DeclaredDevice): DeviceSpec {
  const { match, path, port, optional, driver } = device;
  const parts: Record<string, DeclaredPart> = device.parts ?? { [MAIN_PART]: { match, path, port, optional } };
  const simulated = driver === "simulated";
  return {
    localRef: `config:${device.ref ?? device.name}`,
    name: device.name,
    driver: driver ?? (device.parts ? "board" : match ? "usb" : "serial"),
    identity: "config",
    labels: { ...(simulated && { board: "simulated" }), ...device.labels, ...(simulated && { simulated: "true" }) },
    vars: device.vars ?? {},
    services: device.services ?? {},
    power: device.power ?? undefined,
    parts: Object.entries(parts).map(([name, part]) => ({
      ...part,
      name,
      uart: { ...config.uart, ...device.uart, ...part.uart },
    })),
  };
}

function nameOf(record: KnownUsb, port: string | undefined, template: string | undefined): string {
  const { vendor, product, serial = "", usb_port } = record;
  const sockets = usb_port.slice(usb_port.lastIndexOf("-") + 1);
  const values: Labels = { vendor, product, serial, usb_port: sockets, port: port ?? "", host: shortHostname() };
  const model =
    record.product_name
      ?.toLowerCase()
      .match(/[a-z0-9]+/g)
      ?.join("-") ?? `${vendor}-${product}`;
  const filled = template?.replace(PLACEHOLDER, (_, key: string) => values[key] ?? "").trim();
  const base = filled || `${model}-${record.tied ? `port-${sockets}` : serial}`;
  const suffix = port === undefined || template?.includes("{port}") ? "" : `-${port}`;
  return printableText(base, limits.nameLength - suffix.length) + suffix || model;
}

/** The fleet devices that a discovered USB device makes: one, or one for each port if a rule splits it. */
export function discoveredSpecs(config: AgentConfig, record: KnownUsb): DeviceSpec[] {
  const rules = rulesFor(config, record, record.usb_port);
  const merged = <Key extends "labels" | "uart" | "ports" | "vars" | "services">(key: Key): NonNullable<Rule[Key]> =>
    Object.assign({}, ...rules.map((rule) => rule[key]));
  const { name, split, power }: Partial<Rule> = Object.assign({}, ...rules);
  const uart = { ...config.uart, ...merged("uart") };
  return (split ? record.ports : [undefined]).map((port) => ({
    localRef: port ? `${record.ref}/${port}` : record.ref,
    name: nameOf(record, port, name),
    driver: "usb",
    identity: record.tied ? "port" : "serial",
    labels: { ...(port && { port }), ...merged("labels") },
    vars: { ...merged("vars") },
    services: { ...merged("services") },
    power: power ?? undefined,
    parts: [{ name: MAIN_PART, usbRef: record.ref, port, portNames: merged("ports"), uart }],
  }));
}
