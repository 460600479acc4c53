import { createHash, type Hash } from "node:crypto";
import { LRUCache } from "lru-cache";
import { ObjectId } from "mongodb";
import { MusterError } from "../../schemas/errors.ts";
import {
  type FileDigest,
  LARGEST_PIECE_BYTES,
  PAGE_BYTES,
  PAGE_SPAN_BYTES,
  type PageName,
  PIECES_PER_REQUEST,
  type PieceRequest,
  SMALLEST_PIECE_BYTES,
  type UploadStatus,
} from "../../schemas/protocol/pieces.ts";
import { type Packed, unpack } from "../../system/compression.ts";
import { decodeList, type Piece, pageNumber, pieceId, totalSize } from "../../system/pieces/chunking.ts";
import { malformed, writeAsTheyCome } from "../../system/pieces/frames.ts";
import { DiskFull } from "./disk-space.ts";
import { contentMismatch, contentOf, type FileRecord, type FileStore, idsOf, RECORD_BYTES } from "./file-store.ts";
import { type OfferedPage, OfferedPages } from "./offered-pages.ts";
import { reportUnlessOutage } from "./outages.ts";
import { pageKey, type StoredPage } from "./piece-store.ts";

/** A `verify` answers after about this long, well inside any proxy's time limit. */
const VERIFY_MS = 5000;
const HASHES_REMEMBERED = 10_000;
const TOUCH_AFTER_MS = 60_000;

/** How far this server has hashed an upload. If that is lost, it reads the stored pieces again. */
interface RunningHash {
  hash: Hash;
  offset: number;
}

interface ArrivedPiece {
  id: string;
  frame: Packed;
  page: OfferedPage;
  /** The frame's content, unpacked. A small request can unpack to much, so this is kept only for a page's worth. */
  data: Buffer | undefined;
}

function uploadName(owner: string, { sha256, size }: FileDigest): string {
  return `${owner}/${sha256}/${size}`;
}

function startAgain(): MusterError {
  return new MusterError("unavailable", "The server has dropped this upload. Send it again.");
}

/** These rules bound the documents that a file makes. Where the cuts are is otherwise the sender's business. */
function parsePage({ size, page, offset, list }: PieceRequest<"offer">["pages"][number]): StoredPage {
  const pieces = decodeList(Buffer.from(list, "base64"), offset);
  const end = offset + totalSize(pieces);
  const fits = (piece: Piece): boolean =>
    pageNumber(piece.offset) === page && (piece.size >= SMALLEST_PIECE_BYTES || piece.offset + piece.size === size);
  if (end > offset && pieces.every(fits) && (end === size || (end < size && pageNumber(end) > page)))
    return { offset, pieces };
  throw new MusterError("invalid_request", `The list does not hold the pieces that start in page ${page} of the file.`);
}

/** The steps of an upload in pieces. Each can be repeated, and sent to any server. */
export class FileUploads {
  readonly #files: FileStore;
  readonly #offered = new OfferedPages();
  readonly #hashes = new LRUCache<string, RunningHash>({ max: HASHES_REMEMBERED });

  constructor(files: FileStore) {
    this.#files = files;
  }

  /** Stores the pages' lists, and returns the positions in each of the pieces that the owner lacks. */
  async offer(owner: string, offered: PieceRequest<"offer">["pages"]): Promise<number[][]> {
    const pages = offered.map(parsePage);
    if (pages.flatMap(({ pieces }) => pieces).length > PIECES_PER_REQUEST) throw malformed();
    const files = await this.#begin(owner, offered);
    const open = new Map<string, StoredPage>();
    const keys = offered.map(({ page }, index) => {
      const { _id, state } = files[index] as FileRecord;
      if (state === "uploading") open.set(pageKey(_id, page), pages[index] as StoredPage);
      return pageKey(_id, page);
    });
    await this.#writing(files, [], async () => {
      const repeated = await this.#files.pieces.addPages(owner, open);
      for (const [key, earlier] of repeated.length > 0 ? await this.#files.pieces.pages(repeated) : []) {
        if (JSON.stringify(earlier) === JSON.stringify(open.get(key))) continue;
        // The file changed during an earlier try, or is changing now.
        await this.#drop([files[keys.indexOf(key)] as FileRecord]);
        throw startAgain();
      }
    });
    const present = await this.#files.pieces.present(owner, idsOf([...open.values()].flatMap(({ pieces }) => pieces)));
    return offered.map(({ page: number }, index) => {
      const page = open.get(keys[index] as string);
      if (!page) return [];
      const awaited = new Set(idsOf(page.pieces).filter((id) => !present.has(id)));
      this.#offered.set(number, { ...page, file: files[index] as FileRecord, awaited, inserted: new Map() });
      return page.pieces.flatMap(({ id }, position) => (awaited.has(id) ? position : []));
    });
  }

  /** Stores each piece that arrives whole, if one of these pages lists it. */
  async store(owner: string, names: PageName[], frames: AsyncIterable<Packed>): Promise<void> {
    const known = names.map((name) => this.#offered.get(owner, name)?.file);
    const files = known.includes(undefined) ? await this.#find(owner, names) : known;
    if (!files.every((file) => file !== undefined)) throw startAgain();
    const pages = await this.#pagesOf(names.map(({ page }, index) => [files[index] as FileRecord, page]));
    if (!pages.every((page) => page !== undefined)) throw startAgain();
    const listed = new Map(pages.flatMap((page) => page.pieces.map(({ id, size }) => [id, { page, size }])));
    const arrived: string[] = [];
    let unpackedBytes = 0;
    async function* verified(): AsyncIterable<ArrivedPiece> {
      for await (const frame of frames) {
        const data = unpack(frame, LARGEST_PIECE_BYTES);
        if (!data || frame.data.length > data.length || arrived.length === PIECES_PER_REQUEST) throw malformed();
        const id = pieceId(data);
        const entry = listed.get(id);
        if (entry?.size !== data.length) throw contentMismatch();
        arrived.push(id);
        unpackedBytes += data.length;
        yield { id, frame, page: entry.page, data: unpackedBytes <= PAGE_SPAN_BYTES ? data : undefined };
      }
    }
    const add = async (batch: ArrivedPiece[]): Promise<void> => {
      const inserted = await this.#files.pieces.add(owner, new Map(batch.map(({ id, frame }) => [id, frame])));
      for (const { id, page, data } of batch) {
        page.awaited.delete(id);
        if (data && inserted.has(id)) page.inserted.set(id, data);
      }
    };
    try {
      await this.#writing(files, arrived, () => writeAsTheyCome(verified(), add));
    } catch (error) {
      for (const [index, { page }] of names.entries()) this.#offered.delete(files[index] as FileRecord, page);
      throw error;
    }
    for (const name of names)
      this.#files.space.progress(uploadName(owner, name), name.size - (name.page + 1) * PAGE_BYTES);
  }

  /** Hashes what has arrived of each file. One appears once all of it has, if its SHA-256 matches. */
  async verify(owner: string, digests: FileDigest[]): Promise<UploadStatus[]> {
    const files = await this.#begin(owner, digests);
    const open = new Map<FileRecord, RunningHash>();
    for (const file of files.filter(({ state }) => state === "uploading")) {
      const running = this.#hashes.get(`${file._id}`) ?? { hash: createHash("sha256"), offset: 0 };
      this.#hashes.set(`${file._id}`, running);
      open.set(file, running);
    }
    const incomplete = new Set<FileRecord>();
    for (const deadline = performance.now() + VERIFY_MS; performance.now() < deadline; ) {
      const next = [...open].filter(([file, { offset }]) => offset < file.size && !incomplete.has(file));
      if (next.length === 0) break;
      for (const file of await this.#hashNextPages(owner, next)) incomplete.add(file);
    }
    for (const [file, { offset }] of open) this.#files.space.progress(uploadName(owner, file), file.size - offset);
    await this.#record(open);
    return files.map((file) => {
      const offset = open.get(file)?.offset ?? file.size;
      return offset === file.size || incomplete.has(file)
        ? { state: offset === file.size ? "stored" : "incomplete", offset }
        : { state: "verifying", offset: Math.max(offset, file.received ?? 0) };
    });
  }

  /** Hashes one page each of as many files as are read together. Returns those whose page is not all there. */
  async #hashNextPages(owner: string, files: [FileRecord, RunningHash][]): Promise<FileRecord[]> {
    let bytes = 0;
    const batch = files.flatMap(([file, running]) => {
      if (bytes >= PAGE_BYTES) return [];
      bytes += file.size - running.offset;
      return { file, running, offset: running.offset };
    });
    const pages = await this.#pagesOf(batch.map(({ file, offset }) => [file, pageNumber(offset)]));
    const present = await this.#files.pieces.present(
      owner,
      pages.flatMap((page) => [...(page?.awaited ?? [])]),
    );
    const whole = pages.flatMap((page) => (page && [...page.awaited].every((id) => present.has(id)) ? page : []));
    const unseen = whole.flatMap(({ pieces, inserted }) => idsOf(pieces).filter((id) => !inserted.has(id)));
    const stored = await this.#files.pieces.read(owner, unseen);
    const incomplete: FileRecord[] = [];
    for (const [index, { file, running, offset }] of batch.entries()) {
      const page = pages[index];
      // Another request has hashed it meanwhile.
      if (running.offset !== offset) continue;
      const find = (id: string): Packed | undefined => {
        const data = page?.inserted.get(id);
        return data ? { data, deflated: false } : stored.get(id);
      };
      if (!page?.pieces.every(({ id }) => find(id))) {
        incomplete.push(file);
        continue;
      }
      const content = page.offset === offset && contentOf(page.pieces, find);
      if (!content) return this.#refuse([file]);
      for (const data of content) running.hash.update(data);
      running.offset += totalSize(page.pieces);
      this.#offered.delete(file, pageNumber(offset));
    }
    return incomplete;
  }

  /** Each page, unless it has not been offered. */
  async #pagesOf(wanted: [file: FileRecord, page: number][]): Promise<(OfferedPage | undefined)[]> {
    const known = wanted.map(([file, page]) => {
      const offered = this.#offered.get(file.owner, { ...file, page });
      return offered?.file._id.equals(file._id) ? offered : undefined;
    });
    const keys = wanted.map(([{ _id }, page]) => pageKey(_id, page));
    const stored = await this.#files.pieces.pages(keys.filter((_, index) => !known[index]));
    return wanted.map(([file], index) => {
      const page = stored.get(keys[index] as string);
      return page ? { ...page, file, awaited: new Set(idsOf(page.pieces)), inserted: new Map() } : known[index];
    });
  }

  async #record(open: Map<FileRecord, RunningHash>): Promise<void> {
    const ended = [...open].filter(([{ size }, { offset }]) => offset === size);
    const wrong = ended.filter(([{ sha256 }, { hash }]) => hash.copy().digest("hex") !== sha256);
    if (wrong.length > 0) await this.#refuse(wrong.map(([file]) => file));
    const stored = {
      $set: { state: "stored", used_at: new Date() },
      $unset: { upload: true, received: true },
    } as const;
    const updates = [...open].flatMap(([{ _id, size, received = 0 }, { offset }]) => {
      const filter = { _id, state: { $ne: "removed" } } as const;
      if (offset < size && offset <= received) return [];
      return { updateOne: { filter, update: offset === size ? stored : { $max: { received: offset } } } };
    });
    if (updates.length > 0 && (await this.#files.records.bulkWrite(updates)).matchedCount < updates.length)
      throw startAgain();
    for (const [{ _id }] of ended) this.#hashes.delete(`${_id}`);
  }

  /** For each, the stored file, or else the upload under way. */
  async #find(owner: string, digests: FileDigest[]): Promise<(FileRecord | undefined)[]> {
    const filter = { owner, sha256: { $in: digests.map(({ sha256 }) => sha256) } };
    const found = new Map<string, FileRecord>();
    for await (const file of this.#files.records.find(filter)) {
      const name = uploadName(owner, file);
      if (file.upload) this.#files.space.progress(name);
      if (file.state === "stored" || (file.upload && !found.has(name))) found.set(name, file);
    }
    return digests.map((digest) => found.get(uploadName(owner, digest)));
  }

  /** Like `#find`, but starts the uploads that are new, if they would fit even with nothing shared or compressed. */
  async #begin(owner: string, digests: FileDigest[]): Promise<FileRecord[]> {
    let files = await this.#find(owner, digests);
    const aging = files.filter((file) => file && (!file.upload || Date.now() - +file.used_at > TOUCH_AFTER_MS));
    const fresh = digests
      .filter((_, index) => !files[index])
      .map(({ sha256, size }): FileRecord => {
        const upload = uploadName(owner, { sha256, size });
        return { _id: new ObjectId(), owner, sha256, size, state: "uploading", used_at: new Date(), upload };
      });
    await this.#files.space.admit(
      owner,
      new Map(fresh.map((file) => [uploadName(owner, file), file.size + RECORD_BYTES])),
    );
    await this.#files.addRecords(owner, fresh);
    if (aging.length > 0) await this.#files.touch({ _id: { $in: aging.map((file) => (file as FileRecord)._id) } });
    if (aging.length + fresh.length > 0) files = await this.#find(owner, digests);
    if (!files.every((file) => file !== undefined)) throw startAgain();
    return files;
  }

  /** Leaves nothing behind of an upload that does not fit, or that another request has dropped during the write. */
  async #writing(files: FileRecord[], pieceIds: string[], write: () => Promise<void>): Promise<void> {
    const { records, pieces } = this.#files;
    const removeStrays = async (): Promise<number> => {
      const live = await records.distinct("_id", {
        _id: { $in: files.map(({ _id }) => _id) },
        state: { $ne: "removed" },
      });
      const liveIds = new Set(live.map(String));
      const dropped = files.filter(({ _id }) => !liveIds.has(`${_id}`));
      for (const { _id, owner } of dropped) {
        await pieces.removePagesOf(`${_id}`);
        await pieces.removeUnlisted(owner, pieceIds);
      }
      return dropped.length;
    };
    try {
      await write();
    } catch (error) {
      if (error instanceof DiskFull) await this.#drop(files);
      await removeStrays();
      throw error;
    }
    if ((await removeStrays()) > 0) throw startAgain();
  }

  /** Removing a large upload takes a while, so the caller waits only until no request can find it. */
  async #drop(files: FileRecord[]): Promise<void> {
    for (const file of files) this.#files.space.release(uploadName(file.owner, file));
    const ids = files.map(({ _id }) => _id);
    const removal = { $set: { state: "removed" }, $unset: { upload: true } } as const;
    await this.#files.records.updateMany({ _id: { $in: ids }, state: "uploading" }, removal);
    void (async () => {
      for (const _id of ids) await this.#files.remove({ _id, state: "removed" });
    })().catch(reportUnlessOutage);
  }

  async #refuse(files: FileRecord[]): Promise<never> {
    await this.#drop(files);
    throw contentMismatch();
  }
}
