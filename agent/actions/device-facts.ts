import { Problem } from "../../schemas/errors.ts";
import { isSerial } from "../config/placeholders.ts";
import { MAIN_PART } from "../discovery/device-spec.ts";
import type { Part } from "../discovery/resolve-devices.ts";
import type { UsbDevice } from "../discovery/usb-device.ts";

/** What is known of a device right now, by placeholder: `tty`, or with its part or port, `console.tty`. */
export type Facts = Map<string, string>;

/** An older ST-Link/V2 gives its serial number as twelve raw bytes, which tools write in hexadecimal. */
function serialOf({ vendor, product, rawSerial }: UsbDevice): string | undefined {
  const binary = vendor === "0483" && product === "3748" && rawSerial?.length === 12 && /\W/.test(rawSerial);
  return binary ? Buffer.from(rawSerial, "latin1").toString("hex").toUpperCase() : rawSerial?.replaceAll("\0", "");
}

function factsOfPart({ usb, ports, socket }: Part): Record<string, string | number | undefined> {
  const path = usb?.busPath ?? socket;
  const [, hub, hubPort] = /^(.+)[-.](\d+)$/.exec(path ?? "") ?? [];
  const serial = usb && serialOf(usb);
  const port = ports.length === 1 ? ports[0] : ports.find(({ name }) => name === "console");
  return {
    tty: port?.path,
    tty_url: port?.url ?? port?.path,
    serial,
    serial_unpadded: serial?.replace(/^0+(?=.)/, ""),
    vendor: usb?.vendor,
    product: usb?.product,
    usb_port: usb?.usbPort,
    usb_path: path,
    bus: usb?.bus,
    address: usb?.address,
    hub,
    hub_port: hubPort,
  };
}

/** A board of several parts has no unprefixed facts except its console's `tty`, since the part would be ambiguous. */
export function factsOf(parts: Part[]): Facts {
  const facts: Facts = new Map();
  for (const part of parts) {
    const prefixes = [...(parts.length === 1 ? [""] : []), ...(part.name === MAIN_PART ? [] : [`${part.name}.`])];
    for (const [key, value] of Object.entries(factsOfPart(part))) {
      for (const prefix of prefixes) if (value) facts.set(prefix + key, String(value));
    }
    for (const { name, path, url } of part.ports)
      if (path && name !== MAIN_PART) facts.set(`${name}.tty`, path).set(`${name}.tty_url`, url ?? path);
  }
  for (const key of ["tty", "tty_url"]) {
    const value = facts.get(`console.${key}`);
    if (value) facts.set(key, value);
  }
  return facts;
}

/** A missing fact is an error, since a tool that is not told its device takes the first that it finds. */
export function requireFacts(facts: Facts, names: string[], deviceName: string): void {
  const missing = names.find((name) => !facts.has(name));
  if (missing) {
    const known = [...facts.keys()].filter((name) => name.endsWith(missing.split(".").at(-1) as string));
    const advice = known.length > 0 ? `It has ${known.map((name) => `{${name}}`).join(", ")}.` : "Check its cable.";
    throw new Problem(`${deviceName} has no {${missing}} now, which the host's config needs. ${advice}`);
  }
  // Firmware chooses its own serial number, and `ssh` or `adb shell` would split one at a space.
  const unsafe = names.find((name) => isSerial(name) && !/^\w[\w.:-]*$/.test(facts.get(name) ?? ""));
  if (unsafe) {
    throw new Problem(`The {${unsafe}} of ${deviceName} could be misread by a tool. Pin the tool with {usb_path}.`);
  }
}
