import type { Collection, Db } from "mongodb";
import { limits } from "../../schemas/limits.ts";
import { formatBytes } from "../../schemas/text.ts";
import { DiskFull, type DiskSpace } from "./disk-space.ts";

/** Counts what each key's and host's files take, and keeps that within the disk and within the owner's share of it. */
export class FileSpace {
  /** A crash between a write and its count leaves the count off by that write. A restore counts afresh. */
  readonly #usage: Collection<{ _id: string; bytes: number }>;
  readonly #disk: DiskSpace | undefined;

  /** Without `disk` nothing is refused, which suits files that are only being converted. */
  constructor(db: Db, disk?: DiskSpace) {
    this.#usage = db.collection("file_usage");
    this.#disk = disk;
  }

  /** Throws `DiskFull` unless the owner could store this much more now. */
  async require(owner: string, bytes: number): Promise<void> {
    await this.#disk?.require(bytes);
    await this.#requireShare(owner, bytes);
  }

  /** Runs a write of these items if they fit, and counts the ones that it returns. */
  async spend<Item>(
    owner: string,
    items: Item[],
    cost: (item: Item) => number,
    write: () => Promise<Item[]>,
  ): Promise<Item[]> {
    const total = (some: Item[]): number => some.reduce((sum, item) => sum + cost(item), 0);
    const withinShare = (): Promise<Item[]> => this.#requireShare(owner, total(items)).then(write);
    const written = await (this.#disk ? this.#disk.write(total(items), "file", withinShare) : write());
    if (written.length > 0) await this.#count(owner, total(written));
    return written;
  }

  refund(owner: string, bytes: number): Promise<void> {
    return this.#count(owner, -bytes);
  }

  async replaceUsage(usage: Map<string, number>): Promise<void> {
    await this.#usage.deleteMany({});
    if (usage.size > 0) await this.#usage.insertMany([...usage].map(([_id, bytes]) => ({ _id, bytes })));
  }

  /** It does not wait for the journal: the next write of the same upload does. */
  async #count(owner: string, bytes: number): Promise<void> {
    const writeConcern = { w: 1, journal: false };
    await this.#usage.updateOne({ _id: owner }, { $inc: { bytes } }, { upsert: true, writeConcern });
  }

  async #requireShare(owner: string, bytes: number): Promise<void> {
    const disk = bytes > 0 ? await this.#disk?.usage() : undefined;
    if (!disk) return;
    const used = Math.max(0, (await this.#usage.findOne({ _id: owner }))?.bytes ?? 0);
    const share = ((used + disk.roomBytes) * limits.fileSharePercent) / 100;
    if (used + bytes <= share) return;
    throw new DiskFull(
      `The files of ${owner} take ${formatBytes(used)}, and ${formatBytes(bytes)} more would pass its share of ` +
        `${formatBytes(share)}, which is ${limits.fileSharePercent}% of the space that it could use on the server. ` +
        "Free some space on the database's disk, enlarge it, or give the server a shorter --keep-files.",
    );
  }
}
