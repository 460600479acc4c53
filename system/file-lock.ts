import { closeSync, constants, openSync } from "node:fs";
import { allocate, cFunction, checked } from "./libc.ts";
import { tryIgnoringCodes } from "./try.ts";

const F_OFD_SETLK = 37;
const F_WRLCK = 1;
/** macOS and the BSDs take a `flock` as they open the file. */
const O_EXLOCK = 0x20;
/** On Windows, libuv then shares the file with nobody. */
const UV_FS_O_EXLOCK = 0x1000_0000;

function lockWholeFile(descriptor: number): number {
  // In every layout of `struct flock` the type comes first, and zeros elsewhere mean the whole file.
  const lock = allocate(32);
  lock.writeInt16LE(F_WRLCK);
  return checked("fcntl", cFunction("int fcntl(int, int, void *)")(descriptor, F_OFD_SETLK, lock));
}

/**
 * Opens a private file and locks it, or gives undefined if it is locked already. The kernel holds the lock until the
 * descriptor is closed here and in every child that was given it.
 */
export function openLocked(path: string): number | undefined {
  const open = (flags = 0): number => openSync(path, constants.O_RDWR | constants.O_CREAT | flags, 0o600);
  if (process.platform === "win32") return tryIgnoringCodes(["EBUSY"], () => open(UV_FS_O_EXLOCK));
  if (process.platform !== "linux") return tryIgnoringCodes(["EAGAIN"], () => open(O_EXLOCK | constants.O_NONBLOCK));
  const descriptor = open();
  let locked = false;
  try {
    locked = tryIgnoringCodes(["EAGAIN", "EACCES"], () => lockWholeFile(descriptor)) !== undefined;
    return locked ? descriptor : undefined;
  } finally {
    if (!locked) closeSync(descriptor);
  }
}
