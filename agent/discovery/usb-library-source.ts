import { isLibraryError } from "../../system/bugs.ts";
import { tryIgnoring } from "../../system/try.ts";
import { classify, type UsbInterface } from "./classify.ts";
import { portId, type UsbDevice, type UsbSource, usbStrings } from "./usb-device.ts";

/** A device from `usb`. Reading a string or `configuration` may open it, and throws if another driver holds it. */
export interface ListedDevice {
  vendorId: number;
  productId: number;
  deviceClass: number;
  bus: string;
  address: number;
  ports: number[];
  readonly serialNumber?: string | null;
  readonly manufacturerName?: string | null;
  readonly productName?: string | null;
  readonly configuration?: {
    interfaces: {
      alternate: {
        interfaceClass: number;
        interfaceSubclass: number;
        interfaceProtocol: number;
        interfaceName?: string | null;
      };
    }[];
  } | null;
}

/** The fields used of a port from `serialport`. */
export interface ListedPort {
  path: string;
  vendorId?: string | undefined;
  productId?: string | undefined;
  serialNumber?: string | undefined;
  locationId?: string | undefined;
  pnpId?: string | undefined;
}

type Listing = () => Promise<[ListedDevice[], ListedPort[]]>;
type Reading = Omit<UsbDevice, "kind" | "ttys"> & { interfaces: UsbInterface[] };

async function listWithLibraries(): ReturnType<Listing> {
  const [{ nativeGetDevices }, { SerialPort }] = await Promise.all([import("usb/index.js"), import("serialport")]);
  return Promise.all([nativeGetDevices(), SerialPort.list()]);
}

function hex(value: number, digits: number): string {
  return value.toString(16).padStart(digits, "0");
}

function read(device: ListedDevice): Reading {
  const configuration = tryIgnoring(isLibraryError, () => device.configuration);
  const interfaces = (configuration?.interfaces ?? []).map(({ alternate }) => ({
    code: [alternate.interfaceClass, alternate.interfaceSubclass, alternate.interfaceProtocol]
      .map((field) => hex(field, 2))
      .join(":"),
    name: alternate.interfaceName ?? undefined,
  }));
  const busPath = `${device.bus}-${device.ports.join(".")}`;
  const strings = (["serialNumber", "manufacturerName", "productName"] as const).map((field) =>
    tryIgnoring(isLibraryError, () => device[field] ?? undefined),
  );
  return {
    ...usbStrings(...strings),
    vendor: hex(device.vendorId, 4),
    product: hex(device.productId, 4),
    usbPort: `usb${busPath}`,
    busPath,
    bus: Number.parseInt(device.bus, 16) || 0,
    address: device.address,
    interfaces: device.deviceClass === 9 ? [{ code: "09:00:00" }] : interfaces,
  };
}

/** macOS packs a location into eight hexadecimal digits: two for the bus, then one for each port on the way. */
function busPathOf({ locationId = "" }: ListedPort): string {
  const ports = [...locationId.slice(2).replace(/0+$/, "")].map((digit) => Number.parseInt(digit, 16));
  return `${locationId.slice(0, 2)}-${ports.join(".")}`;
}

/** A port that could belong to either of two devices is given to neither. */
function ownerOf(port: ListedPort, readings: Reading[]): Reading | undefined {
  const alike = readings.filter(
    ({ vendor, product }) => vendor === port.vendorId?.toLowerCase() && product === port.productId?.toLowerCase(),
  );
  return [
    alike,
    alike.filter(({ busPath }) => busPath === busPathOf(port)),
    alike.filter(({ rawSerial }) => rawSerial && rawSerial.toLowerCase() === port.serialNumber?.toLowerCase()),
  ].find((candidates) => candidates.length === 1)?.[0];
}

/** Discovery where there is no sysfs: devices from `usb`, joined with their ports from `serialport`. */
export class PortableSource implements UsbSource {
  readonly #list: Listing;
  #readings = new Map<string, Reading>();

  constructor(list: Listing = listWithLibraries) {
    this.#list = list;
  }

  /** There is no cheap fingerprint here. `usb` reports hot-plug events instead. */
  fingerprint(): string {
    return "";
  }

  async isUnchanged(): Promise<boolean> {
    return false;
  }

  async scan(): Promise<UsbDevice[]> {
    const [devices, ports] = await this.#list();
    this.#readings = new Map(
      devices.map((device) => {
        const enumeration = [device.bus, device.ports, device.address, device.vendorId, device.productId].join();
        return [enumeration, this.#readings.get(enumeration) ?? read(device)];
      }),
    );
    const readings = [...this.#readings.values()];
    const ttysOf = new Map<Reading | undefined, Record<string, string>>();
    for (const port of ports.toSorted((a, b) => a.path.localeCompare(b.path, "en", { numeric: true }))) {
      const owner = ownerOf(port, readings);
      const ttys = ttysOf.get(owner) ?? {};
      // Only Windows tells a port's interface. Elsewhere the ports are numbered in the order of their names.
      const named = /&MI_([0-9a-f]{2})/i.exec(port.pnpId ?? "")?.[1];
      // On macOS `serialport` lists the dial-in file, whose opening waits for a carrier. Tools need the call-out one.
      const path = port.path.replace(/^\/dev\/tty\./, "/dev/cu.");
      ttys[portId(named ? Number.parseInt(named, 16) : Object.keys(ttys).length)] = path;
      ttysOf.set(owner, ttys);
    }
    return readings.map((reading) => {
      const { interfaces, ...facts } = reading;
      const kind = classify({ ...reading, hasTty: ttysOf.has(reading), builtIn: false });
      return { ...facts, kind, ttys: ttysOf.get(reading) ?? {} };
    });
  }
}
