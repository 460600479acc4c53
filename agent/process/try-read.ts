import { accessSync, type Dirent, readdirSync, readFileSync, realpathSync } from "node:fs";
import { tryIgnoringCodes } from "../../system/try.ts";

/** The path is not there, or not for this user, or its process has just ended. */
const OUT_OF_REACH = ["ENOENT", "ENOTDIR", "EACCES", "EPERM", "ELOOP", "ESRCH", "EISDIR", "ENAMETOOLONG"];

/** Gives undefined if the path is out of reach. Any other error is thrown. */
export function ifReachable<T>(read: () => T): T | undefined {
  return tryIgnoringCodes(OUT_OF_REACH, read);
}

/** `mode` is as for `fs.access`. */
export function canAccess(path: string, mode: number): boolean {
  return ifReachable(() => accessSync(path, mode) ?? true) ?? false;
}

export function textOf(path: string): string {
  return ifReachable(() => readFileSync(path, "utf8")) ?? "";
}

export function entriesOf(folder: string): Dirent[] {
  return ifReachable(() => readdirSync(folder, { withFileTypes: true })) ?? [];
}

/** Those that exist, once each, with their links resolved. */
export function realPaths(paths: string[]): string[] {
  return [...new Set(paths.flatMap((path) => ifReachable(() => realpathSync.native(path)) ?? []))];
}

/** Whether a path is the folder or lies under it. Both are absolute and normalized. */
export function isWithin(path: string, folder: string): boolean {
  return path.startsWith(folder) && (folder === "/" || (path[folder.length] ?? "/") === "/");
}

export function processIds(): number[] {
  return readdirSync("/proc").map(Number).filter(Number.isInteger);
}
