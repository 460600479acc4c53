import { appendFileSync, closeSync, openSync } from "node:fs";
import { messageOf, Problem } from "../../../schemas/errors.ts";
import { StampedLines } from "../../../system/stamped-lines.ts";

/** A console's output as it came, with the time before each line. Muster's own remarks get lines of their own. */
export class LogFile {
  readonly #path: string;
  readonly #descriptor: number;
  readonly #lines = new StampedLines();

  constructor(path: string) {
    this.#path = path;
    this.#descriptor = this.#attempt(() => openSync(path, "a", 0o600));
  }

  write(data: Buffer, at: Date): void {
    this.#attempt(() => appendFileSync(this.#descriptor, this.#lines.output(data, at)));
  }

  remark(text: string): void {
    this.#attempt(() => appendFileSync(this.#descriptor, this.#lines.remark(text)));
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
