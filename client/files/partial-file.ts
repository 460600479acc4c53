import { createHash } from "node:crypto";
import { constants } from "node:fs";
import { appendFile, type FileHandle, lstat, rename, rm } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { MusterError, Problem } from "../../schemas/errors.ts";
import { ignoring, isSystemError } from "../../system/bugs.ts";
import { bytesOf, encodeList, type Page, type Piece, pieceId } from "../../system/pieces/chunking.ts";
import { readInto, withFile } from "./digest.ts";
import { adjacent, type Basis, bytesOfRun, runsOf } from "./local-pieces.ts";
import { onDisk, type TransferFile } from "./transfer.ts";

export interface DownloadFile extends TransferFile {
  /** It appears there, in place of any other, only once it is whole and has its SHA-256. */
  path: string;
  /** Where it is until then. By default that is a hidden name beside `path`. */
  partialPath?: string;
  /** By default, whatever is at `path` now. */
  bases?: Basis[];
  /** Where to save the list of its pieces, for when it is a basis itself. */
  listPath?: string | undefined;
}

export function damaged(path: string): Problem {
  return new Problem(`What arrived for ${path} does not match its SHA-256, and was discarded. Upload it again.`);
}

/**
 * A download on disk. Its name depends only on its target and content, so a later process finds it, and two at once
 * write the same bytes. No record of its progress is kept: a piece is there if its hash says so.
 */
export class PartialFile {
  readonly wanted: DownloadFile;
  readonly bases: Basis[];
  /** Where its bytes are now. */
  path: string;
  /** Everything before this is written and hashed. */
  offset = 0;
  #hash = createHash("sha256");
  /** These two tell the file that was written to from a new one of the same name. */
  #inode: bigint | undefined;
  #length = 0;
  #gone = false;

  constructor(wanted: DownloadFile) {
    const name = createHash("sha256")
      .update(`${wanted.sha256} ${basename(wanted.path)}`)
      .digest("hex");
    this.wanted = wanted;
    this.path = wanted.partialPath ?? join(dirname(wanted.path), `.muster-${name.slice(0, 24)}.part`);
    this.bases = wanted.bases ?? [{ path: wanted.path }];
  }

  /** Begins a try. If the last one lost the file, it starts again. */
  resume(): void {
    if (!this.#gone) return;
    [this.offset, this.#length, this.#hash, this.#inode] = [0, 0, createHash("sha256"), undefined];
    this.#gone = false;
  }

  /** Reads into the page what an earlier try wrote of it, and returns the pieces that are still missing. */
  async load(page: Page): Promise<Piece[]> {
    const end = page.offset + (await this.#use((file) => readInto(file, page.data, page.offset))).length;
    if (end > page.offset) this.#length = Math.max(this.#length, end);
    return page.pieces.filter((piece) => piece.offset + piece.size > end || pieceId(bytesOf(page, piece)) !== piece.id);
  }

  async write(page: Page, pieces: Piece[]): Promise<void> {
    if (pieces.length === 0) return;
    await this.#use(async (file) => {
      for (const run of runsOf(pieces, adjacent)) {
        const [data, { offset }] = [bytesOfRun(page, run), run[0] as Piece];
        for (let done = 0; done < data.length; )
          done += (await file.write(data, done, data.length - done, offset + done)).bytesWritten;
        this.#length = Math.max(this.#length, offset + data.length);
      }
    });
  }

  /** Takes each page in order, once all of it is written. */
  async advance({ offset, pieces, data }: Page): Promise<void> {
    if (this.#gone || offset !== this.offset) throw this.#takenAway();
    this.#hash.update(data);
    this.offset += data.length;
    const { listPath } = this.wanted;
    const flag = offset === 0 ? "w" : "a";
    if (listPath) await appendFile(listPath, encodeList(pieces), { flag }).catch(ignoring(isSystemError));
  }

  async finish(): Promise<void> {
    const { path, sha256, size } = this.wanted;
    if (this.#hash.copy().digest("hex") !== sha256) throw damaged(path);
    await this.#use((file) => file.truncate(size));
    const moved = rename(this.path, path).catch((error: NodeJS.ErrnoException) => {
      throw error.code === "ENOENT" ? this.#takenAway() : error;
    });
    await onDisk(path, moved);
    this.path = path;
  }

  /** For a download that has failed. What is worth resuming stays. */
  async abandon(resumable: boolean): Promise<void> {
    const size = (await lstat(this.path).catch(ignoring(isSystemError)))?.size;
    if (!resumable || size === 0) await rm(this.path, { force: true }).catch(ignoring(isSystemError));
  }

  #use<T>(work: (file: FileHandle) => Promise<T>): Promise<T> {
    const flags = constants.O_RDWR | constants.O_CREAT | (constants.O_NOFOLLOW ?? 0);
    const known = this.#length;
    const done = withFile(this.path, flags, async (file) => {
      const { ino, size } = await file.stat({ bigint: true });
      this.#inode ??= ino;
      // A new file can get the number of a removed one, but it starts empty.
      if (this.#gone || ino !== this.#inode || size < known) throw this.#takenAway();
      return work(file);
    });
    return onDisk(this.wanted.path, done);
  }

  /** Another download of the same file has finished it, or someone has removed it. */
  #takenAway(): MusterError {
    this.#gone = true;
    return new MusterError("unavailable", `The unfinished copy of ${this.wanted.path} was taken away.`);
  }
}
