import { closeSync, lstatSync, openSync, readlinkSync } from "node:fs";
import { LRUCache } from "lru-cache";
import { reportBug } from "../../system/bugs.ts";
import { allocate, cString } from "../../system/libc.ts";
import { mayMount } from "./capabilities.ts";
import { spawnAfter } from "./native-spawn.ts";
import { type Call, callOnNewThread } from "./native-thread.ts";
import { createPipe } from "./pipes.ts";
import { textOf } from "./try-read.ts";

const CLONE_FS = 0x200;
const CLONE_NEWNS = 0x20000;
const MS_BIND = 0x1000;
const MS_REC = 0x4000;
const MS_SLAVE = 0x80000;
/** It has the same number on every architecture, and is older than Landlock. */
const MOUNT_SETATTR = 442;
const MOUNT_ATTR_NODEV = 4;
const NODES_PER_THREAD = 32;
const MOST_NAMESPACES = 64;

/** An empty file in the state folder of an agent whose mask works. */
export const MASK_WORKS_FILE = "closes-boards";

export function enterNamespace(descriptor: number): Call[] {
  return [
    ["unshare", CLONE_FS],
    ["setns", descriptor, CLONE_NEWNS],
  ];
}

export function hasOwnNamespace(pid: number): boolean {
  return readlinkSync(`/proc/${pid}/ns/mnt`) !== readlinkSync("/proc/self/ns/mnt");
}

/** A pty that is made again has the inode number of the last. */
function stampOf(path: string): string | undefined {
  const file = lstatSync(path, { throwIfNoEntry: false });
  return file && `${file.ino} ${file.ctimeMs}`;
}

function mountsOf(pid: number): { path: string; nodev: boolean; shared: boolean }[] {
  return [...textOf(`/proc/${pid}/mountinfo`).matchAll(/^(?:\S+ ){4}(\S+) (\S+)(.*?) - /gm)].map(
    ([, path = "", options = "", tags = ""]) => ({
      path: path.replace(/\\(\d{3})/g, (_, octal: string) => String.fromCharCode(Number.parseInt(octal, 8))),
      nodev: options.split(",").includes("nodev"),
      shared: tags.includes("shared:"),
    }),
  );
}

/**
 * Mounts each file over itself with `nodev`, in the holder's namespace, and says whether that worked. The paths lead
 * through the holder's root, so a thread that failed to enter the namespace can change no mount of the host's.
 */
function mask(holder: number, namespace: number, stamps: Map<string, string | undefined>): boolean {
  const inside = (path: string): Buffer => cString(`/proc/${holder}/root${path}`);
  callOnNewThread([...enterNamespace(namespace), ["mount", 0, inside("/"), 0, MS_REC | MS_SLAVE, 0]]);
  // A mount on a shared one would appear on the host too. In a chroot, the one that holds / is not listed.
  const copied = mountsOf(holder);
  if (copied.some(({ shared }) => shared) || !copied.some(({ path }) => path === "/")) return false;

  const attributes = allocate(32);
  attributes.writeUInt32LE(MOUNT_ATTR_NODEV);
  const close = (node: Buffer): Call[] => [
    ["mount", node, node, 0, MS_BIND, 0],
    ["syscall", MOUNT_SETATTR, 0, node, 0, attributes, attributes.length],
  ];
  for (const left = [...stamps.keys()]; left.length > 0; ) {
    callOnNewThread([...enterNamespace(namespace), ...left.splice(0, NODES_PER_THREAD).map(inside).flatMap(close)]);
  }
  const closed = new Set(mountsOf(holder).flatMap(({ path, nodev }) => (nodev ? path : [])));
  // A board may be unplugged meanwhile.
  return [...stamps].every(([path, stamp]) => closed.has(path) || !stamp || stampOf(path) !== stamp);
}

function createNamespace(stamps: Map<string, string | undefined>): number | undefined {
  // The shell only holds the namespace. It waits for input, and so ends if the agent does.
  const { reader, writer } = createPipe();
  const holder = spawnAfter([["unshare", CLONE_NEWNS]], ["/bin/sh"], [reader]);
  try {
    if (!holder || !hasOwnNamespace(holder.pid)) return undefined;
    const namespace = openSync(`/proc/${holder.pid}/ns/mnt`, "r");
    if (mask(holder.pid, namespace, stamps)) return namespace;
    closeSync(namespace);
    return undefined;
  } finally {
    holder?.kill().catch(reportBug);
    for (const end of [reader, writer]) closeSync(end);
  }
}

/**
 * Keeps mount namespaces in which some device files cannot be opened. Landlock can allow a tty that does not exist yet
 * only by allowing all of /dev, so this is what lets programs follow a board that re-enumerates, and no other.
 */
export class DeviceMask {
  readonly #allowed = mayMount();
  readonly #namespaces = new LRUCache<string, number>({
    max: MOST_NAMESPACES,
    dispose: (namespace) => closeSync(namespace),
  });

  /** A descriptor of the namespace, for the caller to close. Undefined if this user or container cannot make one. */
  open(nodes: string[]): number | undefined {
    if (nodes.length === 0 || !this.#allowed) return undefined;
    const stamps = new Map(nodes.map((path) => [path, stampOf(path)]));
    const key = JSON.stringify([...stamps]);
    const namespace = this.#namespaces.get(key) ?? createNamespace(stamps);
    if (namespace === undefined) return undefined;
    this.#namespaces.set(key, namespace);
    return openSync(`/proc/self/fd/${namespace}`, "r");
  }

  /** Finds out by trying, since a chroot or a container can refuse even a process that has the capabilities. */
  works(): boolean {
    const namespace = this.open(["/dev/null"]);
    if (namespace !== undefined) closeSync(namespace);
    return namespace !== undefined;
  }

  close(): void {
    this.#namespaces.clear();
  }
}
