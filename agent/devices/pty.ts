import { constants, openSync, writeSync } from "node:fs";
import { LinuxPortBinding } from "@serialport/bindings-cpp";
import type { SerialSettings } from "../../schemas/protocol/stream.ts";
import { ignoring, isLibraryError, isSystemError } from "../../system/bugs.ts";
import { cFunction, checked } from "../../system/libc.ts";
import { tryIgnoring } from "../../system/try.ts";
import { Tty } from "./tty.ts";

/** Output that nobody reads is kept up to this much. Like a UART, the port then drops it. */
const MOST_UNREAD_BYTES = 1024 * 1024;
const FULL_RETRY_MS = 10;
const READ_BYTES = 4096;

/** A pseudo-terminal. Programs use `path` as a serial port, and the agent plays the board. */
export class Pty {
  readonly path: string;
  /** Kept open, so that the pty and its settings last between programs. */
  readonly tty: Tty;
  readonly #master: LinuxPortBinding;
  #unread = Buffer.alloc(0);
  #retry: NodeJS.Timeout | undefined;

  static async open(settings: SerialSettings): Promise<Pty> {
    const fd = openSync("/dev/ptmx", constants.O_RDWR | constants.O_NOCTTY | constants.O_NONBLOCK);
    const master = new LinuxPortBinding(fd, {} as LinuxPortBinding["openOptions"]);
    try {
      checked("unlockpt", cFunction("int unlockpt(int)")(fd));
      const path: string = cFunction("const char *ptsname(int)")(fd);
      const tty = await Tty.open(path);
      await tty.configure(settings);
      return new Pty(path, tty, master);
    } catch (error) {
      await master.close();
      throw error;
    }
  }

  private constructor(path: string, tty: Tty, master: LinuxPortBinding) {
    this.path = path;
    this.tty = tty;
    this.#master = master;
  }

  /** What programs write, until the pty is closed. */
  async *input(): AsyncGenerator<Buffer> {
    for (;;) {
      const read = await this.#master.read(Buffer.allocUnsafe(READ_BYTES), 0, READ_BYTES).catch((error: unknown) => {
        if (this.#master.isOpen) throw error;
      });
      if (!read) return;
      yield read.buffer.subarray(0, read.bytesRead);
    }
  }

  /** Gives programs this to read. */
  output(data: Buffer): void {
    if (this.#unread.length < MOST_UNREAD_BYTES) this.#unread = Buffer.concat([this.#unread, data]);
    if (!this.#retry) this.#flush();
  }

  /** Drops what has not been read, and any exclusive mode that a program has left. */
  reset(): void {
    this.#unread = Buffer.alloc(0);
    this.tty.discardBuffers();
    this.tty.share();
  }

  async close(): Promise<void> {
    clearTimeout(this.#retry);
    await this.#master.close().catch(ignoring(isLibraryError));
    await this.tty.close();
  }

  #flush(): void {
    const { fd } = this.#master;
    this.#retry = undefined;
    if (fd === null || this.#unread.length === 0) return;
    this.#unread = this.#unread.subarray(tryIgnoring(isSystemError, () => writeSync(fd, this.#unread)) ?? 0);
    if (this.#unread.length > 0) this.#retry = setTimeout(() => this.#flush(), FULL_RETRY_MS);
  }
}
