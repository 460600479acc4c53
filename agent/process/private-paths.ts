import { constants, readlinkSync, statSync } from "node:fs";
import { join, resolve } from "node:path";
import { codeCacheDir, defaultDataDir, defaultStateDir } from "../../system/user-folders.ts";
import { canAccess, entriesOf, ifReachable, processIds, realPaths, textOf } from "./try-read.ts";

const SEARCH_DEPTH = 4;
const FOLDERS_SEARCHED = 300;
const MARKER_FILES = ["ca-key.pem", "server.lock", "agent.lock"];
const NAMED_FOLDER = /[\0 ]--(?:data|state)-dir[=\0]([^\0]+)|\0--dbpath=([^\0]+)\/mongodb\/data\0/;

/** The names that Muster uses in a state or data folder, with their temporary files and backups. */
export const OWN_NAME =
  /^(identity|devices\.json|attempts$|cache$|last-good-config|muster-join|upgrade-re|agent(\.lock)?$|admin\.json|ca-key|server\.|mongodb$)/;

/** In folders that programs can otherwise read. File permissions keep these from all but root. */
const SYSTEM_SECRETS = [
  "/etc/shadow",
  "/etc/shadow-",
  "/etc/gshadow",
  "/etc/gshadow-",
  "/etc/ssl/private",
  "/etc/wireguard",
  "/etc/letsencrypt",
  "/etc/credstore",
  "/etc/NetworkManager/system-connections",
  "/etc/muster/server.env",
  "/etc/muster/proxy.env",
  "/etc/muster/muster-join.txt",
];

function foldersOfRunning(): string[] {
  return processIds().flatMap((pid) => {
    const [, flag, ofMongod] = NAMED_FOLDER.exec(textOf(`/proc/${pid}/cmdline`)) ?? [];
    const path = flag ?? ofMongod;
    if (!path) return [];
    const folders = realPaths([`/proc/${pid}/cwd`]).map((cwd) => resolve(cwd, path));
    // Other programs have flags of the same names.
    return folders.filter((folder) => entriesOf(folder).some(({ name }) => MARKER_FILES.includes(name)));
  });
}

/** Looks at the nearest folders first, and gives up in a large tree. */
function foldersUnder(root: string): string[] {
  const found: string[] = [];
  const queue = [{ folder: root, depth: 0 }];
  for (const { folder, depth } of queue) {
    const entries = entriesOf(folder);
    if (entries.some(({ name }) => MARKER_FILES.includes(name))) found.push(folder);
    for (const entry of depth < SEARCH_DEPTH ? entries : []) {
      if (!entry.isDirectory() || /^(\.git|node_modules|attempts)$/.test(entry.name)) continue;
      if (queue.length < FOLDERS_SEARCHED) queue.push({ folder: join(folder, entry.name), depth: depth + 1 });
    }
  }
  return found;
}

/** The real paths of state and data folders: those given, the usual ones, those in use, and those under the roots. */
export function musterFolders(known: string[], roots: string[]): string[] {
  const { MUSTER_DATA_DIR = "", MUSTER_STATE_DIR = "" } = process.env;
  const usual = [defaultDataDir, defaultStateDir, "/var/lib/muster", "/var/lib/muster-agent"];
  const fromEnv = [MUSTER_DATA_DIR, MUSTER_STATE_DIR].filter(Boolean);
  return realPaths([...known, ...usual, ...fromEnv, ...foldersOfRunning(), ...roots.flatMap(foldersUnder)]);
}

/** The files in which this process's output is saved, directly or by a `tee`. `muster up` prints a login link there. */
function savedOutput(): string[] {
  const targetOf = (link: string): string | undefined => ifReachable(() => readlinkSync(link));
  const output = targetOf("/proc/self/fd/1");
  const readers = output?.startsWith("pipe:")
    ? processIds().filter((pid) => targetOf(`/proc/${pid}/fd/0`) === output)
    : [];
  const opened = readers.flatMap((pid) => entriesOf(`/proc/${pid}/fd`).map(({ name }) => `/proc/${pid}/fd/${name}`));
  return ["/proc/self/fd/1", ...opened].filter((path) => ifReachable(() => statSync(path).isFile()));
}

/** The real paths of other secrets that the agent could read, and of the compiled code that it will run. */
export function secretFiles(): string[] {
  const hostKeys = entriesOf("/etc/ssh").flatMap(({ name }) => (name.endsWith("_key") ? `/etc/ssh/${name}` : []));
  const profile = process.env.MUSTER_PROFILE?.startsWith("/") ? [process.env.MUSTER_PROFILE] : [];
  const paths = realPaths([...SYSTEM_SECRETS, ...hostKeys, ...profile, codeCacheDir, ...savedOutput()]);
  return paths.filter((path) => canAccess(path, constants.R_OK));
}

/** Whether this user can reach a service that starts programs on request, outside any sandbox. */
export function hasControlSockets(): boolean {
  const user = process.geteuid?.();
  const paths = [
    `/run/user/${user}`,
    `/tmp/tmux-${user}`,
    "/run/docker.sock",
    "/var/lib/incus/unix.socket",
    "/var/snap/lxd/common/lxd/unix.socket",
  ];
  return user === 0 || paths.some((path) => canAccess(path, constants.W_OK));
}
