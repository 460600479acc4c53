import { type Collection, type Db, MongoBulkWriteError, ObjectId } from "mongodb";
import type { Packed } from "../../system/compression.ts";
import { decodeList, encodeList, type Piece } from "../../system/pieces/chunking.ts";
import type { FileSpace } from "./file-space.ts";

export const PIECES = "file_pieces";
export const PAGES = "file_pages";
const DUPLICATE_KEY = 11000;
/** About what MongoDB takes for a document and its index entries, beyond the content. */
const PAGE_OVERHEAD_BYTES = 512;
const ENTRY_OVERHEAD_BYTES = 160;
const WHOLE = { promoteBuffers: true, batchSize: 10_000 } as const;
const SIZES = [{ $project: { size: { $binarySize: "$data" } } }];

interface PieceRecord extends Packed {
  /** `OWNER/ID`. */
  _id: string;
  /** Names the removal that is about to delete it. */
  doomed?: ObjectId;
}

interface PageRecord {
  /** `FILE/NUMBER`. */
  _id: string;
  owner: string;
  offset: number;
  list: Buffer;
  /** The `_id` of each piece, for the index. The page's removal starts by unsetting it. */
  refs?: string[];
}

export interface StoredPage {
  offset: number;
  pieces: Piece[];
}

export function pageKey(file: ObjectId, page: number): string {
  return `${file.toHexString()}/${page}`;
}

function keysOf(owner: string, ids: Iterable<string>): string[] {
  return [...new Set(ids)].map((id) => `${owner}/${id}`);
}

function idOf(key: string): string {
  return key.slice(key.lastIndexOf("/") + 1);
}

function pageCost(pieces: Piece[]): number {
  return PAGE_OVERHEAD_BYTES + pieces.length * ENTRY_OVERHEAD_BYTES;
}

/** Returns the documents that were not there already. */
export async function insertNew<Doc extends object>(collection: Collection<Doc>, docs: Doc[]): Promise<Doc[]> {
  try {
    if (docs.length > 0) await collection.insertMany(docs as never, { ordered: false });
    return docs;
  } catch (error) {
    if (!(error instanceof MongoBulkWriteError) || error.result.getWriteConcernError()) throw error;
    const refusals = [error.writeErrors].flat();
    if (refusals.length === 0 || refusals.some(({ code }) => code !== DUPLICATE_KEY)) throw error;
    const repeated = new Set(refusals.map(({ index }) => index));
    return docs.filter((_, index) => !repeated.has(index));
  }
}

/**
 * Each owner's pieces, and the pages that list them. A piece stays while a page lists it. No transaction is needed:
 * a removal marks a piece, then looks for pages, and deletes it only if the mark is still there, while an upload stores
 * its page first and counts on a piece only once it has seen it without a mark. One of the two always sees the other.
 */
export class PieceStore {
  readonly #pieces: Collection<PieceRecord>;
  readonly #pages: Collection<PageRecord>;
  readonly #space: FileSpace;

  constructor(db: Db, space: FileSpace) {
    this.#pieces = db.collection(PIECES);
    this.#pages = db.collection(PAGES);
    this.#space = space;
  }

  async createIndexes(): Promise<void> {
    await this.#pages.createIndex({ refs: 1 }, { sparse: true });
  }

  /** Returns the keys of the pages that were there already, which are left as they are. */
  async addPages(owner: string, pages: Map<string, StoredPage>): Promise<string[]> {
    const records = [...pages].map(([_id, { offset, pieces }]): PageRecord => {
      const refs = keysOf(
        owner,
        pieces.map(({ id }) => id),
      );
      return { _id, owner, offset, list: encodeList(pieces), refs };
    });
    const cost = ({ _id }: PageRecord): number => pageCost((pages.get(_id) as StoredPage).pieces);
    const added = await this.#space.spend(owner, records, cost, () => insertNew(this.#pages, records));
    return records.filter((record) => !added.includes(record)).map(({ _id }) => _id);
  }

  async pages(keys: string[]): Promise<Map<string, StoredPage>> {
    if (keys.length === 0) return new Map();
    const found = await this.#pages.find({ _id: { $in: keys } }, { ...WHOLE, projection: { refs: 0 } }).toArray();
    return new Map(found.map(({ _id, offset, list }) => [_id, { offset, pieces: decodeList(list, offset) }]));
  }

  /** A page must list them already. Returns the ids of the new ones, which stay for as long as that page. */
  async add(owner: string, pieces: Map<string, Packed>): Promise<Set<string>> {
    const records = [...pieces].map(([id, content]) => ({ _id: `${owner}/${id}`, ...content }));
    const cost = ({ data }: PieceRecord): number => data.length;
    const added = await this.#space.spend(owner, records, cost, () => insertNew(this.#pieces, records));
    return new Set(added.map(({ _id }) => idOf(_id)));
  }

  /** Which of them the owner has. It reads only the index, so it may count one that is about to be deleted. */
  async present(owner: string, ids: string[]): Promise<Set<string>> {
    if (ids.length === 0) return new Set();
    const found = this.#pieces.find({ _id: { $in: keysOf(owner, ids) } }, { ...WHOLE, projection: { _id: 1 } });
    return new Set((await found.toArray()).map(({ _id }) => idOf(_id)));
  }

  /** Those that it returns stay for as long as any page that listed them before the call. */
  async read(owner: string, ids: string[], { content = true } = {}): Promise<Map<string, Packed>> {
    if (ids.length === 0) return new Map();
    const filter = { _id: { $in: keysOf(owner, ids) } };
    const find = (): Promise<PieceRecord[]> =>
      this.#pieces.find(filter, { ...WHOLE, ...(!content && { projection: { data: 0 } }) }).toArray();
    let found = await find();
    if (found.some(({ doomed }) => doomed)) {
      await this.#pieces.updateMany({ ...filter, doomed: { $exists: true } }, { $unset: { doomed: true } });
      found = await find();
    }
    return new Map(found.map((record) => [idOf(record._id), record]));
  }

  /** Removes a file's pages, and the pieces that no other page lists. It can be repeated after a crash. */
  async removePagesOf(file: string): Promise<void> {
    const range = { _id: { $gt: `${file}/`, $lt: `${file}0` } };
    await this.#pages.updateMany(range, { $unset: { refs: true } });
    for await (const { _id, owner, list } of this.#pages.find(range, { promoteBuffers: true, batchSize: 16 })) {
      const pieces = decodeList(list, 0);
      await this.removeUnlisted(
        owner,
        pieces.map(({ id }) => id),
      );
      if ((await this.#pages.deleteOne({ _id })).deletedCount > 0) await this.#space.refund(owner, pageCost(pieces));
    }
  }

  async removeUnlisted(owner: string, ids: string[]): Promise<void> {
    const candidates = await this.#unlisted(keysOf(owner, ids));
    if (candidates.length === 0) return;
    const doomed = new ObjectId();
    await this.#pieces.updateMany({ _id: { $in: candidates } }, { $set: { doomed } });
    const filter = { _id: { $in: await this.#unlisted(candidates) }, doomed };
    const sizes = await this.#sizes(filter);
    const { deletedCount } = await this.#pieces.deleteMany(filter);
    const kept = deletedCount < sizes.size ? await this.#sizes({ _id: filter._id }) : new Map();
    const freed = [...sizes].reduce((sum, [key, size]) => sum + (kept.has(key) ? 0 : size), 0);
    if (deletedCount > 0) await this.#space.refund(owner, freed);
  }

  /**
   * For a database that nothing else is using: removes pages without a file and pieces without a page, and recounts.
   * `usage` starts as what each owner has besides.
   */
  async repair(hasFile: (file: string) => Promise<boolean>, usage: Map<string, number>): Promise<void> {
    const count = (owner: string, bytes: number): unknown => usage.set(owner, (usage.get(owner) ?? 0) + bytes);
    let last = { file: "", exists: false };
    const pages = this.#pages.find({}, { promoteBuffers: true, sort: { _id: 1 }, projection: { refs: 0 } });
    for await (const { _id, owner, list } of pages) {
      const file = _id.split("/")[0] as string;
      if (file !== last.file) last = { file, exists: await hasFile(file) };
      if (last.exists) count(owner, pageCost(decodeList(list, 0)));
      else await this.#pages.deleteOne({ _id });
    }
    const pieces = this.#pieces.aggregate<{ _id: string; size: number }>(SIZES, { batchSize: 500 });
    while (await pieces.hasNext()) {
      const batch = pieces.readBufferedDocuments();
      const unlisted = new Set(await this.#unlisted(batch.map(({ _id }) => _id)));
      if (unlisted.size > 0) await this.#pieces.deleteMany({ _id: { $in: [...unlisted] } });
      for (const { _id, size } of batch) if (!unlisted.has(_id)) count(_id.slice(0, _id.lastIndexOf("/")), size);
    }
    await this.#space.replaceUsage(usage);
  }

  async #sizes(filter: object): Promise<Map<string, number>> {
    const found = await this.#pieces.aggregate([{ $match: filter }, ...SIZES]).toArray();
    return new Map(found.map(({ _id, size }) => [_id, size]));
  }

  /** One page is read at a time, since thousands may list a common piece, such as one of zeros. */
  async #unlisted(keys: string[]): Promise<string[]> {
    const rest = new Set(keys);
    while (rest.size > 0) {
      const page = await this.#pages.findOne({ refs: { $in: [...rest] } }, { projection: { refs: 1 } });
      if (!page) break;
      for (const key of page.refs ?? []) rest.delete(key);
    }
    return [...rest];
  }
}
