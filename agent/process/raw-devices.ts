import { constants } from "node:fs";
import { canAccess, entriesOf } from "./try-read.ts";

/** Beside block devices: what gives root a way to disks, memory, or the machine's own screen and keyboard. */
const RAW =
  /^(k?mem|port|kmsg|snapshot|uinput|vcs.*|nvme\d+|ng\d.*|sg\d+|bsg|mtd.*|ubi.*|mapper|zfs|(loop|btrfs)-control)$/;
/** Desktops open these to ordinary users. */
const REMOVABLE = /^(sr|fd)\d+$/;

/** The paths in /dev through which this user could get round file permissions. A plain user mostly has none. */
export function rawDevices(): string[] {
  const root = process.geteuid?.() === 0;
  return entriesOf("/dev")
    .filter((entry) => (entry.isBlockDevice() ? !REMOVABLE.test(entry.name) : root && RAW.test(entry.name)))
    .filter((entry) => !entry.isSymbolicLink())
    .map(({ name }) => `/dev/${name}`)
    .filter((path) => root || canAccess(path, constants.R_OK));
}
