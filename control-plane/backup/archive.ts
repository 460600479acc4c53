import type { FileHandle } from "node:fs/promises";
import { pipeline } from "node:stream";
import { constants, createGunzip, createGzip } from "node:zlib";
import { BSON } from "mongodb";
import { z } from "zod";
import { messageOf, Problem } from "../../schemas/errors.ts";

/*
 * A backup is the line `muster-backup 1`, and then one gzip stream, whose checksum and length show any damage or
 * truncation. In the stream, each record is a byte for its kind and then one BSON document. The manifest comes first.
 */
const FORMAT_VERSION = 1;
const FIRST_LINE = /^muster-backup (\d{1,9})\n/;
const KINDS = ["manifest", "collection", "document"] as const;
const HEAD_BYTES = 5;
const SMALLEST_BSON = 5;
/** MongoDB's own limit, with its allowance for overhead. */
const LARGEST_BSON = 16 * 1024 * 1024 + 16 * 1024;
const BLOCK_BYTES = 256 * 1024;

const manifest = z.object({
  /** When the reading began. Whatever was acknowledged before then is in the backup. */
  created_at: z.date(),
  database_format: z.int(),
  /** The CA and its key, as PEM. */
  authority: z.string(),
  /** The text of admin.json. */
  admin: z.string().optional(),
});

export type Manifest = z.infer<typeof manifest>;

/** Each document belongs to the collection that was named last. */
export type Entry =
  | { kind: "manifest"; manifest: Manifest }
  | { kind: "collection"; name: string }
  | { kind: "document"; bson: Uint8Array };

function bodyOf(entry: Entry): Uint8Array {
  if (entry.kind === "document") return entry.bson;
  return BSON.serialize(entry.kind === "manifest" ? entry.manifest : { name: entry.name });
}

function entryOf(record: Buffer): Entry {
  const kind = KINDS[record.readUInt8()];
  const bson = record.subarray(1);
  if (kind === "document") return { kind, bson };
  if (kind === "manifest") return { kind, manifest: manifest.parse(BSON.deserialize(bson)) };
  if (kind === "collection") return { kind, name: z.string().parse(BSON.deserialize(bson).name) };
  throw new Error("a record of no known kind");
}

/** Each write to zlib is a trip to another thread, so small records go together. */
async function* inBlocks(entries: AsyncIterable<Entry>): AsyncIterable<Buffer> {
  let parts: Uint8Array[] = [];
  let bytes = 0;
  for await (const entry of entries) {
    const body = bodyOf(entry);
    parts.push(Uint8Array.of(KINDS.indexOf(entry.kind)), body);
    bytes += body.length;
    if (bytes < BLOCK_BYTES) continue;
    yield Buffer.concat(parts);
    [parts, bytes] = [[], 0];
  }
  yield Buffer.concat(parts);
}

/** The bytes of a backup. It throws whatever `entries` throws. */
export async function* packArchive(entries: AsyncIterable<Entry>): AsyncIterable<Buffer> {
  yield Buffer.from(`muster-backup ${FORMAT_VERSION}\n`);
  // A pipeline's error also reaches the reader of its last stream.
  yield* pipeline(inBlocks(entries), createGzip({ level: constants.Z_BEST_SPEED, chunkSize: BLOCK_BYTES }), () => {});
}

async function* splitRecords(chunks: AsyncIterable<Buffer>): AsyncIterable<Buffer[]> {
  let parts: Buffer[] = [];
  let held = 0;
  let wanted = HEAD_BYTES;
  for await (const chunk of chunks) {
    parts.push(chunk);
    held += chunk.length;
    if (held < wanted) continue;
    const bytes = Buffer.concat(parts);
    const records: Buffer[] = [];
    let start = 0;
    for (wanted = HEAD_BYTES; held - start >= HEAD_BYTES; wanted = HEAD_BYTES) {
      const size = bytes.readUInt32LE(start + 1);
      if (size < SMALLEST_BSON || size > LARGEST_BSON) throw new Error("a record of an impossible size");
      wanted = 1 + size;
      if (held - start < wanted) break;
      records.push(bytes.subarray(start, start + wanted));
      start += wanted;
    }
    yield records;
    [parts, held] = [[bytes.subarray(start)], held - start];
  }
  if (held > 0) throw new Error("half a record at the end");
}

async function* blocksOf(file: FileHandle, start: number): AsyncIterable<Buffer> {
  for (let position = start; ; ) {
    const { buffer, bytesRead } = await file.read(Buffer.allocUnsafe(BLOCK_BYTES), 0, BLOCK_BYTES, position);
    if (bytesRead === 0) return;
    position += bytesRead;
    yield buffer.subarray(0, bytesRead);
  }
}

async function skipFirstLine(file: FileHandle, path: string): Promise<number> {
  const { buffer } = await file.read(Buffer.alloc(32), 0, 32, 0);
  const [line, format] = FIRST_LINE.exec(buffer.toString("latin1")) ?? [];
  if (!line) throw new Problem(`${path} is not a Muster backup. Give a file that \`muster backup\` wrote, as it is.`);
  if (Number(format) === FORMAT_VERSION) return line.length;
  throw new Problem(
    `${path} is a backup in format ${format}, and this Muster reads ${FORMAT_VERSION}. Upgrade Muster.`,
  );
}

/**
 * Reads a backup from its start, some entries at a time. Damage may show only at the end, so trust nothing before a
 * pass has finished.
 */
export async function* unpackArchive(file: FileHandle, path: string): AsyncIterable<Entry[]> {
  try {
    const start = await skipFirstLine(file, path);
    const content = pipeline(blocksOf(file, start), createGunzip({ chunkSize: BLOCK_BYTES }), () => {});
    let previous: Entry["kind"] | undefined;
    for await (const records of splitRecords(content)) {
      const entries = records.map(entryOf);
      for (const { kind } of entries) {
        const misplaced = kind === "manifest" ? previous : !previous;
        if (misplaced || (previous === "manifest" && kind === "document")) throw new Error("records out of order");
        previous = kind;
      }
      yield entries;
    }
    if (!previous) throw new Error("no records");
  } catch (cause) {
    if (cause instanceof Problem) throw cause;
    if ((cause as NodeJS.ErrnoException).syscall) throw unreadable(path, cause);
    throw new Problem(`The backup ${path} is damaged or cut short. Copy it again, or use another.`, { cause });
  }
}

export function unreadable(path: string, cause: unknown): Problem {
  return new Problem(`Cannot read ${path} (${messageOf(cause)}). Give a backup's path: a file, not a pipe.`, { cause });
}
