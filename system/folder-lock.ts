import { closeSync, ftruncateSync, mkdirSync, readFileSync, writeSync } from "node:fs";
import { join } from "node:path";
import { messageOf, Problem } from "../schemas/errors.ts";
import { isSystemError, reportUnless } from "./bugs.ts";
import { openLocked } from "./file-lock.ts";
import { tryIgnoring } from "./try.ts";

export interface FolderLock {
  release(): void;
}

/**
 * Makes a private folder if need be, and claims it for this process. The kernel holds the lock, so it ends with the
 * process, however that ends. `owner` ("server", "agent") names the program in errors, and `flag` its folder's flag.
 */
export function lockFolder(folder: string, owner: string, flag: string): FolderLock {
  const path = join(folder, `${owner}.lock`);
  let descriptor: number | undefined;
  try {
    mkdirSync(folder, { recursive: true, mode: 0o700 });
    descriptor = openLocked(path);
  } catch (cause) {
    if (cause instanceof Problem) throw cause;
    throw new Problem(
      `The ${owner} cannot write to ${folder} (${messageOf(cause)}). Make it writable, or choose another with ${flag}.`,
      { cause },
    );
  }
  if (descriptor === undefined) {
    // Windows lets nobody else read it.
    const holder = tryIgnoring(isSystemError, () => readFileSync(path, "utf8").trim()) ?? "";
    throw new Problem(
      `Another Muster ${owner}${holder && ` (process ${holder})`} is using ${folder}. ` +
        `Stop it, or give this one its own ${flag}.`,
    );
  }
  try {
    ftruncateSync(descriptor);
    writeSync(descriptor, `${process.pid}\n`, 0);
  } catch (error) {
    // The id only improves a message. A full disk must not stop a program that has nothing to save.
    reportUnless(error, isSystemError);
  }
  return { release: () => closeSync(descriptor) };
}
