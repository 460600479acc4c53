import { closeSync, constants, fstatSync, ftruncateSync, openSync, readSync, writeSync } from "node:fs";
import { messageOf } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { LogPart } from "../../schemas/task.ts";

const STREAMS = ["stdout", "stderr", "muster"] as const;
const HEADER_BYTES = 3;
export const FRAME_BYTES = 4096;
/** The server marks a log as cut only when it is sent more than it keeps. */
const MOST_BYTES = limits.logBytes + FRAME_BYTES;
/** What is kept in memory once the disk has refused a write. */
const OVERFLOW_BYTES = 1024 * 1024;
const SCAN_BYTES = 512 * 1024;

export type Stream = LogPart["stream"];

/** The start of a frame: where it is in the spool, and how many bytes of log come before it. */
export interface Place {
  position: number;
  offset: number;
}

export interface Frame {
  stream: Stream;
  data: Buffer;
  next: Place;
}

function encode(stream: Stream, data: Buffer): Buffer {
  const pieces: Buffer[] = [];
  for (let start = 0; start < data.length; start += FRAME_BYTES) {
    const piece = data.subarray(start, start + FRAME_BYTES);
    pieces.push(Buffer.of(STREAMS.indexOf(stream) + 1, piece.length >> 8, piece.length & 0xff), piece);
  }
  return Buffer.concat(pieces);
}

/** An attempt's log on disk, as frames of a stream's number, a length and the bytes. Writing never waits or throws. */
export class Spool {
  /** The bytes of log so far. */
  length = 0;
  onGrowth = (): void => {};
  readonly path: string;
  #descriptor: number | undefined;
  #fileBytes = 0;
  /** Goes on where the file ends. */
  #overflow: Buffer[] = [];
  #overflowBytes = 0;
  #midLine = false;
  #closed = false;

  constructor(path: string) {
    this.path = path;
  }

  /** Takes in what an earlier agent wrote, up to the last whole frame. */
  load(): void {
    let end: Place = { position: 0, offset: 0 };
    try {
      this.#fileBytes = fstatSync(this.#open()).size;
      for (let last = this.read(end, SCAN_BYTES).at(-1); last; last = this.read(end, SCAN_BYTES).at(-1)) {
        end = last.next;
        this.#midLine = last.data.at(-1) !== 10;
      }
      ftruncateSync(this.#open(), end.position);
    } catch {
      // What cannot be read is no reason to keep the result from the server.
    }
    this.#fileBytes = end.position;
    this.length = end.offset;
  }

  write(stream: Stream, output: Buffer | string): void {
    const data = (typeof output === "string" ? Buffer.from(output) : output).subarray(0, MOST_BYTES - this.length);
    if (this.#closed || data.length === 0 || this.#overflowBytes > OVERFLOW_BYTES) return;
    const frames = encode(stream, data);
    this.length += data.length;
    this.#midLine = data.at(-1) !== 10;
    try {
      if (this.#overflowBytes > 0) throw new Error("the disk is full");
      for (let done = 0; done < frames.length; ) {
        done += writeSync(this.#open(), frames, done, frames.length - done, this.#fileBytes + done);
      }
      this.#fileBytes += frames.length;
    } catch (error) {
      this.#keepInMemory(frames, error);
    }
    this.onGrowth();
  }

  /** A line from the agent itself. */
  remark(text: string): void {
    this.write("muster", `${this.#midLine ? "\n" : ""}${text}\n`);
  }

  /** The whole frames among the next bytes. With room for `2 * FRAME_BYTES`, there is one unless the log ends here. */
  read(from: Place, mostBytes: number): Frame[] {
    const bytes = this.#bytes(from.position, mostBytes);
    const frames: Frame[] = [];
    for (let start = 0, { offset } = from; start + HEADER_BYTES <= bytes.length; ) {
      const stream = STREAMS[bytes.readUint8(start) - 1];
      const end = start + HEADER_BYTES + bytes.readUint16BE(start + 1);
      if (!stream || end > bytes.length) break;
      const data = bytes.subarray(start + HEADER_BYTES, end);
      offset += data.length;
      frames.push({ stream, data, next: { position: from.position + end, offset } });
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

  #keepInMemory(frames: Buffer, cause: unknown): void {
    this.#overflow.push(frames);
    this.#overflowBytes += frames.length;
    if (this.#overflowBytes <= OVERFLOW_BYTES) return;
    const mark = Buffer.from(`\nThe rest of this log is lost: the host cannot store it (${messageOf(cause)}).\n`);
    this.#overflow.push(encode("muster", mark));
    this.length += mark.length;
  }
}
