import type { LogPart } from "../../schemas/entities/task.ts";

/** Where some output came from. */
export type Source = Pick<LogPart, "stream" | "console">;

export interface Piece extends Source {
  data: Buffer;
}

/** The last bytes of some output, in memory. */
export class LogTail {
  /** How many bytes have been added, kept or not. */
  added = 0;
  readonly #mostBytes: number;
  #pieces: Piece[] = [];
  #bytes = 0;

  constructor(mostBytes: number) {
    this.#mostBytes = mostBytes;
  }

  add({ stream, console, data }: Piece): void {
    this.#pieces.push({ stream, console, data });
    this.added += data.length;
    this.#bytes += data.length;
    if (this.#bytes > 2 * this.#mostBytes) this.#shrink();
  }

  /** What is kept, and how many bytes came before it. */
  read(): { pieces: Piece[]; skipped: number } {
    this.#shrink();
    return { pieces: this.#pieces, skipped: this.added - this.#bytes };
  }

  #shrink(): void {
    let excess = Math.max(0, this.#bytes - this.#mostBytes);
    this.#bytes -= excess;
    this.#pieces = this.#pieces.flatMap(({ data, ...source }) => {
      const rest = data.subarray(excess);
      excess = Math.max(0, excess - data.length);
      return rest.length > 0 ? { ...source, data: rest } : [];
    });
  }
}
