import { execFile } from "node:child_process";
import { constants, openSync } from "node:fs";
import { mkdtemp, rm } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";

const BATCH = 32;

export interface Pipe {
  /** The descriptor that the agent reads. */
  reader: number;
  /** The descriptor for the program. */
  writer: number;
}

/**
 * Real pipes for programs' output. What Node calls a pipe is a socket, on which a script's `> /dev/stderr` fails, and
 * which would kill a flashing tool with SIGPIPE if the agent died. Node cannot make one, so `mkfifo` makes a batch.
 */
export class PipeSupply {
  readonly #folder: string;
  readonly #spare: Pipe[] = [];
  #refilling: Promise<void> | undefined;

  constructor(folder: string) {
    this.#folder = folder;
  }

  /** One each for standard output and standard error. The taker closes them. */
  async takePair(): Promise<[Pipe, Pipe]> {
    while (this.#spare.length < 2) {
      this.#refilling ??= this.#refill().finally(() => {
        this.#refilling = undefined;
      });
      await this.#refilling;
    }
    return this.#spare.splice(-2) as [Pipe, Pipe];
  }

  /** The descriptors that nobody took, for the owner to close. */
  drain(): number[] {
    return this.#spare.splice(0).flatMap(({ reader, writer }) => [reader, writer]);
  }

  async #refill(): Promise<void> {
    const folder = await mkdtemp(join(this.#folder, "pipes-"));
    try {
      const paths = Array.from({ length: BATCH }, (_, index) => join(folder, String(index)));
      await promisify(execFile)("mkfifo", paths, { env: { PATH: `/usr/bin:/bin:${process.env.PATH}` } });
      for (const path of paths) {
        // The program's end can also read, so the pipe never lacks a reader.
        const writer = openSync(path, constants.O_RDWR);
        this.#spare.push({ writer, reader: openSync(path, constants.O_RDONLY | constants.O_NONBLOCK) });
      }
    } finally {
      await rm(folder, { recursive: true, force: true });
    }
  }
}
