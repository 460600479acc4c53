import { constants } from "node:fs";
import { copyFile, mkdir, readdir, rm, stat, statfs, utimes } from "node:fs/promises";
import { join } from "node:path";
import pLimit, { type LimitFunction } from "p-limit";
import type { FileDigest } from "../../client/files/transfer.ts";
import { unlessAborted } from "../../system/async.ts";
import { ignoring, isSystemError, reportUnless } from "../../system/bugs.ts";

const MOST_FILES = 4096;

/**
 * An LRU cache of input files, by SHA-256. Each attempt gets its own copy, which is
 * verified, so neither an action nor a crash can spoil another's input through the cache.
 */
export class InputCache {
  readonly #folder: string;
  readonly #roomBytes: () => number;
  /** One mutex for each SHA-256, so that a file that several attempts want is downloaded once. */
  readonly #fileMutexes = new Map<string, LimitFunction>();
  readonly #storeMutex = pLimit(1);

  constructor(folder: string, roomBytes: () => number) {
    this.#folder = folder;
    this.#roomBytes = roomBytes;
  }

  /** Puts the file at `path`. If it is not cached, `download` must put it there, verified. */
  async provide(file: FileDigest, path: string, download: () => Promise<void>, signal: AbortSignal): Promise<void> {
    const mutex = this.#fileMutexes.get(file.sha256) ?? pLimit(1);
    this.#fileMutexes.set(file.sha256, mutex);
    const provided = mutex(async () => {
      try {
        signal.throwIfAborted();
        if (await unlessAborted(this.#copyOut(file, path), signal)) return;
        await download();
        const stored = this.#storeMutex(() => this.#store(file, path));
        await unlessAborted(stored, signal);
      } finally {
        if (mutex.pendingCount === 0) this.#fileMutexes.delete(file.sha256);
      }
    });
    await unlessAborted(provided, signal);
  }

  /** Evicts files so that work has room. It never rejects. */
  async makeRoom(): Promise<void> {
    const freeBytes = await statfs(this.#folder).then(({ bavail, bsize }) => bavail * bsize, ignoring(isSystemError));
    if ((freeBytes ?? Infinity) < 2 ** 28)
      await this.#storeMutex(() => this.#shrinkTo(0)).catch(ignoring(isSystemError));
  }

  async #copyOut({ sha256 }: FileDigest, path: string): Promise<boolean> {
    const cached = join(this.#folder, sha256);
    try {
      await utimes(cached, new Date(), new Date());
      await copyFile(cached, path, constants.COPYFILE_FICLONE);
      const { digestFile } = await import("../../client/files/transfer.ts");
      return (await digestFile(path)).sha256 === sha256;
    } catch (error) {
      reportUnless(error, isSystemError);
      return false;
    }
  }

  /** Never rejects: the attempt already has its file, so a cache that cannot be written must not fail it. */
  async #store({ sha256 }: FileDigest, path: string): Promise<void> {
    try {
      const { size } = await stat(path);
      const fits = size <= this.#roomBytes();
      await mkdir(this.#folder, { recursive: true, mode: 0o700 });
      await this.#drop(sha256);
      await this.#shrinkTo(this.#roomBytes() - (fits ? size : 0));
      if (fits) await copyFile(path, join(this.#folder, sha256), constants.COPYFILE_FICLONE);
    } catch (error) {
      reportUnless(error, isSystemError);
      await this.#drop(sha256);
    }
  }

  async #shrinkTo(roomBytes: number): Promise<void> {
    const names = await readdir(this.#folder);
    const files = await Promise.all(names.map(async (name) => ({ name, ...(await stat(join(this.#folder, name))) })));
    let bytes = 0;
    for (const [index, { name, size }] of files.sort((a, b) => b.mtimeMs - a.mtimeMs).entries()) {
      bytes += size;
      if (bytes > roomBytes || index + 1 >= MOST_FILES) await this.#drop(name);
    }
  }

  #drop(name: string): Promise<void> {
    return rm(join(this.#folder, name), { recursive: true, force: true }).catch(ignoring(isSystemError));
  }
}
