import { dirname } from "node:path";
import { entriesOf, isWithin, realPaths } from "./try-read.ts";

/** The device files of the boards that an action has not leased. */
export interface OtherBoards {
  /** Their ttys and hidraw files. */
  ports: string[];
  /** Their files in /dev/bus/usb. */
  usbNodes: string[];
  /** Files that the action gets all the same, such as a part that its board shares. */
  except: string[];
  /** Which files its own board may come back under while the action runs. */
  newFiles: "none" | "usb" | "any";
}

/** What a host that cannot close the `masked` files tells its operator. */
export const BOARDS_STAY_OPEN =
  "The agent cannot make a mount namespace, so an action on a board that may re-enumerate can open other boards' " +
  "ports, and any action can open a board on a pty. To close them, run the agent as the service that " +
  "`muster agent install` writes, on a host that has user namespaces.";

/** Real paths. */
export interface ClosedFiles {
  /** Those that Landlock can deny. */
  denied: string[];
  /** Those that only a mount namespace can close. */
  masked: string[];
}

/** As `realPaths`. A large host has hundreds of files in a few folders, and a listing shows which are not links. */
function realFiles(paths: string[]): string[] {
  const plain = new Set<string>();
  for (const folder of realPaths([...new Set(paths.map(dirname))])) {
    for (const entry of entriesOf(folder)) if (!entry.isSymbolicLink()) plain.add(`${folder}/${entry.name}`);
  }
  return [
    ...new Set([...paths.filter((path) => plain.has(path)), ...realPaths(paths.filter((path) => !plain.has(path)))]),
  ];
}

/**
 * Landlock can allow a file that does not exist yet only by allowing its whole folder. So it denies nothing in a folder
 * where the action's board may get a new file, or in /dev/pts, where programs make terminals of their own. With
 * `sharedUsb`, a daemon that the action starts may come to serve every USB device, as adb's server does.
 */
export function closedFiles(boards: OtherBoards | undefined, granted: string[], sharedUsb: boolean): ClosedFiles {
  if (!boards) return { denied: [], masked: [] };
  const own = realPaths(boards.except);
  const closed = (paths: string[]): string[] =>
    realFiles(paths).filter((path) => !own.includes(path) && !granted.some((folder) => isWithin(path, folder)));
  const [ports, usbNodes] = [closed(boards.ports), sharedUsb ? [] : closed(boards.usbNodes)];
  const deniable = { none: [...ports, ...usbNodes], usb: ports, any: [] }[boards.newFiles];
  const denied = new Set(deniable.filter((path) => !isWithin(path, "/dev/pts")));
  return { denied: [...denied], masked: [...ports, ...usbNodes].filter((path) => !denied.has(path)) };
}
