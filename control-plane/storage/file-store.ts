import { createHash } from "node:crypto";
import type { Readable } from "node:stream";
import { finished } from "node:stream/promises";
import { promisify } from "node:util";
import { type Collection, GridFSBucket, type GridFSFile, ObjectId } from "mongodb";
import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { Database } from "./database.ts";
import { reportUnlessOutage } from "./outages.ts";

/** GridFS writes one chunk at a time and each waits for the journal, so chunks are large. */
const CHUNK_BYTES = 4 * 1024 * 1024;
/** Chunks with no file after this long are from an upload that a crash cut short. */
const ABANDONED_AFTER_MS = 7 * 86_400_000;

/**
 * Files in GridFS, named by their SHA-256. Each belongs to the key or host that uploaded it, and no two owners share
 * a copy: knowing a hash neither gets a file nor tells whether someone else has it.
 */
export class FileStore {
  readonly #bucket: GridFSBucket;
  readonly #files: Collection<GridFSFile>;
  readonly #chunks: Collection<{ files_id: ObjectId }>;

  static async open(database: Database): Promise<FileStore> {
    await Promise.all([
      database.collection("fs.files", [{ key: { filename: 1, uploadDate: 1 } }, { key: { "metadata.used_at": 1 } }]),
      database.collection("fs.chunks", [{ key: { files_id: 1, n: 1 }, unique: true }]),
    ]);
    return new FileStore(database);
  }

  /** Transfers have connections of their own, so that they never hold up a heartbeat or a lease. */
  private constructor({ longRunning: db }: Database) {
    this.#bucket = new GridFSBucket(db, { chunkSizeBytes: CHUNK_BYTES });
    this.#files = db.collection("fs.files");
    this.#chunks = db.collection("fs.chunks");
  }

  /** Whether the owner has the file. If so, its retention starts again. */
  async keep(owner: string, sha256: string, size?: number): Promise<boolean> {
    const { matchedCount } = await this.#files.updateMany(
      { filename: sha256, "metadata.owner": owner, ...(size !== undefined && { length: size }) },
      { $set: { "metadata.used_at": new Date() } },
    );
    return matchedCount > 0;
  }

  async requireAll(owner: string, files: { sha256: string; size: number }[]): Promise<void> {
    for (const { sha256, size } of files) {
      if (await this.keep(owner, sha256, size)) continue;
      throw new MusterError(
        "invalid_request",
        `You have uploaded no file ${sha256} of ${size} bytes. Upload it first.`,
      );
    }
  }

  /** Stores a stream. The file appears only if all of it arrived and its SHA-256 matches. */
  async put(owner: string, sha256: string, body: AsyncIterable<Buffer>): Promise<void> {
    const upload = this.#bucket.openUploadStream(sha256, { metadata: { owner, used_at: new Date() } });
    const hash = createHash("sha256");
    let size = 0;
    async function* verified(): AsyncIterable<Buffer> {
      for await (const chunk of body) {
        size += chunk.length;
        if (size > limits.fileBytes)
          throw new MusterError("invalid_request", `A file can be at most ${limits.fileBytes} bytes.`);
        hash.update(chunk);
        yield chunk;
      }
      if (hash.digest("hex") === sha256) return;
      throw new MusterError(
        "invalid_request",
        "The content does not match its SHA-256. Did the file change meanwhile?",
      );
    }
    // Errors come through the callbacks. Unlike `pipeline`, this leaves no chunk on its way when the body breaks off.
    const write = promisify<Buffer, void>(upload.on("error", reportUnlessOutage).write.bind(upload));
    try {
      for await (const chunk of verified()) await write(chunk);
      await finished(upload.end());
    } catch (error) {
      // The last write may have been stored though it failed, and a file must never be left without its chunks.
      await this.#files.deleteOne({ _id: upload.id });
      await this.#chunks.deleteMany({ files_id: upload.id });
      throw error;
    }
  }

  async open(owner: string, sha256: string): Promise<{ size: number; content: Readable }> {
    const file = await this.#files.findOne({ filename: sha256, "metadata.owner": owner });
    if (!file) throw new MusterError("not_found", "The server no longer keeps this file.");
    const content = this.#bucket.openDownloadStream(file._id);
    // The driver would leave the cursor open if the reader goes away.
    return { size: file.length, content: content.once("close", () => void content.abort().catch(reportUnlessOutage)) };
  }

  async removeUnusedSince(cutoff: Date, needed: Set<string>): Promise<void> {
    const unused = { "metadata.used_at": { $lt: cutoff } };
    for await (const { _id, filename } of this.#files.find(unused)) {
      // The condition is repeated, so that a file which has just been asked for stays.
      const removed = !needed.has(filename) && (await this.#files.deleteOne({ _id, ...unused })).deletedCount > 0;
      if (removed) await this.#chunks.deleteMany({ files_id: _id });
    }
    const longAgo = ObjectId.createFromTime((Date.now() - ABANDONED_AFTER_MS) / 1000);
    const owners = this.#chunks.aggregate<{ _id: ObjectId }>([
      { $match: { files_id: { $lt: longAgo } } },
      { $group: { _id: "$files_id" } },
      { $lookup: { from: "fs.files", localField: "_id", foreignField: "_id", as: "file" } },
      { $match: { file: [] } },
    ]);
    for await (const { _id } of owners) await this.#chunks.deleteMany({ files_id: _id });
  }
}
