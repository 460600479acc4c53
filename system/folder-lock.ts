import { closeSync, constants, ftruncateSync, mkdirSync, openSync, readFileSync, writeSync } from "node:fs";
import { join } from "node:path";
import { tryLock } from "fs-native-extensions";
import { messageOf, Problem } from "../schemas/errors.ts";
import { isSystemError, reportUnless } from "./bugs.ts";

export interface FolderLock {
  release(): void;
}

/**
 * Makes a private folder if need be, and claims it for this process. The kernel holds the lock, so it ends with the
 * process, however that ends. `owner` ("server", "agent") names the program in errors, and `flag` its folder's flag.
 */
export function lockFolder(folder: string, owner: string, flag: string): FolderLock {
  const path = join(folder, `${owner}.lock`);
  let descriptor: number;
  try {
    mkdirSync(folder, { recursive: true, mode: 0o700 });
    descriptor = openSync(path, constants.O_RDWR | constants.O_CREAT, 0o600);
  } catch (cause) {
    throw new Problem(
      `The ${owner} cannot write to ${folder} (${messageOf(cause)}). Make it writable, or choose another with ${flag}.`,
      { cause },
    );
  }
  // The lock is on a byte past the process id, which Windows would otherwise not let others read.
  if (!tryLock(descriptor, 1024, 1)) {
    const holder = readFileSync(descriptor, "utf8").trim();
    closeSync(descriptor);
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
