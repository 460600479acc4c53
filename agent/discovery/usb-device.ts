import { createHash } from "node:crypto";
import type { UsbKind } from "../config/schema.ts";

/** The ids that a USB device reports. A board has several sets if it has a bootloader, or is given other firmware. */
export interface UsbIds {
  vendor: string;
  product: string;
  /** Printable and bounded: see `printableSerial`. */
  serial?: string | undefined;
  kind: UsbKind;
}

/** A USB device as it is attached right now. */
export interface UsbDevice extends UsbIds {
  /** The serial number exactly as the system gives it, for tools that look for it. */
  rawSerial?: string | undefined;
  vendorName?: string | undefined;
  productName?: string | undefined;
  /** The physical socket: the controller, then the port numbers from it. It lasts across reboots. */
  usbPort: string;
  /** The same socket by its current bus number, such as 1-8.2, as dfu-util, uhubctl and OpenOCD take it. */
  busPath: string;
  bus: number;
  address: number;
  /** The path of each serial port, by an id that lasts: `if1` for interface 1, `if1p2` for that one's third port. */
  ttys: Record<string, string>;
  /** The file through which libusb reaches the device, on Linux. */
  node?: string;
  /** Its hidraw files, if it has any, as a CMSIS-DAP v1 probe does. */
  hidraw?: string[];
  /** Why the latest scan could not read the device. The other fields are then from an earlier scan. */
  unreadable?: string;
}

export interface UsbSource {
  /** Rejects if it cannot tell what is attached: a failed scan is not an empty one. Never opens a serial port. */
  scan(): Promise<UsbDevice[]>;
  /** Whether a scan is sure to find what the last one did. It reads only these devices again, so it may not know. */
  isUnchanged(devices: UsbDevice[]): Promise<boolean>;
  /** Far cheaper than a scan, and different whenever something was plugged or unplugged. */
  fingerprint(): string;
}

const SERIAL_LENGTH = 64;
const NAME_LENGTH = 64;

/** Serial numbers that differ stay different, whatever bytes they hold. */
function printableSerial(raw: string): string | undefined {
  const text = raw
    .trim()
    .replace(/[^ -~]/g, (character) => `%${character.charCodeAt(0).toString(16).padStart(2, "0")}`);
  if (text.length <= SERIAL_LENGTH) return text || undefined;
  return `${text.slice(0, SERIAL_LENGTH - 17)}~${createHash("sha256").update(raw).digest("hex").slice(0, 16)}`;
}

/** Text of at most `length` UTF-16 units with nothing that the server would refuse or a terminal obey. */
export function printableText(raw: string, length: number): string {
  return raw
    .slice(0, length)
    .replace(/[\p{Cc}\p{Cs}\p{Bidi_Control}\s\uFFFD]+/gu, " ")
    .trim();
}

export type UsbStrings = Pick<UsbDevice, "serial" | "rawSerial" | "vendorName" | "productName">;

export function usbStrings(serial = "", vendorName = "", productName = ""): UsbStrings {
  return {
    serial: printableSerial(serial),
    rawSerial: serial || undefined,
    vendorName: printableText(vendorName, NAME_LENGTH) || undefined,
    productName: printableText(productName, NAME_LENGTH) || undefined,
  };
}

export function portId(interfaceNumber: number, portNumber = 0): string {
  return portNumber === 0 ? `if${interfaceNumber}` : `if${interfaceNumber}p${portNumber}`;
}
