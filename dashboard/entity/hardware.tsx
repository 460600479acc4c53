import type { ComponentChildren, VNode } from "preact";
import type { Device } from "../../schemas/entities/fleet.ts";
import { capitalize } from "../ui/format.ts";
import { Facts, Panel } from "../ui/layout.tsx";

type Fields = Record<string, unknown>;

const POWER: Fields = { off: "Switched off", booting: "Starting" };

function isFields(value: unknown): value is Fields {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** Any JSON as words. A host may send fields of its own, in any shape. */
function inWords(value: unknown): string {
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (Array.isArray(value)) return value.map(inWords).join(isFields(value[0]) ? "; " : ", ");
  if (!isFields(value)) return `${value ?? ""}`;
  return Object.entries(value)
    .map(([name, inner]) => `${name}: ${isFields(inner) ? `(${inWords(inner)})` : inWords(inner)}`)
    .join(", ");
}

function text(value: unknown, style?: "mono"): ComponentChildren {
  const words = inWords(value);
  return words && <bdi class={style}>{words}</bdi>;
}

function usbId(ids: unknown): string {
  return isFields(ids) ? `${inWords(ids.vendor)}:${inWords(ids.product)}` : inWords(ids);
}

/** `if1` is interface 1, and `if1p2` is that one's third port. */
function portName(id: unknown): string {
  const [, number, port] = /^if(\d+)(?:p(\d+))?$/.exec(inWords(id)) ?? [];
  return number === undefined ? inWords(id) : `interface ${number}${port ? ` port ${port}` : ""}`;
}

function usbFacts(usb: Fields): Record<string, ComponentChildren> {
  const each = (list: unknown, describe: (item: unknown) => string): string[] => [list ?? []].flat().map(describe);
  return {
    Product: text(usb.product_name),
    Maker: text(usb.vendor_name),
    Kind: text(usb.kind),
    "USB id": text(usbId(usb), "mono"),
    "Also seen as": text(each(usb.other_looks, usbId), "mono"),
    Serial: text(usb.serial, "mono") || "None",
    Socket: text(usb.usb_port, "mono"),
    "Serial ports": text(each(usb.ports, portName)),
    "Known by": usb.tied === true && "Its socket, as it has no unique serial",
  };
}

/** What a device's host says it is made of. */
export function HardwarePanel({ device }: { device: Pick<Device, "driver"> }): VNode | null {
  const { usb, paths, power, ...others } = device.driver.metadata ?? {};
  const usbDevices = [usb ?? []].flat().filter((each) => isFields(each) && "vendor" in each) as Fields[];
  const ports = Object.entries(isFields(paths) ? paths : {});
  const unknown = Object.entries({ ...others, ...(!usbDevices[0] && { usb }), ...(!isFields(paths) && { paths }) });
  const facts = [
    ["Power", text(Object.hasOwn(POWER, inWords(power)) ? POWER[inWords(power)] : power)],
    ...unknown.map(([name, value]) => [capitalize(name.replaceAll("_", " ")), text(value)]),
    ...ports.map(([part, path]) => [ports.length > 1 || others.parts ? `Path of ${part}` : "Path", text(path, "mono")]),
  ].filter(([, value]) => value);
  if (facts.length + usbDevices.length === 0) return null;
  return (
    <Panel title="Hardware">
      {facts.length > 0 && <Facts facts={Object.fromEntries(facts)} />}
      {usbDevices.map((each, index) => (
        <Facts key={index} facts={usbFacts(each)} />
      ))}
    </Panel>
  );
}
