import { createHash } from "node:crypto";
import { type Collection, type Db, type Filter, ObjectId } from "mongodb";
import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { FileDigest } from "../../schemas/protocol/pieces.ts";
import { type Packed, pack, unpack } from "../../system/compression.ts";
import { bytesOf, cutPages, type Page, type Piece, pageNumber, totalSize } from "../../system/pieces/chunking.ts";
import type { DiskSpace } from "./disk-space.ts";
import { namesOf } from "./file-owners.ts";
import { FileSpace } from "./file-space.ts";
import { insertNew, PIECES, PieceStore, pageKey } from "./piece-store.ts";

export const FILES = "files";
/** An upload that has not moved for this long will not be resumed. */
const ABANDONED_AFTER_MS = 86_400_000;

/** What a file's record is counted as, so that uploads which send nothing are not free. */
export const RECORD_BYTES = 512;

export interface FileRecord extends FileDigest {
  _id: ObjectId;
  owner: string;
  /** A `removed` file's record stays until its pages have gone. */
  state: "uploading" | "stored" | "removed";
  used_at: Date;
  /** While it is uploaded in pieces: a unique name, by which any server finds the upload again. */
  upload?: string;
  /** While it is uploaded in pieces: every piece before this offset is stored. */
  received?: number;
}

export function contentMismatch(): MusterError {
  return new MusterError("invalid_request", "The content does not match its SHA-256. Did the file change meanwhile?");
}

export function noLongerKept(): MusterError {
  return new MusterError("not_found", "The server no longer keeps this file.");
}

function storedAmong(owner: string, files: { sha256: string }[]): Filter<FileRecord> {
  return { owner: { $in: namesOf(owner) }, sha256: { $in: files.map(({ sha256 }) => sha256) }, state: "stored" };
}

export function idsOf(pieces: Piece[]): string[] {
  return pieces.map(({ id }) => id);
}

/** The bytes of each piece in order, or undefined if one is absent or not of its listed size. */
export function contentOf(pieces: Piece[], find: (id: string) => Packed | undefined): Buffer[] | undefined {
  const unpacked = new Map<string, Buffer>();
  const content: Buffer[] = [];
  for (const { id, size } of pieces) {
    const packed = find(id);
    const data = unpacked.get(id) ?? (packed && unpack(packed, size));
    if (data?.length !== size) return undefined;
    unpacked.set(id, data);
    content.push(data);
  }
  return content;
}

/**
 * Files, named by their SHA-256 and stored as pieces. Each belongs to whoever uploaded it, and no two
 * owners share a piece: knowing a hash neither gets any content nor tells whether someone else has it.
 */
export class FileStore {
  readonly records: Collection<FileRecord>;
  readonly pieces: PieceStore;
  readonly space: FileSpace;

  static async open(db: Db, disk?: DiskSpace): Promise<FileStore> {
    const store = new FileStore(db, disk);
    await store.pieces.createIndexes();
    await store.records.createIndexes([
      { key: { owner: 1, sha256: 1 } },
      { key: { state: 1, used_at: 1 } },
      { key: { upload: 1 }, unique: true, sparse: true },
    ]);
    if (disk) disk.fileCollections = [PIECES];
    return store;
  }

  private constructor(db: Db, disk: DiskSpace | undefined) {
    this.records = db.collection(FILES);
    this.space = new FileSpace(db, disk);
    this.pieces = new PieceStore(db, this.space);
  }

  /** Whether the owner has the file. If so, its retention starts again. */
  async keep(owner: string, sha256: string): Promise<boolean> {
    return (await this.touch({ owner, sha256, state: "stored" })) > 0;
  }

  /** Like `keep`, but throws unless the owner has them all. */
  async requireAll(owner: string, files: FileDigest[]): Promise<void> {
    if (files.length === 0) return;
    await this.touch(storedAmong(owner, files));
    const stored = await this.find(owner, files);
    const absent = files.find(({ sha256, size }) => stored.get(sha256)?.size !== size);
    if (!absent) return;
    const message = `You have uploaded no file ${absent.sha256} of ${absent.size} bytes. Upload it first.`;
    throw new MusterError("invalid_request", message);
  }

  /** Leaves out any upload that another request has just begun. */
  async addRecords(owner: string, files: FileRecord[]): Promise<void> {
    await this.space.spend(
      owner,
      files,
      () => RECORD_BYTES,
      () => insertNew(this.records, files),
    );
  }

  async touch(filter: Filter<FileRecord>): Promise<number> {
    return (await this.records.updateMany(filter, { $set: { used_at: new Date() } })).matchedCount;
  }

  /** Those that the owner has, by SHA-256. Of two copies it gives the one that will be kept longer. */
  async find(owner: string, files: { sha256: string }[]): Promise<Map<string, FileRecord>> {
    const found = await this.records.find(storedAmong(owner, files), { hint: { owner: 1, sha256: 1 } }).toArray();
    return new Map(found.sort((a, b) => +a.used_at - +b.used_at).map((file) => [file.sha256, file]));
  }

  /** Stores a stream, which is not read unless `expectedBytes` fit. The file appears only if its SHA-256 matches. */
  async put(
    owner: string,
    sha256: string,
    body: AsyncIterable<Buffer>,
    { expectedBytes = 0, usedAt }: { expectedBytes?: number; usedAt?: Date } = {},
  ): Promise<void> {
    const _id = new ObjectId();
    const uploading = { _id, state: "uploading" } as const;
    const hash = createHash("sha256");
    let size = 0;
    // Streams of the same file share their pieces, and so their hold.
    const hold = `${owner}/${sha256}`;
    await this.space.admit(owner, new Map([[hold, Math.max(1, expectedBytes)]]));
    try {
      await this.addRecords(owner, [{ ...uploading, owner, sha256, size, used_at: new Date() }]);
      for await (const page of cutPages(body)) {
        size += page.data.length;
        if (size > limits.fileBytes)
          throw new MusterError("invalid_request", `A file can be at most ${limits.fileBytes} bytes.`);
        hash.update(page.data);
        if (page.offset > 0) await this.touch(uploading);
        await this.#putPage(owner, _id, page);
        this.space.progress(hold, expectedBytes - size);
      }
      if (hash.digest("hex") !== sha256) throw contentMismatch();
      const stored = { state: "stored", size, used_at: usedAt ?? new Date() } as const;
      if ((await this.records.updateOne(uploading, { $set: stored })).matchedCount > 0) return;
      throw new MusterError("unavailable", "The upload stood still for too long. Send it again.");
    } catch (error) {
      await this.remove(uploading);
      throw error;
    } finally {
      this.space.release(hold);
    }
  }

  /** A stored file's bytes. It throws if the file is removed meanwhile. */
  async *content({ _id, owner, size }: FileRecord): AsyncIterable<Buffer> {
    for (let offset = 0; offset < size; ) {
      const [page] = (await this.pieces.pages([pageKey(_id, pageNumber(offset))])).values();
      const found = await this.pieces.read(owner, idsOf(page?.pieces ?? []));
      const content = page && contentOf(page.pieces, (id) => found.get(id));
      if (!page || !content) throw noLongerKept();
      yield Buffer.concat(content);
      offset += totalSize(page.pieces);
    }
  }

  /** Removes the file if it still matches the filter. The next sweep finishes a removal that was interrupted. */
  async remove(filter: Filter<FileRecord> & { _id: ObjectId }): Promise<void> {
    const removal = { $set: { state: "removed" }, $unset: { upload: true } } as const;
    if ((await this.records.updateOne(filter, removal)).matchedCount === 0) return;
    await this.pieces.removePagesOf(filter._id.toHexString());
    const removed = await this.records.findOneAndDelete({ _id: filter._id });
    if (removed) await this.space.refund(removed.owner, RECORD_BYTES);
  }

  async removeUnusedSince(cutoff: Date, needed: Set<string>): Promise<void> {
    const abandoned = new Date(Date.now() - ABANDONED_AFTER_MS);
    const filters: Filter<FileRecord>[] = [
      { state: "removed" },
      { state: "uploading", used_at: { $lt: abandoned } },
      { state: "stored", used_at: { $lt: cutoff } },
    ];
    for (const filter of filters) {
      for await (const { _id, sha256, state } of this.records.find(filter, { batchSize: 16 })) {
        // The filter is repeated, so that a file which has just been asked for stays.
        if (state !== "stored" || !needed.has(sha256)) await this.remove({ ...filter, _id });
      }
    }
  }

  /** For a restored database: drops each file that was not whole when the backup read it, and what no file needs. */
  async repair(): Promise<void> {
    await this.records.deleteMany({ state: { $ne: "stored" } });
    const usage = new Map<string, number>();
    for await (const file of this.records.find({}, { batchSize: 16 })) {
      if (await this.#isWhole(file)) usage.set(file.owner, (usage.get(file.owner) ?? 0) + RECORD_BYTES);
      else await this.records.deleteOne({ _id: file._id });
    }
    await this.pieces.repair(async (id) => (await this.records.findOne({ _id: new ObjectId(id) })) !== null, usage);
  }

  async #isWhole({ _id, owner, size }: FileRecord): Promise<boolean> {
    for (let offset = 0; offset < size; ) {
      const [page] = (await this.pieces.pages([pageKey(_id, pageNumber(offset))])).values();
      const present = page && (await this.pieces.present(owner, idsOf(page.pieces)));
      if (!page?.pieces.every(({ id }) => present?.has(id))) return false;
      offset += totalSize(page.pieces);
    }
    return true;
  }

  async #putPage(owner: string, file: ObjectId, page: Page): Promise<void> {
    await this.pieces.addPages(owner, new Map([[pageKey(file, pageNumber(page.offset)), page]]));
    const present = await this.pieces.read(owner, idsOf(page.pieces), { content: false });
    const missing = new Map(page.pieces.filter(({ id }) => !present.has(id)).map((piece) => [piece.id, piece]));
    const packed = [...missing].map(
      async ([id, piece]): Promise<[string, Packed]> => [id, await pack(bytesOf(page, piece))],
    );
    await this.pieces.add(owner, new Map(await Promise.all(packed)));
  }
}
