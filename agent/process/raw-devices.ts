import { spawn } from "node:child_process";
import { once } from "node:events";
import { closeSync, constants, lstatSync, openSync } from "node:fs";
import { LRUCache } from "lru-cache";
import { reportBug } from "../../system/bugs.ts";
import { canAccess, entriesOf } from "./try-read.ts";

/** Beside block devices: what gives root a way to disks, memory, or the machine's own screen and keyboard. */
const RAW =
  /^(k?mem|port|kmsg|snapshot|uinput|vcs.*|nvme\d+|ng\d.*|sg\d+|bsg|mtd.*|ubi.*|mapper|zfs|(loop|btrfs)-control)$/;
/** Desktops open these to ordinary users. */
const REMOVABLE = /^(sr|fd)\d+$/;
/** A board may be unplugged meanwhile. */
const SCRIPT = `
for node; do mount --no-mtab --bind -o nodev "$node" "$node" || [ ! -e "$node" ] || exit; done
echo; read -r _`;
const MOST_NAMESPACES = 64;

/** The paths in /dev through which this user could get round file permissions. A plain user mostly has none. */
export function rawDevices(): string[] {
  const root = process.geteuid?.() === 0;
  return entriesOf("/dev")
    .filter((entry) => (entry.isBlockDevice() ? !REMOVABLE.test(entry.name) : root && RAW.test(entry.name)))
    .filter((entry) => !entry.isSymbolicLink())
    .map(({ name }) => `/dev/${name}`)
    .filter((path) => root || canAccess(path, constants.R_OK));
}

async function createNamespace(nodes: string[]): Promise<number | undefined> {
  const holder = spawn("unshare", ["--mount", "--propagation=slave", "/bin/sh", "-c", SCRIPT, "muster", ...nodes], {
    stdio: ["pipe", "pipe", "ignore"],
    env: { PATH: `/usr/bin:/bin:${process.env.PATH}` },
  });
  try {
    const ready = await Promise.race([once(holder.stdout, "data").then(() => true), once(holder, "close")]);
    return ready === true ? openSync(`/proc/${holder.pid}/ns/mnt`, "r") : undefined;
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code === "ENOENT") return undefined;
    throw error;
  } finally {
    holder.stdin.destroy();
  }
}

async function closeNamespace(pending: Promise<number | undefined>): Promise<void> {
  // A failure to make it has gone to whoever asked for it.
  const [made] = await Promise.allSettled([pending]);
  if (made.status === "fulfilled" && made.value !== undefined) closeSync(made.value);
}

/**
 * Keeps mount namespaces in which some device files cannot be opened. Landlock can allow a tty that does not exist yet
 * only by allowing all of /dev, so this is what lets root's programs follow a board that re-enumerates.
 */
export class DeviceMask {
  readonly #namespaces = new LRUCache<string, Promise<number | undefined>>({
    max: MOST_NAMESPACES,
    dispose: (namespace) => void closeNamespace(namespace).catch(reportBug),
  });

  /** A descriptor of the namespace, for the caller to close. Undefined if this user or container cannot make one. */
  async open(nodes: string[]): Promise<number | undefined> {
    if (nodes.length === 0 || process.geteuid?.() !== 0) return undefined;
    // A pty that is made again has the inode number of the last.
    const stamps = nodes.map((path) => lstatSync(path, { throwIfNoEntry: false }));
    const key = JSON.stringify([nodes, stamps.map((file) => [file?.ino, file?.ctimeMs])]);
    const pending = this.#namespaces.get(key) ?? createNamespace(nodes);
    this.#namespaces.set(key, pending);
    const namespace = await pending;
    return namespace === undefined ? undefined : openSync(`/proc/self/fd/${namespace}`, "r");
  }

  close(): void {
    this.#namespaces.clear();
  }
}
