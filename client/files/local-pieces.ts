import { lstat } from "node:fs/promises";
import { PAGE_SPAN_BYTES } from "../../schemas/protocol/pieces.ts";
import { ignoring, isSystemError } from "../../system/bugs.ts";
import {
  bytesOf,
  cutPage,
  decodeList,
  ENTRY_BYTES,
  type Page,
  type Piece,
  pieceId,
} from "../../system/pieces/chunking.ts";
import { readInto, withFile } from "./digest.ts";

/** Earlier files are indexed this far ahead of a download, all together, so that memory does not grow with their size. */
const LOOK_AHEAD_BYTES = 2 * 1024 ** 3;
/** The index holds between this many pieces and twice as many. */
const GENERATION = 128 * 1024;
const LIST_READ_BYTES = 4096 * ENTRY_BYTES;

/** A file on this machine that may have pieces in common with a download. */
export interface Basis {
  path: string;
  /** Where a download saved the list of its pieces. Without that, the file itself is read. */
  listPath?: string | undefined;
}

interface Place {
  source: { path: string };
  offset: number;
}

/** Thirty bits of an id. Whatever is read is verified, so a mistake only costs a piece's download. */
function keyOf({ id }: Piece): number {
  return Number.parseInt(id.slice(0, 8), 16) >>> 2;
}

async function* piecesOf({ path, listPath }: Basis): AsyncGenerator<Piece[], undefined> {
  const stats = await lstat(path);
  if (!stats.isFile()) return;
  const read = (from: string, bytes: number, position: number): Promise<Buffer> =>
    withFile(from, "r", (file) => readInto(file, Buffer.allocUnsafe(bytes), position));
  for (let offset = 0, listed = 0; offset < stats.size; ) {
    const list = listPath && (await read(listPath, LIST_READ_BYTES, listed).catch(ignoring(isSystemError)));
    listed += LIST_READ_BYTES;
    const pieces = list?.length
      ? decodeList(list as Buffer, offset)
      : cutPage(await read(path, Math.min(PAGE_SPAN_BYTES, stats.size - offset), offset), offset).pieces;
    const last = pieces.at(-1);
    if (!last) return;
    offset = last.offset + last.size;
    yield pieces;
  }
}

/** Splits pieces into runs, each of which is one read or write. */
export function runsOf<Item>(items: Item[], follows: (previous: Item, item: Item) => boolean): Item[][] {
  const runs: Item[][] = [];
  for (const item of items) {
    const run = runs.at(-1);
    if (run && follows(run.at(-1) as Item, item)) run.push(item);
    else runs.push([item]);
  }
  return runs;
}

export function adjacent(previous: Piece, piece: Piece): boolean {
  return previous.offset + previous.size === piece.offset;
}

/** The bytes of a page that a run of adjacent pieces covers. */
export function bytesOfRun(page: Page, run: Piece[]): Buffer {
  const [first, last] = [run[0], run.at(-1)] as [Piece, Piece];
  return bytesOf(page, { offset: first.offset, size: last.offset + last.size - first.offset });
}

/** Where pieces can be found on this machine. The files may change or vanish at any time. */
export class LocalPieces {
  #newer = new Map<number, Place>();
  #older = new Map<number, Place>();
  readonly #readers = new Map<Basis, { pieces: AsyncGenerator<Piece[], undefined>; end: number }>();

  add(source: Place["source"], pieces: Piece[]): void {
    if (this.#newer.size >= GENERATION) [this.#older, this.#newer] = [this.#newer, new Map()];
    for (const piece of pieces) this.#newer.set(keyOf(piece), { source, offset: piece.offset });
  }

  /** Indexes these files as far as a download that is at `offset` needs. */
  async lookAhead(bases: Basis[], offset: number, signal: AbortSignal): Promise<void> {
    for (const basis of bases) {
      const reader = this.#readers.get(basis) ?? { pieces: piecesOf(basis), end: 0 };
      this.#readers.set(basis, reader);
      while (reader.end < offset + LOOK_AHEAD_BYTES / bases.length) {
        signal.throwIfAborted();
        const pieces = (await reader.pieces.next().catch(ignoring(isSystemError)))?.value;
        if (!pieces) break;
        this.add(basis, pieces);
        reader.end = (pieces.at(-1) as Piece).offset;
      }
    }
  }

  /** Copies those of the pieces that it finds into their page, and returns them. */
  async copyInto(page: Page, pieces: Piece[]): Promise<Piece[]> {
    const placed = pieces.flatMap((piece) => {
      const from = this.#newer.get(keyOf(piece)) ?? this.#older.get(keyOf(piece));
      return from ? { ...piece, from } : [];
    });
    const runs = runsOf(
      placed,
      (a, b) => adjacent(a, b) && a.from.source === b.from.source && a.from.offset + a.size === b.from.offset,
    );
    for (const source of new Set(placed.map(({ from }) => from.source))) {
      await withFile(source.path, "r", async (file) => {
        for (const run of runs) {
          const { from } = run[0] as (typeof placed)[number];
          if (from.source === source) await readInto(file, bytesOfRun(page, run), from.offset);
        }
      }).catch(ignoring(isSystemError));
    }
    return placed.filter((piece) => pieceId(bytesOf(page, piece)) === piece.id);
  }
}
