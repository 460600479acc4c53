import { closeSync, constants, existsSync, openSync, readSync } from "node:fs";

/** A port that has gone must be closed quickly, or it would come back under another name. */
const POLL_MS = 10;
const READ_BYTES = 64 * 1024;

/** Keeps a tty open, unlocked and unread, so that the kernel buffers whatever an action does not read from it. */
export class UnreadOutput {
  #descriptor: number | undefined;
  #timer: NodeJS.Timeout;

  /** Throws if the tty cannot be opened. */
  constructor(path: string) {
    this.#descriptor = openSync(path, constants.O_RDONLY | constants.O_NONBLOCK | constants.O_NOCTTY);
    this.#timer = setInterval(() => existsSync(path) || this.close(), POLL_MS);
  }

  /** Passes on what is buffered, and what follows until `close`. Opening the port again would discard it. */
  collect(onData: (data: Buffer) => void): void {
    const buffer = Buffer.allocUnsafe(READ_BYTES);
    const read = (): void => {
      try {
        for (let count = 1; count > 0 && this.#descriptor !== undefined; ) {
          count = readSync(this.#descriptor, buffer);
          if (count > 0) onData(buffer.subarray(0, count));
        }
      } catch (error) {
        if ((error as NodeJS.ErrnoException).code !== "EAGAIN") this.close();
      }
    };
    clearInterval(this.#timer);
    this.#timer = setInterval(read, 1);
    read();
  }

  close(): void {
    clearInterval(this.#timer);
    if (this.#descriptor !== undefined) closeSync(this.#descriptor);
    this.#descriptor = undefined;
  }
}
