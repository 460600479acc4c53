import { existsSync, readdirSync, readFileSync, readlinkSync } from "node:fs";
import { basename, join } from "node:path";
import { isLibraryError } from "../../system/bugs.ts";
import { tryIgnoring } from "../../system/try.ts";

/** What tells this machine from others of its model, by source: `dmi_uuid`, `mac:eth0` and so on. */
export type HardwareIds = Record<string, string>;

const MAC = "mac:";
const SERIAL_FILES = {
  dmi_serial: "sys/class/dmi/id/product_serial",
  device_tree_serial: "sys/firmware/devicetree/base/serial-number",
  board_serial: "sys/class/dmi/id/board_serial",
  dmi_uuid: "sys/class/dmi/id/product_uuid",
};
const CONTAINER_MARKERS = [".dockerenv", "run/.containerenv", "run/systemd/container", "run/secrets/kubernetes.io"];
/** An adapter on any other bus is pluggable or virtual, and its address says nothing about the machine. */
const BUILT_IN_BUSES = ["pci", "platform", "sdio"];
/** What firmware says when its maker set no serial. */
const PLACEHOLDERS = [
  /^[0fx\s.:-]*$/i,
  /^(none|n\/a|unknown|invalid|empty|0?123456789?0?)$/i,
  /o\.?e\.?m\b|default|serial|\bnot\b/i,
  /^03000200-0400-0500-0006-000700080009$/,
];

const rooted = (...path: string[]): string => join(process.env.MUSTER_HARDWARE_ROOT ?? "/", ...path);

/** Most sources are absent on any one machine, and only root can read some. */
function textOf(...path: string[]): string {
  return tryIgnoring(isLibraryError, () => readFileSync(rooted(...path), "latin1")) ?? "";
}

function serials(): [string, string][] {
  const found = Object.entries(SERIAL_FILES).map(([source, path]): [string, string] => [source, textOf(path)]);
  found.push(["cpu_serial", /^Serial\s*:(.*)$/m.exec(textOf("proc/cpuinfo"))?.[1] ?? ""]);
  return found.flatMap(([source, text]): [string, string][] => {
    const printable = text.replace(/[^ -~]/g, "");
    const serial = printable.trim().slice(0, 128);
    return PLACEHOLDERS.some((placeholder) => placeholder.test(serial)) ? [] : [[source, serial]];
  });
}

function permanentMacs(): [string, string][] {
  return (tryIgnoring(isLibraryError, () => readdirSync(rooted("sys/class/net"))) ?? []).flatMap(
    (adapter): [string, string][] => {
      const folder = join("sys/class/net", adapter);
      const bus = basename(tryIgnoring(isLibraryError, () => readlinkSync(rooted(folder, "device/subsystem"))) ?? "");
      const address = textOf(folder, "address").trim();
      // Bit 1 of the first byte marks an address that software made up.
      const burntIn = textOf(folder, "addr_assign_type").trim() === "0" && (Number.parseInt(address, 16) & 2) === 0;
      return BUILT_IN_BUSES.includes(bus) && burntIn && /[1-9a-f]/.test(address) ? [[MAC + adapter, address]] : [];
    },
  );
}

/** The serial to show an operator who decides whether to admit this machine. */
export function hardwareSerial(): string | undefined {
  return serials()[0]?.[1];
}

/** Empty in a container, which may rightly be started on any machine, and on systems other than Linux. */
export function readHardware(): HardwareIds {
  if (CONTAINER_MARKERS.some((marker) => existsSync(rooted(marker)))) return {};
  return Object.fromEntries([...serials(), ...permanentMacs()]);
}

/** Describes the change that proves this to be another machine. An id that only one side has proves nothing. */
export function hardwareChange(saved: HardwareIds, now: HardwareIds): string | undefined {
  const shared = Object.keys(now).filter((source) => source in saved);
  const sharedSerials = shared.filter((source) => !source.startsWith(MAC));
  // Adapters are renamed and replaced, so they count only without a serial, and only if none of them is left.
  const anyIdRemains = Object.values(now).some((id) => Object.values(saved).includes(id));
  const compared = sharedSerials.length > 0 || anyIdRemains ? sharedSerials : shared;
  const changed = compared.find((source) => saved[source] !== now[source]);
  return changed && `${changed} was ${saved[changed]} and is now ${now[changed]}`;
}
