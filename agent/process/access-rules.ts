import { mkdirSync } from "node:fs";
import { homedir } from "node:os";
import { join, relative, resolve } from "node:path";
import { LRUCache } from "lru-cache";
import { Installation } from "../../system/releases/installation.ts";
import { tryIgnoringCodes } from "../../system/try.ts";
import { packageFolder } from "../../system/version.ts";
import type { AgentConfig } from "../config/schema.ts";
import { findExecutable } from "./executable.ts";
import type { AccessRule } from "./landlock.ts";
import { musterFolders, OWN_NAME, secretFiles } from "./private-paths.ts";
import { SYSTEM, toolPaths } from "./tool-paths.ts";
import { entriesOf, ifReachable, isWithin, realPaths } from "./try-read.ts";

/** resolv.conf is often a link into /run, and libusb reads udev's database. */
const SYSTEM_STATE = ["/proc", "/sys", "/run/udev", "/run/systemd/resolve", "/etc/resolv.conf", "/var/lib/usbutils"];
/** Python's semaphores, and serial ports' lock files. */
const SYSTEM_SCRATCH = ["/dev/shm", "/run/lock"];

/** What decides the paths that a device's programs get. */
export interface AccessPolicy {
  sandbox: AgentConfig["sandbox"];
  stateDir: string;
  /** A server's data folder that the agent is told of. */
  dataDir?: string | undefined;
  configDir: string;
  /** The config's file, if it may hold passwords. */
  secretConfig?: string | undefined;
  /** The files that the config's commands name by path, and the folders on each PATH that they get. */
  programs: string[];
  searchFolders: string[];
  /** The device's files, which a link or a test may keep outside /dev. */
  devicePaths: string[];
  /** Raw devices that the rules must deny, because no mount namespace hides them. */
  deniedDevices: string[];
  /** The files of other boards. */
  deniedBoards: string[];
}

/** The real paths of the grants that exist. */
export function grantedPaths(paths: string[] | undefined, configDir: string): string[] {
  return realPaths((paths ?? []).map((path) => resolve(configDir, path.replace(/^~(?=\/|$)/, homedir()))));
}

/** Landlock only adds access, so a folder that holds something denied is allowed entry by entry. */
function allowAround(path: string, access: AccessRule["access"], denied: string[]): AccessRule[] {
  const inside = denied.filter((each) => isWithin(each, path));
  if (inside.length === 0) return [{ path, access }];
  if (inside.includes(path)) return [];
  // A large host has hundreds of denied files in one folder.
  const closed = new Set(inside);
  const entries = entriesOf(path).filter((entry) => !entry.isSymbolicLink());
  const open = entries.map(({ name }) => `${path === "/" ? "" : path}/${name}`).filter((each) => !closed.has(each));
  // Python lists a script's folder to import what is beside it.
  return [{ path, access: "list" }, ...open.flatMap((each) => allowAround(each, access, inside))];
}

/** Never allows Muster's own files. Others in a state or data folder need a grant of that folder, or within it. */
function allow(path: string, access: AccessRule["access"], folders: string[], denied: string[]): AccessRule[] {
  const around = folders.filter((folder) => isWithin(path, folder));
  if (around.some((folder) => OWN_NAME.test(relative(folder, path).split("/")[0] as string))) return [];
  if (!folders.includes(path)) return allowAround(path, access, [...folders, ...denied]);
  const entries = entriesOf(path).filter((entry) => !entry.isSymbolicLink());
  return entries.flatMap(({ name }) => allow(join(path, name), access, folders, denied));
}

/** File permissions limit a plain user in /sys. Root gets only the switches for USB power and GPIO. */
function switchesInSys(): string[] {
  if (process.geteuid?.() !== 0) return ["/sys"];
  const within = (folder: string, wanted: RegExp, suffix = ""): string[] =>
    entriesOf(folder).flatMap(({ name }) => (wanted.test(name) ? `${folder}/${name}${suffix}` : []));
  return realPaths([
    "/sys/bus/usb",
    "/sys/class/gpio",
    ...within("/sys/bus/usb/devices", /^usb/),
    ...within("/sys/class/gpio", /^gpiochip/, "/../.."),
  ]);
}

export function hasAdb({ searchFolders, programs }: Pick<AccessPolicy, "searchFolders" | "programs">): boolean {
  return !!findExecutable("adb", searchFolders.join(":")) || programs.some((path) => path.endsWith("/adb"));
}

/** adb makes its key at first use, which it could not do in a home folder that it cannot write. */
function adbKeys(home: string, policy: AccessPolicy): string[] {
  const folder = join(home, ".android");
  if (hasAdb(policy)) {
    tryIgnoringCodes(["EEXIST", "EROFS", "ENOSPC"], () => ifReachable(() => mkdirSync(folder, { mode: 0o700 })));
  }
  return realPaths([folder]);
}

interface FoundPaths {
  tools: string[];
  folders: string[];
  secrets: string[];
}

/** Searching the disk takes longer than a short task, so tasks in quick succession share a search. */
const recentSearches = new LRUCache<string, FoundPaths>({ max: 16, ttl: 2000 });

function findPaths(policy: AccessPolicy, home: string, roots: string[]): FoundPaths {
  const { stateDir, dataDir, programs, searchFolders } = policy;
  const key = JSON.stringify([stateDir, programs, searchFolders, roots]);
  const known = recentSearches.get(key);
  if (known) return known;
  const found = {
    tools: toolPaths(searchFolders, programs, home),
    folders: musterFolders(dataDir ? [stateDir, dataDir] : [stateDir], [...roots, "/opt"]),
    secrets: secretFiles(),
  };
  recentSearches.set(key, found);
  return found;
}

/** Every path that a device's programs may reach, besides their own folders. */
export function accessRules(policy: AccessPolicy): AccessRule[] {
  const { sandbox, configDir } = policy;
  const [home = "/"] = realPaths([homedir()]);
  const [read, write] = [grantedPaths(sandbox?.read, configDir), grantedPaths(sandbox?.write, configDir)];
  const beside = realPaths([configDir]);
  const { tools, folders, secrets } = findPaths(policy, home, [...new Set([...beside, ...read, ...write])]);
  const denied = [...secrets, ...policy.deniedDevices].filter((path) => ![...read, ...write].includes(path));
  // A folder that programs may write stays whole: they could not create files in it otherwise.
  const unreadable = realPaths(policy.secretConfig ? [policy.secretConfig] : []).filter((path) => !read.includes(path));
  const grant = (access: AccessRule["access"], paths: string[], more: string[] = []): AccessRule[] =>
    paths.flatMap((path) =>
      allow(path, access, folders, [...denied, ...more, ...(access === "read" ? unreadable : [])]),
    );
  // A config in the home folder, or that folder on PATH, is no reason to give away ~/.ssh.
  const implied = [...beside, ...tools];
  const holdsHome = (path: string): boolean => isWithin(home, path);
  const dotFiles = implied.some(holdsHome) ? entriesOf(home).filter(({ name }) => name.startsWith(".")) : [];
  const personal = dotFiles.map(({ name }) => join(home, name));
  const ownCode = realPaths([Installation.holding(packageFolder)?.home ?? []].flat());
  return [
    ...grant("read", [...realPaths([...SYSTEM, ...SYSTEM_STATE]), ...read]),
    ...implied.flatMap((path) => grant("read", [path], holdsHome(path) ? personal : [])),
    ...grant("use", [...realPaths(["/dev", ...policy.devicePaths]), ...switchesInSys()], policy.deniedBoards),
    ...grant("write", [...realPaths(SYSTEM_SCRATCH), ...adbKeys(home, policy), ...write], ["/proc", ...ownCode]),
  ];
}
