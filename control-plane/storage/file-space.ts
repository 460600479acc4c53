import { LRUCache } from "lru-cache";
import type { Collection, Db, Document } from "mongodb";
import pLimit from "p-limit";
import { limits } from "../../schemas/limits.ts";
import { formatBytes } from "../../schemas/text.ts";
import { DiskFull, type DiskSpace } from "./disk-space.ts";
import { payerOf } from "./file-owners.ts";

/** An upload that stands still for this long no longer keeps others out. */
const HOLD_MS = 30_000;
const MOST_HOLDS = 10_000;
/** As long as a measurement of the disk lasts. */
const USAGE_LASTS_MS = 1000;

/** What a chunk of a log was counted as, and against which key. Chunks from format 1 were not counted. */
export interface LogCharge {
  payer: string;
  bytes: number;
}

/** Counts what each key's inputs, outputs and logs take, and keeps that within the disk and within the key's share of it. */
export class FileSpace {
  /** A crash between a write and its count leaves the count off by that write. A restore counts afresh. */
  readonly #usage: Collection<{ _id: string; bytes: number }>;
  readonly #logs: Collection;
  readonly #disk: DiskSpace | undefined;
  /** What each upload that this server admitted has yet to store. Other servers' uploads show only as they are stored. */
  readonly #holds = new LRUCache<string, { payer: string; bytes: number }>({ max: MOST_HOLDS, ttl: HOLD_MS });
  /** What each key that is writing had stored after this server's last count. */
  readonly #counted = new LRUCache<string, number>({ max: MOST_HOLDS, ttl: USAGE_LASTS_MS });
  readonly #admitting = pLimit(1);

  /** Without `disk` nothing is refused, which suits files that are only being converted. */
  constructor(db: Db, disk?: DiskSpace) {
    this.#usage = db.collection("file_usage");
    this.#logs = db.collection("logs");
    this.#disk = disk;
  }

  /**
   * Holds space for new uploads, given by name and size, or throws `DiskFull` unless they fit beside those under way.
   * Otherwise uploads that fit only one at a time would all start, and all fail.
   */
  async admit(owner: string, uploads: Map<string, number>): Promise<void> {
    if (uploads.size === 0) return;
    const payer = payerOf(owner);
    const bytes = [...uploads.values()].reduce((sum, size) => sum + size, 0);
    await this.#admitting(async () => {
      const held = { own: 0, all: 0 };
      for (const [name, hold] of this.#holds.entries()) {
        if (uploads.has(name)) continue;
        held.all += hold.bytes;
        if (hold.payer === payer) held.own += hold.bytes;
      }
      await this.#disk?.require(bytes, held.all);
      await this.#requireShare(payer, bytes, held);
      for (const [name, size] of uploads) this.#holds.set(name, { payer, bytes: size });
    });
  }

  /** Renews an upload's hold, if it still has one, for no more than what it has left to store. */
  progress(upload: string, bytesLeft = Infinity): void {
    const hold = this.#holds.get(upload);
    if (hold && bytesLeft > 0) this.#holds.set(upload, { ...hold, bytes: Math.min(hold.bytes, bytesLeft) });
    else this.release(upload);
  }

  release(upload: string): void {
    this.#holds.delete(upload);
  }

  /** Runs a write of these items if they fit, and counts the ones that it returns. */
  async spend<Item>(
    owner: string,
    items: Item[],
    cost: (item: Item) => number,
    write: () => Promise<Item[]>,
  ): Promise<Item[]> {
    const total = (some: Item[]): number => some.reduce((sum, item) => sum + cost(item), 0);
    const withinShare = (): Promise<Item[]> => this.#requireShare(payerOf(owner), total(items)).then(write);
    const written = await (this.#disk ? this.#disk.write(total(items), "file", withinShare) : write());
    if (written.length > 0) await this.#count(owner, total(written));
    return written;
  }

  refund(owner: string, bytes: number): Promise<void> {
    return this.#count(owner, -bytes);
  }

  /** Runs a write of a log if the disk has room, and counts its charge if it resolves with true. */
  async spendOnLog(bytes: number, charge: LogCharge | undefined, write: () => Promise<boolean>): Promise<boolean> {
    const written = await (this.#disk ? this.#disk.write(bytes, "log", write) : write());
    if (written && charge) await this.#count(charge.payer, charge.bytes);
    return written;
  }

  /** Logs may also use half of the reserve, so they go on for a while after a key's files are refused. */
  async requireShareForLog({ payer, bytes }: LogCharge): Promise<void> {
    const { freeBytes = 0, reserveBytes = 0 } = (await this.#disk?.usage()) ?? {};
    const extraBytes = Math.max(0, Math.min(freeBytes, reserveBytes) - reserveBytes / 2);
    await this.#requireShare(payer, bytes, undefined, extraBytes);
  }

  /** What these chunks of logs were counted as, for each key. */
  chargesOfLogs(filter: Document = {}): Promise<LogCharge[]> {
    return this.#logs
      .aggregate<LogCharge>([
        { $match: { ...filter, charge: { $exists: true } } },
        { $group: { _id: "$charge.payer", bytes: { $sum: "$charge.bytes" } } },
        { $project: { _id: 0, payer: "$_id", bytes: 1 } },
      ])
      .toArray();
  }

  /** Takes what each owner's files take, and counts the logs afresh. */
  async replaceUsage(usage: Map<string, number>): Promise<void> {
    const totals = new Map((await this.chargesOfLogs()).map(({ payer, bytes }) => [payer, bytes]));
    for (const [owner, bytes] of usage) totals.set(payerOf(owner), (totals.get(payerOf(owner)) ?? 0) + bytes);
    this.#counted.clear();
    await this.#usage.deleteMany({});
    if (totals.size > 0) await this.#usage.insertMany([...totals].map(([_id, bytes]) => ({ _id, bytes })));
  }

  /** It does not wait for the journal: the next write of the same upload does. */
  async #count(owner: string, bytes: number): Promise<void> {
    const _id = payerOf(owner);
    const options = { upsert: true, returnDocument: "after", writeConcern: { w: 1, journal: false } } as const;
    this.#counted.set(_id, (await this.#usage.findOneAndUpdate({ _id }, { $inc: { bytes } }, options))?.bytes);
  }

  async #requireShare(payer: string, bytes: number, held = { own: 0, all: 0 }, extraBytes = 0): Promise<void> {
    if (!this.#disk || bytes === 0) return;
    const counted = this.#counted.get(payer) ?? (await this.#usage.findOne({ _id: payer }))?.bytes ?? 0;
    const used = Math.max(0, counted) + held.own;
    const fraction = limits.fileSharePercent / 100;
    const roomBytes = extraBytes + (await this.#disk.room((used + bytes) / fraction - used + held.all - extraBytes));
    const share = (used + Math.max(0, roomBytes - held.all)) * fraction;
    if (used + bytes <= share) return;
    throw new DiskFull(
      `The files and logs of ${payer} take ${formatBytes(used)}${held.own > 0 ? " with its uploads under way" : ""}, and ` +
        `${formatBytes(bytes)} more would pass its share of ${formatBytes(share)}, which is ` +
        `${limits.fileSharePercent}% of the space that it could use on the server. ` +
        "Free some space on the database's disk, enlarge it, or give the server a shorter --keep-files.",
    );
  }
}
