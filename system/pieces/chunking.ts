import { createHash, hash } from "node:crypto";
import {
  LARGEST_PIECE_BYTES,
  PAGE_BYTES,
  PAGE_SPAN_BYTES,
  SMALLEST_PIECE_BYTES,
} from "../../schemas/protocol/pieces.ts";

/** Half of a SHA-256 keeps lists short. A collision could only fail an upload, since the whole file is verified too. */
const ID_BYTES = 16;
export const ENTRY_BYTES = ID_BYTES + 2;
/** A cut follows 32 bytes whose gear hash starts with 13 zero bits, so pieces average 20 KiB. */
const HASHED_BYTES = 32;
const CUT_SHIFT = 32 - 13;
/** Changing this table, or the sizes, would stop new files from sharing pieces with stored ones. */
const GEAR = Int32Array.from({ length: 256 }, (_, byte) =>
  createHash("sha256").update(Uint8Array.of(byte)).digest().readInt32BE(),
);

export interface Piece {
  /** In hex. */
  id: string;
  /** Where it starts in its file. */
  offset: number;
  size: number;
}

/** The pieces that start within one `PAGE_BYTES` of a file, and their bytes. */
export interface Page {
  offset: number;
  pieces: Piece[];
  data: Buffer;
}

export function pieceId(data: Uint8Array): string {
  return hash("sha256", data).slice(0, 2 * ID_BYTES);
}

export function pageNumber(offset: number): number {
  return Math.floor(offset / PAGE_BYTES);
}

export function bytesOf(page: Page, { offset, size }: Omit<Piece, "id">): Buffer {
  return page.data.subarray(offset - page.offset, offset - page.offset + size);
}

export function totalSize(items: { size: number }[]): number {
  return items.reduce((sum, { size }) => sum + size, 0);
}

function nextCut(data: Uint8Array, start: number): number {
  const end = Math.min(data.length, start + LARGEST_PIECE_BYTES);
  const earliest = start + SMALLEST_PIECE_BYTES;
  let gear = 0;
  for (let at = earliest - HASHED_BYTES; at < end; at++) {
    gear = ((gear << 1) + (GEAR[data[at] as number] as number)) | 0;
    if (gear >>> CUT_SHIFT === 0 && at >= earliest) return at + 1;
  }
  return end;
}

/** Cuts the page that starts at `offset`. `data` is the next `PAGE_SPAN_BYTES` of the file, or all the rest. */
export function cutPage(data: Buffer, offset: number): Page {
  const room = Math.min(data.length, PAGE_BYTES - (offset % PAGE_BYTES));
  const pieces: Piece[] = [];
  let start = 0;
  while (start < room) {
    const end = nextCut(data, start);
    pieces.push({ id: pieceId(data.subarray(start, end)), offset: offset + start, size: end - start });
    start = end;
  }
  return { offset, pieces, data: data.subarray(0, start) };
}

/** The pages of a stream. */
export async function* cutPages(chunks: AsyncIterable<Buffer>): AsyncIterable<Page> {
  let held: Buffer[] = [];
  let heldBytes = 0;
  let offset = 0;
  function take(): Page {
    const data = held.length === 1 ? (held[0] as Buffer) : Buffer.concat(held);
    const page = cutPage(data, offset);
    held = [data.subarray(page.data.length)];
    heldBytes -= page.data.length;
    offset += page.data.length;
    return page;
  }
  for await (const chunk of chunks) {
    held.push(chunk);
    heldBytes += chunk.length;
    while (heldBytes >= PAGE_SPAN_BYTES) yield take();
  }
  while (heldBytes > 0) yield take();
}

/** Each entry is a piece's id, and its size less one in two bytes. */
export function encodeList(pieces: Piece[]): Buffer {
  const list = Buffer.alloc(pieces.length * ENTRY_BYTES);
  pieces.forEach(({ id, size }, index) => {
    list.write(id, index * ENTRY_BYTES, "hex");
    list.writeUInt16BE(size - 1, index * ENTRY_BYTES + ID_BYTES);
  });
  return list;
}

export function decodeList(list: Buffer, firstOffset: number): Piece[] {
  const pieces: Piece[] = [];
  for (let at = 0, offset = firstOffset; at + ENTRY_BYTES <= list.length; at += ENTRY_BYTES) {
    const size = list.readUInt16BE(at + ID_BYTES) + 1;
    pieces.push({ id: list.toString("hex", at, at + ID_BYTES), offset, size });
    offset += size;
  }
  return pieces;
}
