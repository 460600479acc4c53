import { isRetryable, MusterError } from "../../schemas/errors.ts";
import { PAGE_BYTES, PAGE_SPAN_BYTES, type PageName } from "../../schemas/protocol/pieces.ts";
import { type Packed, unpack } from "../../system/compression.ts";
import {
  bytesOf,
  decodeList,
  type Page,
  type Piece,
  pageNumber,
  pieceId,
  totalSize,
} from "../../system/pieces/chunking.ts";
import { writeAsTheyCome } from "../../system/pieces/frames.ts";
import { LocalPieces } from "./local-pieces.ts";
import { type DownloadFile, damaged, PartialFile } from "./partial-file.ts";
import type { PieceSession } from "./piece-session.ts";
import { inBatches, pipelined, type Retry, Transfer, type TransferOptions } from "./transfer.ts";

interface PageOfFile {
  file: PartialFile;
  name: PageName;
}

type FilePage = Page & PageOfFile;

/** One use of a piece. A piece that is used several times is fetched once, by the first. */
interface Use {
  page: FilePage;
  piece: Piece;
}

function byPage(uses: Use[]): Map<FilePage, Piece[]> {
  const groups = new Map<FilePage, Piece[]>();
  for (const { page, piece } of uses) {
    if (!groups.has(page)) groups.set(page, []);
    groups.get(page)?.push(piece);
  }
  return groups;
}

/** Fetches the pieces of a task's files that are in neither an earlier try nor an earlier file. */
export class Download extends Transfer {
  readonly #unfinished: Set<PartialFile>;
  readonly #signal: AbortSignal | undefined;
  readonly #local = new LocalPieces();
  /** How many bytes of each file are on disk, as far as this try has seen. */
  readonly #held = new Map<PartialFile, number>();

  constructor(files: DownloadFile[], options: TransferOptions) {
    super(options);
    this.#unfinished = new Set(files.map((file) => new PartialFile(file)));
    this.#signal = options.signal;
  }

  override async run(retry: Retry): Promise<void> {
    try {
      await super.run(retry);
    } catch (error) {
      const resumable = isRetryable(error) || this.#signal?.aborted === true;
      for (const file of this.#unfinished) await file.abandon(resumable);
      throw error;
    }
  }

  protected requestBytes(): number {
    return PAGE_SPAN_BYTES;
  }

  protected async resume(session: PieceSession): Promise<void> {
    const files = [...this.#unfinished];
    for (const file of files) {
      file.resume();
      this.#held.set(file, file.offset);
    }
    function* pages(): Iterable<PageOfFile> {
      for (const file of files) {
        const { sha256, size } = file.wanted;
        for (let page = pageNumber(file.offset); file.offset < size && page * PAGE_BYTES < size; page++)
          yield { file, name: { sha256, size, page } };
      }
    }
    const batches = inBatches(pages(), ({ name }) => Math.min(PAGE_BYTES, name.size - name.page * PAGE_BYTES));
    const advance = async (written: FilePage[]): Promise<void> => {
      for (const page of written.filter(({ pieces }) => pieces.length > 0)) {
        await page.file.advance(page);
        if (page.file.offset === page.name.size) await this.#finish(page.file);
      }
    };
    await pipelined(session, batches, (batch) => this.#receive(session, batch), advance);
    for (const file of this.#unfinished) await this.#finish(file);
  }

  async #finish(file: PartialFile): Promise<void> {
    await file.finish();
    this.#unfinished.delete(file);
    this.report(file.wanted, file.wanted.size);
  }

  /** Resolves once the pages are on disk. */
  async #receive(session: PieceSession, batch: PageOfFile[]): Promise<FilePage[]> {
    const reply = await session.call("list", { pages: batch.map(({ name }) => name) });
    const pages = batch.map((each, index): FilePage => {
      const { offset, list } = reply.pages[index] as { offset: number; list: string };
      const pieces = decodeList(Buffer.from(list, "base64"), offset);
      return { ...each, offset, pieces, data: Buffer.allocUnsafe(totalSize(pieces)) };
    });
    const missing = new Map<string, Use[]>();
    for (const page of pages.filter(({ pieces }) => pieces.length > 0)) {
      for (const piece of await this.#fillLocally(page, session.signal))
        missing.set(piece.id, [...(missing.get(piece.id) ?? []), { page, piece }]);
    }
    const queue = [...missing.values()];
    const requests: Promise<unknown>[] = [];
    const fill = async (): Promise<void> => {
      while (queue.length > 0) {
        const slot = await session.window.acquire(session.signal);
        let bytes = 0;
        const count = queue.findIndex(([use], index) => {
          const size = (use as Use).piece.size;
          if (index > 0 && bytes + size > slot.bytes) return true;
          bytes += size;
          return false;
        });
        const wanted = queue.splice(0, count < 0 ? queue.length : count);
        requests.push(
          slot.use(bytes, () => this.#fetch(session, wanted)).catch((error: unknown) => session.end(error)),
        );
      }
    };
    await fill().catch((error: unknown) => session.end(error));
    await session.all(requests);
    return pages;
  }

  /** Returns the pieces that are nowhere on this machine. */
  async #fillLocally(page: FilePage, signal: AbortSignal): Promise<Piece[]> {
    const { file } = page;
    const absent = await file.load(page);
    this.#count(file, page.data.length - totalSize(absent));
    if (absent.length === 0) return [];
    await this.#local.lookAhead(file.bases, page.offset, signal);
    const found = await this.#local.copyInto(page, absent);
    await file.write(page, found);
    this.#count(file, totalSize(found));
    const offsets = new Set(found.map(({ offset }) => offset));
    return absent.filter(({ offset }) => !offsets.has(offset));
  }

  async #fetch(session: PieceSession, wanted: Use[][]): Promise<void> {
    const groups = [...byPage(wanted.map(([first]) => first as Use))];
    const pages = groups.map(([{ name, pieces }, some]) => ({
      ...name,
      wanted: some.map((piece) => pieces.indexOf(piece)),
    }));
    let arrived = 0;
    async function* verified(frames: AsyncIterable<Packed>): AsyncIterable<Use[]> {
      for await (const frame of frames) {
        const uses = wanted[arrived++];
        if (!uses) break;
        const { page, piece } = uses[0] as Use;
        const data = unpack(frame, piece.size);
        if (data?.length !== piece.size || pieceId(data) !== piece.id) throw damaged(page.file.wanted.path);
        for (const use of uses) data.copy(bytesOf(use.page, use.piece));
        yield uses;
      }
    }
    const write = async (uses: Use[][]): Promise<void> => {
      for (const [page, pieces] of byPage(uses.flat())) {
        await page.file.write(page, pieces);
        this.#local.add(page.file, pieces);
        this.#count(page.file, totalSize(pieces));
      }
    };
    await session.call("fetch", { pages }, { receive: (frames) => writeAsTheyCome(verified(frames), write) });
    if (arrived !== wanted.length)
      throw new MusterError("unavailable", "The server sent other pieces than were asked for.");
  }

  #count(file: PartialFile, bytes: number): void {
    const held = (this.#held.get(file) ?? 0) + bytes;
    this.#held.set(file, held);
    this.report(file.wanted, held);
  }
}
