import { join } from "node:path";
import { Document, isAlias, isMap, isScalar, isSeq, parseDocument, Scalar, visit, YAMLMap, YAMLSeq } from "yaml";
import { Problem } from "../../../schemas/errors.ts";
import { packageFolder } from "../../../system/version.ts";

/** How labgrid reaches one reserved device. */
export interface Access {
  /** Without a name, it is the default port. Undefined if the device has none. */
  serial(port?: string): Promise<{ host: string; port: number; speed: number } | undefined>;
  services: string[];
  forward(service: string): Promise<{ address: string; port: number }>;
  /** The command lines that switch it, if it can be switched. */
  power: Record<`cmd_${"on" | "off" | "cycle" | "get"}`, string> | undefined;
}

/** A resource or a driver. */
interface Item {
  cls: string;
  args: YAMLMap;
}

const SERIAL_PORT = /^(Raw|USB|Network)SerialPort$/;
const POWER_PORT = /PowerPort$|^PDUDaemonPort$/;
const POWER_DRIVER = /PowerDriver$|^PDUDaemonDriver$/;
/** It defines `MusterX` for each power driver `X` that is known by then, so it is imported last. */
const POWER_DRIVERS_FILE = join(packageFolder, "integrations/pytest/src/muster_labgrid.py");
/** labgrid reads YAML 1.1, and tells 1.0 from 1. With this schema every scalar is text, and is written as it was read. */
const AS_WRITTEN = { schema: "failsafe", logLevel: "error" } as const;

function nodeOf(value: unknown): unknown {
  if (typeof value === "number") return new Scalar(String(value));
  return typeof value === "string" ? Object.assign(new Scalar(value), { type: Scalar.QUOTE_DOUBLE }) : value;
}

function mapOf(fields: object): YAMLMap {
  const map = new YAMLMap();
  for (const [key, value] of Object.entries(fields)) if (value !== undefined) map.set(key, nodeOf(value));
  return map;
}

function item(cls: string, fields: object = {}): Item {
  return { cls, args: mapOf(fields) };
}

/** labgrid takes a map from classes to arguments, or a list of such maps, or a list of arguments with a `cls`. */
function itemsOf(section: unknown): Item[] {
  return (isSeq(section) ? section.items : [section]).filter(isMap).flatMap((map) => {
    if (map.has("cls")) return [{ cls: String(map.get("cls")), args: map }];
    return map.items.map(({ key, value }) => {
      const args = isMap(value) ? value : new YAMLMap();
      return { cls: String(args.get("cls") ?? key), args };
    });
  });
}

function listOf(items: Item[]): YAMLSeq {
  const list = new YAMLSeq();
  for (const { cls, args } of items) {
    args.delete("cls");
    list.add(mapOf({ [cls]: args }));
  }
  return list;
}

function textAt({ args }: Item, ...path: string[]): string | undefined {
  const node = args.getIn(path, true);
  return isScalar(node) ? String(node.value) : undefined;
}

/** What an alias refers to may be replaced or removed, and labgrid refuses an anchor that is defined twice. */
function expandAliases(document: Document): void {
  // This throws if an anchor is missing, or if the aliases would multiply without bound.
  document.toJS();
  visit(document, (_key, node, path) => {
    if (!isAlias(node)) return undefined;
    const source = node.resolve(document) as YAMLMap;
    if (path.includes(source)) throw new Problem(`*${node.source} is inside its own anchor.`);
    return source.clone() as YAMLMap;
  });
  visit(document, { Value: (_key, node) => void delete node.anchor });
}

/** One port for each that the drivers bind. If they bind several, each name is that of one of the device's ports. */
async function serialPorts(drivers: Item[], access: Access): Promise<Item[]> {
  const names = new Set(
    drivers.filter(({ cls }) => cls === "SerialDriver").map((one) => textAt(one, "bindings", "port")),
  );
  const ports: Item[] = [];
  for (const name of names) {
    const address = await access.serial(names.size > 1 ? name : undefined);
    if (address) ports.push(item("NetworkSerialPort", { name, ...address }));
  }
  return ports;
}

/** Each keeps its name, user and password. It leads to the device's service of that name, or else to `ssh`. */
async function networkServices(declared: Item[], drivers: Item[], access: Access): Promise<Item[]> {
  const ssh = drivers.find(({ cls }) => cls === "SSHDriver");
  const implied = item("NetworkService", { name: ssh && textAt(ssh, "bindings", "networkservice"), username: "root" });
  const services = declared.length > 0 || !access.services.includes("ssh") ? declared : [implied];
  const isSsh = (one: Item): boolean => services.length === 1 || textAt(one, "name") === textAt(implied, "name");
  for (const one of services) {
    const name = [textAt(one, "name"), isSsh(one) && "ssh"].find((each) => each && access.services.includes(each));
    if (name) for (const [key, value] of Object.entries(await access.forward(name))) one.args.set(key, nodeOf(value));
  }
  return services;
}

/** A labgrid environment file, in which the console, power and SSH of a target can be replaced by a reservation's. */
export class Environment {
  readonly #document: Document;

  /** Without the text of a suite's own file, each target is made when it is connected. */
  constructor(text?: string) {
    const document = text === undefined ? new Document({}, AS_WRITTEN) : parseDocument(text, AS_WRITTEN);
    if (document.errors[0]) throw new Problem(document.errors[0].message);
    expandAliases(document);
    if (!document.has("imports")) document.set("imports", new YAMLSeq());
    document.addIn(["imports"], nodeOf(POWER_DRIVERS_FILE));
    this.#document = document;
  }

  get targets(): string[] {
    const targets = this.#document.get("targets");
    return isMap(targets) ? targets.items.filter(({ value }) => isMap(value)).map(({ key }) => String(key)) : [];
  }

  async connect(name: string, access: Access): Promise<void> {
    if (!this.targets.includes(name)) {
      const drivers = [
        ...((await access.serial()) ? [item("SerialDriver")] : []),
        ...(access.power ? [item("ExternalPowerDriver")] : []),
        ...(access.services.includes("ssh") ? [item("SSHDriver")] : []),
      ];
      this.#document.setIn(["targets", name], mapOf({ drivers: listOf(drivers) }));
    }
    const target = this.#document.getIn(["targets", name]) as YAMLMap;
    const { power } = access;
    const drivers = itemsOf(target.get("drivers")).map((one) =>
      power && POWER_DRIVER.test(one.cls) ? item(`Muster${one.cls}`, { name: textAt(one, "name"), ...power }) : one,
    );
    const resources = itemsOf(target.get("resources"));
    const isService = ({ cls }: Item): boolean => cls === "NetworkService";
    const isReplaced = ({ cls }: Item): boolean =>
      cls === "RemotePlace" || SERIAL_PORT.test(cls) || (power !== undefined && POWER_PORT.test(cls));
    const connected = [
      ...(await serialPorts(drivers, access)),
      ...(await networkServices(resources.filter(isService), drivers, access)),
      ...resources.filter((one) => !isService(one) && !isReplaced(one)),
    ];
    target.set("resources", listOf(connected));
    target.set("drivers", listOf(drivers));
  }

  toString(): string {
    return this.#document.toString({ lineWidth: 0 });
  }
}
