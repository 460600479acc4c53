import { spawn } from "node:child_process";
import { once } from "node:events";
import { closeSync, constants, lstatSync, openSync } from "node:fs";
import { canAccess, entriesOf } from "./try-read.ts";

/** Beside block devices: what gives root a way to disks, memory, or the machine's own screen and keyboard. */
const RAW =
  /^(k?mem|port|kmsg|snapshot|uinput|vcs.*|nvme\d+|ng\d.*|sg\d+|bsg|mtd.*|ubi.*|mapper|zfs|(loop|btrfs)-control)$/;
/** Desktops open these to ordinary users. */
const REMOVABLE = /^(sr|fd)\d+$/;
const SCRIPT = `for node; do mount --no-mtab --bind -o nodev "$node" "$node" || exit; done; echo; read -r _`;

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

/**
 * Keeps a mount namespace in which raw devices cannot be opened. Landlock can allow a tty that does not exist yet only
 * by allowing all of /dev, so this is what lets root's programs follow a board that re-enumerates.
 */
export class DeviceMask {
  #current: { key: string; namespace: Promise<number | undefined> } | undefined;

  /** A descriptor of the namespace, for the caller to close. Undefined if this user or container cannot make one. */
  async open(nodes: string[]): Promise<number | undefined> {
    if (nodes.length === 0 || process.geteuid?.() !== 0) return undefined;
    const key = nodes.map((path) => `${path} ${lstatSync(path, { throwIfNoEntry: false })?.ino}`).join();
    if (this.#current?.key !== key) {
      void this.close();
      this.#current = { key, namespace: createNamespace(nodes) };
    }
    const namespace = await this.#current.namespace;
    return namespace === undefined ? undefined : openSync(`/proc/self/fd/${namespace}`, "r");
  }

  async close(): Promise<void> {
    const pending = this.#current?.namespace;
    this.#current = undefined;
    // A failure to make it has gone to whoever asked for it.
    const [made] = await Promise.allSettled([pending]);
    if (made.status === "fulfilled" && made.value !== undefined) closeSync(made.value);
  }
}
