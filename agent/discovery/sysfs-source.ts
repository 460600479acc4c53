import { existsSync, lstatSync, readdirSync, readFileSync, readlinkSync, statSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { basename, dirname, join, resolve } from "node:path";
import { isDeepStrictEqual } from "node:util";
import { messageOf } from "../../schemas/errors.ts";
import { isLibraryError, isSystemError, reportUnless } from "../../system/bugs.ts";
import { classify, type UsbInterface } from "./classify.ts";
import { portId, type UsbDevice, type UsbSource, type UsbStrings, usbStrings } from "./usb-device.ts";

const DEVICE_NAME = /^\d+-[\d.]+$/;
const HID_NAME = /^0003:/;
const SUPER_SPEED_MBPS = 5000;
/** The PCI ids of the Raspberry Pi 4's controller. The USB 2 halves of its sockets are behind a hub on port 1. */
const VL805 = "0x1106,0x3483";

/** What cannot change until the device enumerates again. */
interface Descriptors extends UsbStrings, Pick<UsbDevice, "vendor" | "product" | "usbPort" | "bus" | "address"> {
  builtIn: boolean;
}

interface Reading {
  enumeration: string;
  descriptors: Descriptors;
  device: UsbDevice;
}

function attribute(folder: string, name: string): string {
  return readFileSync(`${folder}/${name}`, "utf8").trim();
}

function optionalAttribute(folder: string, name: string): string | undefined {
  return existsSync(`${folder}/${name}`) ? attribute(folder, name) : undefined;
}

function linkName(path: string): string | undefined {
  return existsSync(path) ? basename(readlinkSync(path)) : undefined;
}

/** The kernel locks the device to give these, so a board stuck in a reset would stall a synchronous read. */
async function lockedString(folder: string, name: string): Promise<string | undefined> {
  if (!existsSync(`${folder}/${name}`)) return undefined;
  return (await readFile(`${folder}/${name}`, "utf8")).replace(/\n$/, "");
}

/** Names a socket by its controller's address, since bus numbers follow the order in which drivers load. */
function usbPortOf(link: string, bus: string, chain: string): string {
  const steps = readlinkSync(link).split("/");
  const above = steps.slice(0, steps.lastIndexOf(`usb${bus}`));
  // Controllers such as xhci-hcd.1.auto are numbered in that order too, but their parents have an address.
  const [parent, own = ""] = above.slice(-2);
  const controller = /^xhci-hcd\.|\.auto$/.test(own) && parent !== "platform" ? parent : own;
  if (Number(optionalAttribute(link, "speed") ?? 0) < SUPER_SPEED_MBPS) return `${controller}-${chain}`;
  // A USB 3 socket is two ports. It is named after its USB 2 half, which is where a bootloader would appear.
  // A hub is on both halves at once, so its fast half keeps a name of its own.
  if (attribute(link, "bDeviceClass") === "09") return `${controller}-ss${chain}`;
  const folder = resolve(dirname(link), above.join("/"));
  // The kernel pairs ports of equal depth, so here its peers are wrong or missing.
  if (["vendor", "device"].map((file) => optionalAttribute(folder, file)).join() === VL805)
    return `${controller}-1.${chain}`;
  const peer = linkName(`${link}/port/peer`);
  return `${controller}-${peer?.replace(/^(usb\d+-port|\d+-)/, "").replace("-port", ".") ?? `ss${chain}`}`;
}

async function readDescriptors(link: string, name: string): Promise<Descriptors> {
  const [bus, chain] = name.split("-") as [string, string];
  const strings = await Promise.all(["serial", "manufacturer", "product"].map((file) => lockedString(link, file)));
  return {
    ...usbStrings(...strings),
    vendor: attribute(link, "idVendor"),
    product: attribute(link, "idProduct"),
    usbPort: usbPortOf(link, bus, chain),
    bus: Number(bus),
    address: Number(attribute(link, "devnum")),
    // Behind a hub, "fixed" only means that the board carries its own hub.
    builtIn: !chain.includes(".") && optionalAttribute(link, "removable") === "fixed",
  };
}

/** Differs once a device has been plugged in again, however quickly. */
function enumerationOf(link: string): string {
  const { ino, ctimeMs } = statSync(`${link}/devnum`);
  return `${ino}:${ctimeMs}:${attribute(link, "devnum")}`;
}

/** Reads USB devices from Linux's sysfs. It needs no udev, and touches nothing under /dev. */
export class SysfsSource implements UsbSource {
  readonly #folder: string;
  readonly #ttyFolder: string;
  readonly #devRoot: string;
  readonly #kernelFolder: string;
  #readings: Map<string, Reading> | undefined;
  /** The kernel's count of events on any device, from before the last whole scan. */
  #events: string | undefined;

  constructor(sysfsRoot: string, devRoot: string) {
    this.#folder = join(sysfsRoot, "bus/usb/devices");
    this.#ttyFolder = join(sysfsRoot, "class/tty");
    this.#kernelFolder = join(sysfsRoot, "kernel");
    this.#devRoot = devRoot;
  }

  fingerprint(): string {
    try {
      const links = readdirSync(this.#folder).map((name) => {
        const link = DEVICE_NAME.test(name) && lstatSync(`${this.#folder}/${name}`);
        return link ? `${name}:${link.ino}:${link.ctimeMs}` : name;
      });
      return `${links.join()} ${readdirSync(this.#ttyFolder).join()}`;
    } catch (error) {
      reportUnless(error, isSystemError);
      return messageOf(error);
    }
  }

  async isUnchanged(devices: UsbDevice[]): Promise<boolean> {
    try {
      for (const device of devices) {
        if (!isDeepStrictEqual((await this.#read(device.busPath)).device, device)) return false;
      }
      return this.#events !== undefined && this.#events === this.#countEvents();
    } catch (error) {
      reportUnless(error, isLibraryError);
      return false;
    }
  }

  async scan(): Promise<UsbDevice[]> {
    this.#events = undefined;
    const events = this.#countEvents();
    const devices = await this.#readAll();
    this.#events = events;
    return devices;
  }

  #countEvents(): string | undefined {
    return optionalAttribute(this.#kernelFolder, "uevent_seqnum");
  }

  async #readAll(): Promise<UsbDevice[]> {
    // A machine with no USB bus has no such folder.
    if (!this.#readings && !existsSync(this.#folder)) return [];
    const names = readdirSync(this.#folder).filter((name) => DEVICE_NAME.test(name));
    const readings = new Map<string, Reading>();
    const fail = (name: string, error: unknown): void => {
      if (error instanceof Error) reportUnless(error, isLibraryError);
      const earlier = this.#readings?.get(name);
      if (!earlier || !existsSync(`${this.#folder}/${name}`)) readings.delete(name);
      else readings.set(name, { ...earlier, device: { ...earlier.device, unreadable: messageOf(error) } });
    };
    for (const name of names) {
      await this.#read(name).then(
        (reading) => readings.set(name, reading),
        (error) => fail(name, error),
      );
    }
    // A device that left during the scan could seem to have no serial number, or appear twice if it moved.
    for (const [name, { enumeration }] of readings) {
      try {
        if (enumerationOf(`${this.#folder}/${name}`) !== enumeration) fail(name, "it was plugged in again just now");
      } catch (error) {
        fail(name, error);
      }
    }
    this.#readings = readings;
    return [...readings.values()].map(({ device }) => device);
  }

  async #read(name: string): Promise<Reading> {
    const earlier = this.#readings?.get(name);
    const link = `${this.#folder}/${name}`;
    const enumeration = enumerationOf(link);
    const descriptors = earlier?.enumeration === enumeration ? earlier.descriptors : await readDescriptors(link, name);
    const interfaces: UsbInterface[] = [];
    const ttys: Record<string, string> = {};
    const hidraw: string[] = [];
    for (const entry of readdirSync(link)) {
      if (entry.startsWith(`${name}:`)) interfaces.push(this.#readInterface(`${link}/${entry}`, ttys, hidraw));
    }
    const { builtIn, ...facts } = descriptors;
    const numbers = [facts.bus, facts.address].map((number) => String(number).padStart(3, "0"));
    const device: UsbDevice = {
      ...facts,
      kind: classify({ ...descriptors, interfaces, hasTty: Object.keys(ttys).length > 0 }),
      busPath: name,
      ttys,
      ...(hidraw.length > 0 && { hidraw }),
      node: `${this.#devRoot}/bus/usb/${numbers.join("/")}`,
    };
    return { enumeration, descriptors, device };
  }

  /** Adds the interface's files to `ttys` and `hidraw`. */
  #readInterface(folder: string, ttys: Record<string, string>, hidraw: string[]): UsbInterface {
    const number = Number(folder.slice(folder.lastIndexOf(".") + 1));
    const entries = readdirSync(folder);
    for (const entry of entries) {
      // CDC-ACM keeps its tty in a folder called tty. A usb-serial driver makes a folder for each port.
      if (entry === "tty") {
        for (const tty of readdirSync(`${folder}/tty`)) ttys[portId(number)] = `${this.#devRoot}/${tty}`;
      } else if (entry.startsWith("tty")) {
        ttys[portId(number, Number(attribute(`${folder}/${entry}`, "port_number")))] = `${this.#devRoot}/${entry}`;
      } else if (HID_NAME.test(entry) && existsSync(`${folder}/${entry}/hidraw`)) {
        for (const name of readdirSync(`${folder}/${entry}/hidraw`)) hidraw.push(`${this.#devRoot}/${name}`);
      }
    }
    return {
      code: ["Class", "SubClass", "Protocol"].map((field) => attribute(folder, `bInterface${field}`)).join(":"),
      name: entries.includes("interface") ? attribute(folder, "interface") : undefined,
      driver: entries.includes("driver") ? basename(readlinkSync(`${folder}/driver`)) : undefined,
    };
  }
}
