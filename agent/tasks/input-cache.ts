import { constants } from "node:fs";
import { access, copyFile, mkdir, readdir, rename, rm, stat, statfs, utimes } from "node:fs/promises";
import { dirname, join } from "node:path";
import pLimit, { type LimitFunction } from "p-limit";
import type { DownloadFile } from "../../client/files/partial-file.ts";
import type { FileDigest } from "../../schemas/protocol/pieces.ts";
import { unlessAborted, within } from "../../system/async.ts";
import { ignoring, isSystemError, reportUnless } from "../../system/bugs.ts";

const MOST_FILES = 4096;
/** What the cache leaves free for work. It is about what an action can write between two looks at the disk. */
const RESERVE_BYTES = 256 * 1024 * 1024;
const LOOK_EVERY_MS = 250;
/** A download looks for pieces in this many cached files, those nearest to it in size. */
const MOST_BASES = 16;
const LEAST_SIZE_RATIO = 1 / 16;
/** A smaller file is cut into pieces again faster than a list of them is worth. */
const LISTED_FROM_BYTES = 1024 * 1024;
const [PARTIAL, LIST] = [".part", ".list"];

/** What the cache has under one SHA-256: the file or part of it, and the list of its pieces. */
interface Entry {
  sha256: string;
  bytes: number;
  usedAt: number;
  whole: boolean;
}

function sha256Of(name: string): string {
  return name.replace(/\.(part|list)$/, "");
}

/**
 * An LRU cache of input files, by SHA-256, which also holds unfinished downloads. Each attempt gets its own copy, which
 * is verified, so neither an action nor a crash can spoil another's input through the cache. It takes only space that
 * work does not need: no more than it leaves free, and none of the last `RESERVE_BYTES`.
 */
export class InputCache {
  readonly #folder: string;
  readonly #limitBytes: () => number;
  /** One mutex for each SHA-256 in use, so that a file that several attempts want is downloaded once. */
  readonly #fileMutexes = new Map<string, LimitFunction>();
  readonly #evictionMutex = pLimit(1);
  /** What the cache held when it was last listed, or unknown. */
  #heldBytes = Infinity;
  #watching = false;

  constructor(folder: string, limitBytes: () => number) {
    this.#folder = folder;
    this.#limitBytes = limitBytes;
  }

  /** Puts the file at `path`. If it is not cached, `download` is told where to put it and what it may resemble. */
  async provide(
    file: FileDigest,
    path: string,
    download: (target: DownloadFile) => Promise<void>,
    signal: AbortSignal,
  ): Promise<void> {
    const mutex = this.#fileMutexes.get(file.sha256) ?? pLimit(1);
    this.#fileMutexes.set(file.sha256, mutex);
    const provided = mutex(async () => {
      try {
        signal.throwIfAborted();
        await this.#evict(file.size, 0);
        if (await this.#copyOut(file, path)) return;
        await download(await this.#targetFor(file, path))
          .then(() => this.#store(file, path))
          // In turn, since an eviction under way has left this download out of its total.
          .finally(() => this.#evictionMutex(() => (this.#heldBytes = Infinity)));
      } finally {
        if (mutex.pendingCount === 0) this.#fileMutexes.delete(file.sha256);
      }
    });
    await unlessAborted(provided, signal);
    await this.makeRoom();
  }

  /** Evicts files so that work has room. It never rejects. */
  async makeRoom(): Promise<void> {
    const held = this.#heldBytes;
    if (held === Infinity || (held > 0 && held > this.#allowance(held, await this.#freeBytes())))
      await this.#evict(0, 0);
  }

  /** Keeps making room until the work has ended, since an action may write any amount. */
  async yieldUntil(ended: () => Promise<void>): Promise<void> {
    if (this.#watching) return;
    this.#watching = true;
    const end = ended().finally(() => (this.#watching = false));
    while (!(await within(LOOK_EVERY_MS, end))) await this.makeRoom();
  }

  /** If there is no room for a copy, the attempt gets the cached file itself. */
  async #copyOut({ sha256, size }: FileDigest, path: string): Promise<boolean> {
    const cached = join(this.#folder, sha256);
    try {
      await utimes(cached, new Date(), new Date());
      if ((await this.#freeBytes()) < size + RESERVE_BYTES) await rename(cached, path);
      else await copyFile(cached, path, constants.COPYFILE_FICLONE);
      const { digestFile } = await import("../../client/files/digest.ts");
      if ((await digestFile(path)).sha256 === sha256) return true;
    } catch (error) {
      reportUnless(error, isSystemError);
    }
    await rm(path, { force: true });
    return false;
  }

  async #targetFor({ sha256, size }: FileDigest, path: string): Promise<DownloadFile> {
    const own = join(this.#folder, sha256);
    // A cache that cannot be written, or is on another disk, must not fail the attempt.
    const usable = await mkdir(this.#folder, { recursive: true, mode: 0o700 })
      .then(() => access(this.#folder, constants.W_OK))
      .then(async () => (await stat(this.#folder)).dev === (await stat(dirname(path))).dev)
      .catch(ignoring(isSystemError));
    const likeness = ({ bytes }: Entry): number => Math.min(bytes, size) / Math.max(bytes, size);
    const bases = (await this.#entries())
      .filter((entry) => entry.whole && likeness(entry) >= LEAST_SIZE_RATIO)
      .sort((a, b) => Math.round(20 * likeness(b)) - Math.round(20 * likeness(a)))
      .slice(0, MOST_BASES)
      // The likeliest is indexed last, so that its pieces are the ones read, in long runs.
      .reverse()
      .map((entry) => ({ path: join(this.#folder, entry.sha256), listPath: join(this.#folder, entry.sha256 + LIST) }));
    const listPath = size >= LISTED_FROM_BYTES ? own + LIST : undefined;
    return { sha256, size, path, bases, listPath, ...(usable && { partialPath: own + PARTIAL }) };
  }

  /** Never rejects: the attempt already has its file. */
  async #store({ sha256, size }: FileDigest, path: string): Promise<void> {
    try {
      await rm(join(this.#folder, sha256), { force: true });
      if (!(await this.#evict(0, size))) return await this.#drop(sha256);
      await copyFile(path, join(this.#folder, sha256), constants.COPYFILE_FICLONE);
    } catch (error) {
      reportUnless(error, isSystemError);
      await this.#drop(sha256);
    }
  }

  /** How much the cache may hold, given what it holds and what is free. */
  #allowance(heldBytes: number, freeBytes: number): number {
    const space = heldBytes + freeBytes;
    return Math.min(this.#limitBytes(), space / 2, space - RESERVE_BYTES);
  }

  /** Makes room for more of work and for one more file of its own. Returns whether that file is worth keeping. */
  #evict(workBytes: number, newBytes: number): Promise<boolean> {
    return this.#evictionMutex(async () => {
      const entries = await this.#entries();
      let held = entries.reduce((sum, { bytes }) => sum + bytes, 0);
      const freeBytes = (await this.#freeBytes()) - workBytes;
      // A download evicts only what it must, since it may need the pieces.
      const allowance = workBytes > 0 ? held + freeBytes - RESERVE_BYTES : this.#allowance(held, freeBytes);
      const fits = newBytes <= allowance;
      // What would not fit even alone goes first, which may spare the rest.
      entries.sort((a, b) => Number(a.bytes > allowance) - Number(b.bytes > allowance));
      for (let count = entries.length; count > 0; count--) {
        if (held + (fits ? newBytes : 0) <= allowance && count < MOST_FILES) break;
        const { sha256, bytes } = entries[count - 1] as Entry;
        if (this.#fileMutexes.has(sha256)) continue;
        await this.#drop(sha256);
        held -= bytes;
      }
      this.#heldBytes = held;
      return fits;
    });
  }

  /** The most recently used first. A download under way is left out: its space is work's, until it ends. */
  async #entries(): Promise<Entry[]> {
    const entries = new Map<string, Entry>();
    const listed = (await readdir(this.#folder).catch(ignoring(isSystemError))) ?? [];
    const names = listed.filter((name) => !name.endsWith(PARTIAL) || !this.#fileMutexes.has(sha256Of(name)));
    const found = await Promise.all(names.map((name) => stat(join(this.#folder, name)).catch(ignoring(isSystemError))));
    names.forEach((name, index) => {
      const sha256 = sha256Of(name);
      const { bytes = 0, usedAt = 0, whole = false } = entries.get(sha256) ?? {};
      const { size = 0, mtimeMs = 0 } = found[index] ?? {};
      entries.set(sha256, {
        sha256,
        bytes: bytes + size,
        usedAt: Math.max(usedAt, mtimeMs),
        whole: whole || name === sha256,
      });
    });
    return [...entries.values()].sort((a, b) => b.usedAt - a.usedAt);
  }

  async #freeBytes(): Promise<number> {
    const disk = await statfs(this.#folder).catch(ignoring(isSystemError));
    return disk ? disk.bavail * disk.bsize : Infinity;
  }

  async #drop(sha256: string): Promise<void> {
    for (const suffix of ["", PARTIAL, LIST])
      await rm(join(this.#folder, sha256 + suffix), { recursive: true, force: true }).catch(ignoring(isSystemError));
  }
}
