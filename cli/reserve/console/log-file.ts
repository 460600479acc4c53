import { appendFileSync, closeSync, openSync } from "node:fs";
import { messageOf, Problem } from "../../../schemas/errors.ts";

const NEWLINE = 0x0a;

/** A console's output as it came, with the time before each line. Muster's own remarks get lines of their own. */
export class LogFile {
  readonly #path: string;
  readonly #descriptor: number;
  #midLine = false;

  constructor(path: string) {
    this.#path = path;
    this.#descriptor = this.#attempt(() => openSync(path, "a", 0o600));
  }

  write(data: Buffer, at: Date): void {
    const stamp = Buffer.from(`[${at.toJSON()}] `);
    const pieces: Buffer[] = [];
    for (let start = 0; start < data.length; ) {
      const end = data.indexOf(NEWLINE, start) + 1 || data.length;
      if (!this.#midLine) pieces.push(stamp);
      pieces.push(data.subarray(start, end));
      this.#midLine = data[end - 1] !== NEWLINE;
      start = end;
    }
    this.#attempt(() => appendFileSync(this.#descriptor, Buffer.concat(pieces)));
  }

  remark(text: string): void {
    this.write(Buffer.from(`${this.#midLine ? "\n" : ""}--- muster: ${text}\n`), new Date());
  }

  close(): void {
    closeSync(this.#descriptor);
  }

  #attempt<T>(work: () => T): T {
    try {
      return work();
    } catch (error) {
      throw new Problem(`Cannot write the log ${this.#path} (${messageOf(error)}). Give --log another file.`);
    }
  }
}
