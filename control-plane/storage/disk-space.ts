import { hostname } from "node:os";
import { type Db, MongoServerError } from "mongodb";
import { MusterError } from "../../schemas/errors.ts";
import { formatBytes } from "../../schemas/text.ts";
import { type DiskSize, diskOf } from "../../system/disk-size.ts";

const MIB = 1024 * 1024;
/** About three journal files, which the private mongod makes smaller than the default. */
const LEAST_RESERVE = { private: 96 * MIB, external: 256 * MIB };
const MOST_RESERVE = 2048 * MIB;
/** Of the disk. It is also MongoDB's default for the oplog, which is at least `LEAST_OPLOG`. */
const RESERVE_SHARE = 0.05;
const LEAST_OPLOG = 990 * MIB;
/** The disk is measured again after this long, or this much written. */
const MEASUREMENT_LASTS_MS = 1000;
const MEASUREMENT_LASTS_BYTES = 4 * MIB;
/** Other uploads go on during a checkpoint, so one may not settle whether a write fits. */
const MOST_CHECKPOINTS = 3;
/** MongoDB makes a checkpoint every 60 s. That puts what it has cached on the disk, and removes the older journal. */
const CHECKPOINT_WITHIN_MS = 90_000;
const CHECKPOINT_RETRY_MS = 10_000;
const ADVICE = "Free some space there, enlarge the disk, or give the server a shorter --keep-files.";
const NOT_PERMITTED = new Set<unknown>([13 /* Unauthorized */, 59 /* CommandNotFound */, 8000 /* AtlasError */]);

/** Files stop at the reserve. Logs, which tell why a task failed, may use half of it. */
export type Content = "file" | "log";

export interface DiskUsage extends DiskSize {
  /** What files leave free for the fleet's own records. */
  reserveBytes: number;
  /** How much more of files fits. It includes what removed files left inside MongoDB's own, which never shrink. */
  roomBytes: number;
}

/** Repeating the request cannot help until someone frees space. */
export class DiskFull extends MusterError {
  constructor(message: string) {
    super("conflict", message);
  }
}

export interface Shortage {
  /** `low`: files will soon be refused. `full`: they are. */
  level: "low" | "full";
  message: string;
}

interface DiskSpaceOptions {
  /** The server's data folder, if it runs a private mongod there. */
  dataDir: string | undefined;
  /** Whether each write is also kept in an oplog. */
  replicated: boolean;
}

/**
 * Keeps files and logs from filling MongoDB's disk, on which mongod would abort. Other servers' writes show only in the
 * next measurement, and the reserve absorbs that. A MongoDB that does not tell its disk's size is taken to have room.
 */
export class DiskSpace {
  /** The collections that hold files' content. Space that is free inside them counts as room. */
  fileCollections: string[] = [];
  readonly #db: Db;
  readonly #dataDir: string | undefined;
  readonly #replicated: boolean;
  #inFlight = 0;
  /** Bytes that the disk may not show in full yet, by the period of `CHECKPOINT_WITHIN_MS` in which they were written. */
  readonly #recent = new Map<number, number>();
  #measurement: { at: number; writtenSince: number; usage: Promise<DiskUsage | undefined> } | undefined;
  #lastKnown: DiskSize | undefined;
  #checkpoint: Promise<void> | undefined;

  constructor(db: Db, { dataDir, replicated }: DiskSpaceOptions) {
    this.#db = db;
    this.#dataDir = dataDir;
    this.#replicated = replicated;
  }

  /** At most a second old. */
  usage(): Promise<DiskUsage | undefined> {
    if (!this.#measurement || performance.now() - this.#measurement.at > MEASUREMENT_LASTS_MS) {
      this.#measurement = { at: performance.now(), writtenSince: 0, usage: this.#measure() };
    }
    return this.#measurement.usage;
  }

  /** Needs no answer from MongoDB. For an external one, it is the last measurement. */
  get size(): DiskSize | undefined {
    return this.#dataDir ? diskOf(this.#dataDir) : this.#lastKnown;
  }

  /** What an operator should know, if the disk is short of space. */
  async shortage(): Promise<Shortage | undefined> {
    const usage = await this.usage();
    if (!usage || usage.roomBytes >= usage.reserveBytes) return undefined;
    const level = usage.roomBytes > 0 ? "low" : "full";
    const effect = level === "low" ? `Only ${formatBytes(usage.roomBytes)} more of files fits` : "Uploads are refused";
    return { level, message: `${effect}: ${this.#describe(usage)} ${ADVICE}` };
  }

  /** For a MongoDB that does not answer: the disk, if that may be why. */
  explainOutage(): string | undefined {
    const { size } = this;
    if (!size || size.freeBytes >= this.#leastReserve) return undefined;
    const free = `${formatBytes(size.freeBytes)} free${this.#dataDir ? "" : " when it last answered"}`;
    return `The server's database is down, and ${this.#name} is full (${free}). Free some space there.`;
  }

  /** Throws `DiskFull` unless an upload would fit now, beside what others have yet to store. Each part still needs `write`. */
  require(bytes: number, othersBytes = 0): Promise<void> {
    return this.#admit(bytes, "file", 0, othersBytes);
  }

  /** The room for files. If the journal may be all that keeps it below `wantedBytes`, a checkpoint frees that first. */
  async room(wantedBytes: number): Promise<number> {
    const measure = async (): Promise<number> => (await this.usage())?.roomBytes ?? Infinity;
    const roomBytes = await measure();
    if (roomBytes >= wantedBytes || roomBytes + this.#recentBytes() < wantedBytes) return roomBytes;
    await this.#flush();
    return measure();
  }

  /** Runs one write of a few MiB at most, or throws `DiskFull`. Its bytes count against every other write meanwhile. */
  async write<T>(bytes: number, content: Content, write: () => Promise<T>): Promise<T> {
    await this.#admit(bytes, content, bytes);
    try {
      return await write();
    } finally {
      this.#inFlight -= bytes;
      if (this.#measurement) this.#measurement.writtenSince += bytes;
      if ((this.#measurement?.writtenSince ?? 0) > MEASUREMENT_LASTS_BYTES) this.#measurement = undefined;
      const period = currentPeriod();
      this.#recent.set(period, (this.#recent.get(period) ?? 0) + bytes);
    }
  }

  async #admit(bytes: number, content: Content, held: number, othersBytes = 0): Promise<void> {
    for (let checkpoints = 0; bytes > 0; checkpoints++) {
      const usage = await this.usage();
      if (!usage) break;
      const { totalBytes, freeBytes, reserveBytes, roomBytes } = usage;
      const oplogBytes = this.#replicated ? Math.max(LEAST_OPLOG, totalBytes * RESERVE_SHARE) : 0;
      const stored = (size: number): number => size + Math.min(size, oplogBytes);
      const recent = stored(this.#recentBytes());
      // The journal takes a further copy until the next checkpoint, and cannot use what removed files left.
      const writing = stored(this.#inFlight + held) + this.#inFlight + held;
      const spare = Math.min(
        freeBytes - reserveBytes / 2 - writing,
        content === "file" ? roomBytes - stored(Math.max(this.#inFlight, othersBytes) + bytes) : Infinity,
      );
      if (spare >= recent) break;
      // A checkpoint frees the journal, and ends the doubt about how much of the recent writes the disk shows.
      if (checkpoints === MOST_CHECKPOINTS || spare + recent < 0)
        throw this.#refusal(bytes, content, usage, othersBytes);
      await this.#flush();
    }
    this.#inFlight += held;
  }

  #refusal(bytes: number, content: Content, usage: DiskUsage, othersBytes: number): DiskFull {
    const others = othersBytes > 0 ? `, beside ${formatBytes(othersBytes)} of uploads under way` : "";
    const what = `${formatBytes(bytes)} more of ${content}s${others}`;
    return new DiskFull(`The server has no room for ${what}: ${this.#describe(usage)} ${ADVICE}`);
  }

  #describe({ freeBytes, totalBytes, reserveBytes }: DiskUsage): string {
    const [free, total, reserve] = [freeBytes, totalBytes, reserveBytes].map(formatBytes);
    return `${this.#name} has ${free} of ${total} free, and ${reserve} is kept for the fleet's own records.`;
  }

  get #name(): string {
    return this.#dataDir ? `the disk of ${this.#dataDir} on ${hostname()}` : "the disk of its MongoDB";
  }

  get #leastReserve(): number {
    return LEAST_RESERVE[this.#dataDir ? "private" : "external"];
  }

  #recentBytes(): number {
    const oldest = currentPeriod() - 1;
    let total = 0;
    for (const [period, bytes] of this.#recent) {
      if (period < oldest) this.#recent.delete(period);
      else total += bytes;
    }
    return total;
  }

  #flush(): Promise<void> {
    this.#checkpoint ??= this.#makeCheckpoint().finally(() => {
      this.#checkpoint = undefined;
    });
    return this.#checkpoint;
  }

  async #makeCheckpoint(): Promise<void> {
    const covered = [...this.#recent];
    await this.#db.admin().command({ fsync: 1 }).catch(waitForOwnCheckpoint);
    for (const [period, bytes] of covered) this.#recent.set(period, (this.#recent.get(period) ?? bytes) - bytes);
    this.#measurement = undefined;
  }

  async #measure(): Promise<DiskUsage | undefined> {
    const [stats, ...reusable] = await Promise.all([
      this.#db.command({ dbStats: 1 }).catch(unlessNotPermitted),
      ...this.fileCollections.map((name) => this.#reusableIn(name)),
    ]);
    if (!(stats?.fsTotalSize > 0)) return undefined;
    const totalBytes = Number(stats?.fsTotalSize);
    const freeBytes = totalBytes - Number(stats?.fsUsedSize);
    this.#lastKnown = { totalBytes, freeBytes };
    const reserveBytes = Math.round(Math.min(Math.max(totalBytes * RESERVE_SHARE, this.#leastReserve), MOST_RESERVE));
    const roomBytes = reusable.reduce((sum, bytes) => sum + bytes, freeBytes - reserveBytes);
    return {
      totalBytes,
      freeBytes,
      reserveBytes,
      roomBytes: freeBytes > reserveBytes / 2 ? Math.max(0, roomBytes) : 0,
    };
  }

  async #reusableIn(name: string): Promise<number> {
    const pipeline = [{ $collStats: { storageStats: {} } }, { $project: { free: "$storageStats.freeStorageSize" } }];
    const stats = await this.#db
      .collection(name)
      .aggregate(pipeline, { readConcern: { level: "local" } })
      .next()
      .catch((error: unknown) => (codeOf(error) === 26 /* NamespaceNotFound */ ? null : unlessNotPermitted(error)));
    return Number(stats?.free ?? 0);
  }
}

function currentPeriod(): number {
  return Math.floor(performance.now() / CHECKPOINT_WITHIN_MS);
}

function codeOf(error: unknown): unknown {
  return error instanceof MongoServerError ? error.code : undefined;
}

function unlessNotPermitted(error: unknown): undefined {
  if (!NOT_PERMITTED.has(codeOf(error))) throw error;
}

/** A database user may lack the right to ask for a checkpoint. */
function waitForOwnCheckpoint(error: unknown): never {
  unlessNotPermitted(error);
  throw new MusterError(
    "rate_limited",
    "The disk of the server's database is nearly full until MongoDB trims its journal. Try again shortly.",
    CHECKPOINT_RETRY_MS,
  );
}
