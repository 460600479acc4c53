// Node's own stdout and stderr block the event loop while a terminal is not reading, and so stop lease renewals. They
// also put a pipe into non-blocking mode for every process that shares it. These write from the thread pool instead.
import { fstatSync, type Stats, write, writeSync } from "node:fs";
import { Writable } from "node:stream";
import { isatty } from "node:tty";

/** Another process may have left a shared pipe in non-blocking mode. Then a full one has to be polled. */
const POLL_MS = 5;
/** At an exit that cannot wait, the write that has begun gets this long to stay ahead of the rest. */
const HEAD_START_MS = 50;
/** A reader such as `head` may leave before the output ends, and a terminal may be hung up. */
const READER_GONE = ["EPIPE", "ECONNRESET", "EIO"];

type Callback = (error?: Error | null) => void;

function writeAll(fd: number, data: Buffer, done: Callback): void {
  write(fd, data, (error, written) => {
    if (error?.code === "EAGAIN") setTimeout(writeAll, POLL_MS, fd, data, done);
    else if (error || written === data.length) done(error);
    else writeAll(fd, data.subarray(written), done);
  });
}

class BackgroundWriter extends Writable {
  readonly fd: number;
  readonly isTTY: boolean;
  readonly #nodeStream: () => NodeJS.WriteStream;
  /** Writes that are waiting for the one that has begun. Node documents this property, but its types lack it. */
  declare readonly writableBuffer: { chunk: Buffer }[];

  constructor(fd: number, nodeStream: () => NodeJS.WriteStream) {
    super({ highWaterMark: 64 * 1024 });
    this.fd = fd;
    this.isTTY = isatty(fd);
    this.#nodeStream = nodeStream;
    this.on("error", (error: NodeJS.ErrnoException) => {
      if (!READER_GONE.includes(error.code as string)) throw error;
    });
    process.on("exit", () => this.#writeRest());
  }

  get columns(): number | undefined {
    return this.isTTY && !this.errored ? this.#nodeStream().columns : undefined;
  }

  override _writev(chunks: { chunk: Buffer }[], done: Callback): void {
    writeAll(this.fd, Buffer.concat(chunks.map(({ chunk }) => chunk)), done);
  }

  /** Only a crash leaves any: otherwise a write keeps the process alive. */
  #writeRest(): void {
    if (this.errored || this.writableBuffer.length === 0) return;
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, HEAD_START_MS);
    try {
      for (const { chunk } of this.writableBuffer) writeSync(this.fd, chunk);
    } catch (error) {
      this.destroy(error as Error);
    }
  }
}

/** Replaces `process.stdout` and `process.stderr`, unless they are files, which have no reader to wait for. */
export function replaceStandardStreams(): void {
  // Importing "node:process" reads every enumerable property, and so would make a shared stdin non-blocking.
  Object.defineProperty(process, "stdin", { enumerable: false });
  // Windows has no such modes, and its console needs Node's translation of text.
  if (process.platform === "win32") {
    for (const stream of [process.stdout, process.stderr])
      stream.on("error", (error: NodeJS.ErrnoException) => {
        if (!READER_GONE.includes(error.code as string)) throw error;
      });
    return;
  }
  let last: { stats: Stats; writer: BackgroundWriter } | undefined;
  for (const [name, fd] of [
    ["stdout", 1],
    ["stderr", 2],
  ] as const) {
    const stats = fstatSync(fd);
    if (!stats.isFIFO() && !stats.isSocket() && !isatty(fd)) continue;
    const nodeStream = Object.getOwnPropertyDescriptor(process, name)?.get as () => NodeJS.WriteStream;
    // Two streams to one reader share a queue, which keeps their order.
    const shared = last?.stats.dev === stats.dev && last.stats.ino === stats.ino ? last.writer : undefined;
    last = { stats, writer: shared ?? new BackgroundWriter(fd, nodeStream) };
    Object.defineProperty(process, name, { value: last.writer });
  }
}
