import type { LogPart } from "../../schemas/entities/task.ts";

export interface Piece {
  stream: LogPart["stream"];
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

  add({ stream, data }: Piece): void {
    this.#pieces.push({ stream, data });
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
    this.#pieces = this.#pieces.flatMap(({ stream, data }) => {
      const rest = data.subarray(excess);
      excess = Math.max(0, excess - data.length);
      return rest.length > 0 ? { stream, data: rest } : [];
    });
  }
}
