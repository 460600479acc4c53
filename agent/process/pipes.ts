import { closeSync, constants, openSync, readSync } from "node:fs";
import { Socket, type SocketConstructorOpts } from "node:net";
import { getSystemErrorName } from "node:util";
import { cFunction } from "../../system/libc.ts";
import { tryIgnoringCodes } from "../../system/try.ts";

/** Shared, since each read is copied out at once. */
const CHUNK = Buffer.allocUnsafeSlow(64 * 1024);
/** Enough to empty the largest pipe that a program can ask for. */
const MOST_READS = 16;

/** A real pipe. What Node calls one is a socket, on which a script's `> /dev/stderr` fails. */
export function createPipe(): { reader: number; writer: number } {
  const ends = new Int32Array(2);
  const error: number = cFunction("int uv_pipe(int *, int, int)")(ends, 0, 0);
  if (error !== 0) throw new Error(`Making a pipe failed with ${getSystemErrorName(error)}`);
  return { reader: ends[0] as number, writer: ends[1] as number };
}

/** Carries one output stream of programs to a listener. */
export class OutputPipe {
  /** The descriptor for programs. */
  readonly writer: number;
  readonly #reader: number;
  readonly #socket: Socket;
  readonly #deliver: (length: number) => boolean;

  constructor(onData: (data: Buffer) => void) {
    const { reader, writer } = createPipe();
    this.#reader = reader;
    this.writer = writer;
    if (process.platform === "linux") {
      // This end can also read, so a flashing tool gets no SIGPIPE if the agent dies.
      this.writer = openSync(`/proc/self/fd/${writer}`, constants.O_RDWR);
      closeSync(writer);
    }
    this.#deliver = (length) => {
      onData(Buffer.from(CHUNK.subarray(0, length)));
      return true;
    };
    const onread = { buffer: CHUNK, callback: this.#deliver };
    this.#socket = new Socket({ fd: reader, readable: true, writable: false, onread } as SocketConstructorOpts);
  }

  /** Delivers what has been written so far. It cannot wait for EOF, as a helper or daemon may keep the pipe open. */
  flush(): void {
    tryIgnoringCodes(["EAGAIN"], () => {
      for (let reads = 0; reads < MOST_READS; reads++) this.#deliver(readSync(this.#reader, CHUNK));
    });
  }

  close(): void {
    this.flush();
    this.#socket.destroy();
    closeSync(this.writer);
  }
}
