import { statfsSync } from "node:fs";
import { isSystemError } from "./bugs.ts";
import { tryIgnoring } from "./try.ts";

export interface DiskSize {
  totalBytes: number;
  /** What a user other than root may still write. It is 0 once the inodes have run out. */
  freeBytes: number;
}

/** The file system that holds a path. Undefined if the path is missing, or the file system tells no size. */
export function diskOf(path: string): DiskSize | undefined {
  const stats = tryIgnoring(isSystemError, () => statfsSync(path));
  if (!stats?.blocks) return undefined;
  // A file system with no fixed number of inodes reports none. One piece of work can take a few dozen.
  const outOfInodes = stats.files > 0 && stats.ffree < 32;
  return { totalBytes: stats.blocks * stats.bsize, freeBytes: outOfInodes ? 0 : stats.bavail * stats.bsize };
}
