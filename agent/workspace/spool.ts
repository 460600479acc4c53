import { closeSync, constants, fstatSync, ftruncateSync, openSync, readSync, writeSync } from "node:fs";
import { consoleName, type LogPart } from "../../schemas/entities/task.ts";
import { messageOf } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { isSystemError } from "../../system/bugs.ts";
import { StampedLines } from "../../system/stamped-lines.ts";
import { tryIgnoring } from "../../system/try.ts";
import { LogTail, type Piece, type Source } from "./log-tail.ts";

const STREAMS = ["stdout", "stderr", "muster"] as const;
/** In place of a stream's number: the header goes on with the length of a console's name, and that name. */
const CONSOLE = STREAMS.length + 1;
const HEADER_BYTES = 3;
export const FRAME_BYTES = 4096;
/** How much of a log's start is kept. With its tail and some notices, that fits the server's limit. */
const HEAD_BYTES = limits.logBytes - limits.logTailBytes - 4 * FRAME_BYTES;
/** What is still sent of a backlog that is skipped. It takes under a second at 1 Mbit/s. */
const BACKLOG_TAIL_BYTES = 64 * 1024;
/** What is kept in memory once the disk has refused a write. */
const OVERFLOW_BYTES = 1024 * 1024;
const SCAN_BYTES = 512 * 1024;

export type Stream = LogPart["stream"];

/** The start of a frame: where it is in the spool, and how many bytes of log come before it. */
export interface Cursor {
  position: number;
  offset: number;
}

export interface Frame extends Piece {
  next: Cursor;
}

function encode({ stream, console }: Source, data: Buffer): Buffer {
  const kind = console ? CONSOLE : STREAMS.indexOf(stream) + 1;
  const name = console ? [console.length, ...Buffer.from(console)] : [];
  const pieces: Buffer[] = [];
  for (let start = 0; start < data.length; start += FRAME_BYTES) {
    const piece = data.subarray(start, start + FRAME_BYTES);
    pieces.push(Buffer.of(kind, piece.length >> 8, piece.length & 0xff, ...name), piece);
  }
  return Buffer.concat(pieces);
}

/**
 * An attempt's log on disk, as frames of a stream's number, a length and the bytes. Writing never waits or throws.
 * Once the log or the disk is full, only the latest output is kept, and `end` adds that.
 */
export class Spool {
  /** The bytes of log so far. */
  length = 0;
  onGrowth = (_source: Source): void => {};
  readonly path: string;
  #descriptor: number | undefined;
  #fileBytes = 0;
  /** The frames that follow the file's end, once the disk has refused a write. */
  #overflow: Buffer[] = [];
  #overflowBytes = 0;
  #diskError: unknown;
  #tail: LogTail | undefined;
  #ended = false;
  #midLine = false;
  /** For each console in the log, whether it ends in mid-line. */
  readonly #consoles = new Map<string, boolean>();
  #closed = false;

  constructor(path: string) {
    this.path = path;
  }

  /** Reads what an earlier agent wrote, up to the last whole frame. */
  load(): void {
    let end: Cursor = { position: 0, offset: 0 };
    // An unreadable log must not keep the result from the server.
    tryIgnoring(isSystemError, () => {
      this.#fileBytes = fstatSync(this.#open()).size;
      for (const frame of this.#framesFrom(end)) {
        end = frame.next;
        this.#noteEnd(frame, frame.data);
      }
      ftruncateSync(this.#open(), end.position);
    });
    this.#fileBytes = end.position;
    this.length = end.offset;
  }

  write(stream: Stream, output: Buffer | string): void {
    this.#write({ stream }, typeof output === "string" ? Buffer.from(output) : output);
  }

  /** A reservation's consoles share its log, and so its limit. The name must be a `consoleName`. */
  writeConsole(name: string, data: Buffer): void {
    this.#write({ stream: "stdout", console: name }, data);
  }

  #write(source: Source, data: Buffer): void {
    if (source.console && !this.#consoles.has(source.console)) this.#consoles.set(source.console, false);
    const diskFull = this.#overflowBytes > OVERFLOW_BYTES;
    const room = this.#ended ? Infinity : this.#tail || diskFull ? 0 : Math.max(0, HEAD_BYTES - this.length);
    this.#append(source, data.subarray(0, room));
    if (data.length <= room) return;
    if (!this.#tail) {
      const cause = diskFull
        ? `The host cannot store more of this log (${messageOf(this.#diskError)}).`
        : `The log is near its limit of ${limits.logBytes} bytes.`;
      this.#appendNotice(`${cause} Its end follows when the task is over.`);
      this.#tail = new LogTail(limits.logTailBytes);
    }
    this.#tail.add({ ...source, data: data.subarray(room) });
  }

  /** A line from the agent itself. */
  writeNotice(text: string): void {
    this.write("muster", `${this.#midLine || this.#tail ? "\n" : ""}${text}\n`);
  }

  /** Call it once the programs have ended. Only notices may follow. */
  end(): void {
    this.#ended = true;
    if (this.#tail) this.#appendTail(this.#tail, "");
    this.#tail = undefined;
  }

  /** Replaces everything after the cursor by its last lines. None of it may have been sent. */
  skipFrom(cursor: Cursor): void {
    if (this.length - cursor.offset <= 2 * BACKLOG_TAIL_BYTES) return;
    const tail = new LogTail(BACKLOG_TAIL_BYTES);
    for (const frame of this.#framesFrom(cursor)) tail.add(frame);
    const kept = Buffer.concat(this.#overflow).subarray(0, Math.max(0, cursor.position - this.#fileBytes));
    if (cursor.position < this.#fileBytes) ftruncateSync(this.#open(), cursor.position);
    this.#fileBytes = Math.min(this.#fileBytes, cursor.position);
    [this.#overflow, this.#overflowBytes] = [[kept], kept.length];
    this.length = cursor.offset;
    this.#midLine = true;
    for (const name of this.#consoles.keys()) this.#consoles.set(name, true);
    this.#appendTail(tail, ", since the task was cancelled before they were sent");
  }

  /** The whole frames among the next bytes. With room for `2 * FRAME_BYTES`, there is one unless the log ends here. */
  read(from: Cursor, mostBytes: number): Frame[] {
    const bytes = this.#bytes(from.position, mostBytes);
    const frames: Frame[] = [];
    for (let start = 0, { offset } = from; start + HEADER_BYTES <= bytes.length; ) {
      const named = bytes[start] === CONSOLE;
      const stream = named ? "stdout" : STREAMS[bytes.readUint8(start) - 1];
      const body = start + HEADER_BYTES + (named ? 1 + (bytes[start + HEADER_BYTES] ?? 0) : 0);
      const end = body + bytes.readUint16BE(start + 1);
      if (!stream || end > bytes.length) break;
      const console = named ? bytes.toString("latin1", start + HEADER_BYTES + 1, body) : undefined;
      // A power cut can leave zeros in place of a name.
      if (named && !consoleName.safeParse(console).success) break;
      const data = bytes.subarray(body, end);
      offset += data.length;
      frames.push({ stream, console, data, next: { position: from.position + end, offset } });
      start = end;
    }
    return frames;
  }

  close(): void {
    this.#closed = true;
    if (this.#descriptor !== undefined) closeSync(this.#descriptor);
    this.#descriptor = undefined;
  }

  #open(): number {
    if (this.#closed) throw new Error("The log is closed.");
    this.#descriptor ??= openSync(this.path, constants.O_RDWR | constants.O_CREAT, 0o600);
    return this.#descriptor;
  }

  #bytes(position: number, mostBytes: number): Buffer {
    if (position >= this.#fileBytes) {
      if (this.#overflow.length !== 1) this.#overflow = [Buffer.concat(this.#overflow)];
      return (this.#overflow[0] as Buffer).subarray(position - this.#fileBytes).subarray(0, mostBytes);
    }
    const bytes = Buffer.allocUnsafe(Math.min(mostBytes, this.#fileBytes - position));
    return bytes.subarray(0, readSync(this.#open(), bytes, 0, bytes.length, position));
  }

  *#framesFrom(start: Cursor): Iterable<Frame> {
    for (let frames = this.read(start, SCAN_BYTES); frames.length > 0; ) {
      yield* frames;
      frames = this.read((frames.at(-1) as Frame).next, SCAN_BYTES);
    }
  }

  #append(source: Source, data: Buffer): void {
    if (this.#closed || data.length === 0) return;
    const frames = encode(source, data);
    this.length += data.length;
    this.#noteEnd(source, data);
    try {
      if (this.#overflowBytes > 0) throw this.#diskError;
      for (let done = 0; done < frames.length; ) {
        done += writeSync(this.#open(), frames, done, frames.length - done, this.#fileBytes + done);
      }
      this.#fileBytes += frames.length;
    } catch (error) {
      this.#diskError = error;
      this.#overflow.push(frames);
      this.#overflowBytes += frames.length;
    }
    this.onGrowth(source);
  }

  #noteEnd({ console }: Source, data: Buffer): void {
    if (console) this.#consoles.set(console, data.at(-1) !== 10);
    else this.#midLine = data.at(-1) !== 10;
  }

  /** Tells of a gap. Each console is told too, since it is read by itself. */
  #appendNotice(text: string): void {
    this.#append({ stream: "muster" }, Buffer.from(`${this.#midLine ? "\n" : ""}${text}\n`));
    for (const [console, midLine] of this.#consoles)
      this.#append({ stream: "stdout", console }, new StampedLines(midLine).remark(text));
  }

  #appendTail(tail: LogTail, why: string): void {
    const { pieces, skipped } = tail.read();
    if (skipped > 0) this.#appendNotice(`${skipped} bytes of the log are left out here${why}.`);
    for (const piece of pieces) this.#append(piece, piece.data);
  }
}
