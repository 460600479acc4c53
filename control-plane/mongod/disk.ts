import { randomBytes } from "node:crypto";
import { existsSync } from "node:fs";
import { readdir, rm } from "node:fs/promises";
import { join } from "node:path";
import { Problem } from "../../schemas/errors.ts";
import { formatBytes } from "../../schemas/text.ts";
import { ignoring, isSystemError } from "../../system/bugs.ts";
import { diskOf } from "../../system/disk-size.ts";
import { writeDurably } from "../../system/durable-file.ts";

const MIB = 1024 * 1024;
/** Room for two journal files and a checkpoint. With less free, a failure of mongod is put down to the disk. */
const NEEDED_MIB = 96;
const SPARE = "spare-space";

/** The private mongod cannot run until there is room. */
export class MongodDiskFull extends Problem {}

/** Why mongod cannot be relied on, if the disk of its folder is full. */
export function fullDisk(folder: string): MongodDiskFull | undefined {
  const freeBytes = diskOf(folder)?.freeBytes ?? Infinity;
  if (freeBytes >= NEEDED_MIB * MIB) return undefined;
  return new MongodDiskFull(
    `The disk of ${folder} is full: it has ${formatBytes(freeBytes)} free, and MongoDB needs ${NEEDED_MIB} MiB. ` +
      "Free some space there, or enlarge the disk, but remove nothing inside that folder. No stored data is lost.",
  );
}

/** Sets space aside for `releaseSpareSpace`, if there is plenty. */
export async function keepSpareSpace(folder: string): Promise<void> {
  if (existsSync(join(folder, SPARE))) return;
  // A kill may have left part of one.
  await releaseSpareSpace(folder);
  if ((diskOf(folder)?.freeBytes ?? 0) < 3 * NEEDED_MIB * MIB) return;
  // Zeros would take no space on a file system that compresses.
  const block = randomBytes(MIB);
  async function* blocks(): AsyncIterable<Buffer> {
    for (let count = 0; count < NEEDED_MIB; count++) yield block;
  }
  await writeDurably(join(folder, SPARE), blocks()).catch(ignoring(isSystemError));
}

/** Lets mongod start on a disk that something else has filled, so that the fleet goes on and can be backed up. */
export async function releaseSpareSpace(folder: string): Promise<void> {
  const names = (await readdir(folder).catch(ignoring(isSystemError))) ?? [];
  for (const name of names.filter((name) => name.startsWith(SPARE))) {
    await rm(join(folder, name), { force: true }).catch(ignoring(isSystemError));
  }
}
