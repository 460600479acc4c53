import { existsSync } from "node:fs";
import { basename, dirname, isAbsolute, join } from "node:path";
import { interpreterOf } from "./executable.ts";
import { entriesOf, isWithin, realPaths, textOf } from "./try-read.ts";

/** Where the system keeps its programs, their libraries and their settings. */
export const SYSTEM = "/usr /bin /sbin /lib /lib32 /lib64 /libx32 /etc /opt /snap /nix/store /gnu/store".split(" ");

/** What common tools keep in a home folder. None of it is a credential. */
const IN_HOME = [
  ".local/bin",
  ".local/lib",
  ".config/esptool",
  ".config/git/config",
  ".gitconfig",
  ".openocd",
  ".config/openocd",
  ".espressif",
  ".platformio/packages",
  ".platformio/platforms",
  ".arduino15/packages",
  ".local/share/cmsis-pack-manager",
  "esptool.cfg",
];
const PROGRAM_FOLDER = /^(s?bin|shims|condabin|\.bin)$/;
const PREFIX_MARKERS = ["lib", "libexec", "share", "versions", "installs", "pyvenv.cfg", ".package-lock.json"];

function isSystem(path: string): boolean {
  return SYSTEM.some((folder) => isWithin(path, folder));
}

/** The whole of a venv, conda environment or toolchain, given the folder of its programs. */
function installationOf(folder: string, home: string): string {
  const prefix = dirname(folder);
  const holdsMore = isWithin(home, prefix) || prefix === join(home, ".local");
  if (holdsMore || !PROGRAM_FOLDER.test(basename(folder))) return folder;
  return PREFIX_MARKERS.some((name) => existsSync(join(prefix, name))) ? prefix : folder;
}

/** The real paths, outside the system's, that the tools in these folders and these programs need to read. */
export function toolPaths(searchFolders: string[], programs: string[], home: string): string[] {
  const paths = new Set<string>();
  const visited = new Set<string>();

  function addProgram(path: string): void {
    // A venv's python is a link to another, and needs both installations.
    for (const file of [path, ...realPaths([path])]) {
      if (PROGRAM_FOLDER.test(basename(dirname(file)))) addFolder(dirname(file));
      else if (file !== path || programs.includes(path)) for (const real of realPaths([file])) paths.add(real);
    }
  }

  function addFolder(path: string): void {
    const [folder] = realPaths([path]);
    if (!folder || visited.has(folder) || isSystem(folder)) return;
    visited.add(folder);
    const installation = installationOf(folder, home);
    paths.add(installation);
    const base = /^home *= *(\/.*)$/m.exec(textOf(join(installation, "pyvenv.cfg")))?.[1];
    if (base) addFolder(base);
    // pipx, uv and npm put links on PATH to tools that live elsewhere.
    for (const entry of entriesOf(folder)) if (entry.isSymbolicLink()) addProgram(join(folder, entry.name));
  }

  for (const folder of searchFolders.filter(isAbsolute)) addFolder(folder);
  for (const program of programs.filter(existsSync)) {
    addProgram(program);
    const interpreter = interpreterOf(program);
    if (interpreter) addProgram(interpreter);
  }
  const all = [...paths, ...realPaths(IN_HOME.map((name) => join(home, name)))];
  return all.filter((path) => !isSystem(path) && !all.some((other) => other !== path && isWithin(path, other)));
}
