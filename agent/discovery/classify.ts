import type { UsbKind } from "../config/schema.ts";
import type { UsbIds } from "./usb-device.ts";

export interface UsbInterface {
  /** Class, subclass and protocol in hexadecimal, such as ff:42:01. */
  code: string;
  name?: string | undefined;
  driver?: string | undefined;
}

export interface UsbTraits {
  vendor: string;
  product: string;
  productName?: string | undefined;
  interfaces: UsbInterface[];
  hasTty: boolean;
  /** Soldered to the computer's own controller, as a laptop's modem is. */
  builtIn: boolean;
}

/** RP2040 and RP2350. They appear as disks. */
const BOOT_ROMS = /^2e8a:(0003|000f)$/;

/** Probes that do not call themselves CMSIS-DAP. */
const PROBES = [
  /^0483:37(44|48|4[abdef]|5[2-57])$/, // ST-Link
  /^1366:/, // SEGGER J-Link
  /^1d50:6018$/, // Black Magic Probe
  /^15ba:00(03|04|1e|2a|2b)$/, // Olimex
  /^0451:bef[34]$/, // TI XDS110
  /^1cbe:00fd$/, // TI ICDI
  /^1a86:801[02]$/, // WCH-Link
  /^09fb:60(01|10)$/, // Altera USB-Blaster
  /^16c0:05dc$/, // USBasp
];

const FTDI = "0403";
const MODEM_DRIVERS = ["option", "qcserial", "sierra"];

export function classify({ vendor, product, productName, interfaces, hasTty, builtIn }: UsbTraits): UsbKind {
  const ids = `${vendor}:${product}`;
  const has = (code: RegExp): boolean => interfaces.some((each) => code.test(each.code));
  if (has(/^09/)) return "hub";
  if (builtIn) return "builtin";
  if (BOOT_ROMS.test(ids)) return "bootrom";
  const names = [productName, ...interfaces.map(({ name }) => name)];
  if (PROBES.some((probe) => probe.test(ids)) || names.some((name) => name?.includes("CMSIS-DAP"))) return "probe";
  // A cellular modem has ttys, and often ADB, but it is a network adapter and may be the host's own uplink.
  if (interfaces.length > 1 && interfaces.some(({ driver }) => MODEM_DRIVERS.includes(driver ?? ""))) return "other";
  if (has(/^ff:42:01/)) return "adb";
  if (has(/^ff:42:03/)) return "fastboot";
  // Webcams and headsets offer DFU's run-time protocol beside their real work.
  if (has(/^fe:01:02/) || (has(/^fe:01/) && !has(/^(?!fe)/))) return "dfu";
  // With protocol ff, this class is RNDIS networking.
  if (has(/^02:02:(?!ff)/)) return "acm";
  // JTAG tools detach FTDI's driver, and its ttys with it.
  return hasTty || vendor === FTDI ? "serial" : "other";
}

export function enrollsByDefault({ kind }: UsbIds): boolean {
  return kind !== "hub" && kind !== "builtin" && kind !== "other";
}

export function isBootloader({ kind }: UsbIds): boolean {
  return kind === "dfu" || kind === "fastboot" || kind === "bootrom";
}

/** Every RP2040 boot ROM of one revision gives the same serial number. */
export function isAnonymousRom({ vendor, product }: UsbIds): boolean {
  return vendor === "2e8a" && product === "0003";
}

/** Factory default serial numbers: zeros, 0001 (CP210x), counting digits, and that of cloned FT232Rs. */
const PLACEHOLDER_SERIAL = /^(0*1?|f{4,}|0?1234(5(6(7(8(90?)?)?)?)?)?(ab(cdef)?)?|A50285BI)$/i;

export function hasOwnSerial(ids: UsbIds): boolean {
  return !PLACEHOLDER_SERIAL.test(ids.serial ?? "") && !isAnonymousRom(ids);
}
