/** Output that arrives within this long of a mark shares its time. */
const MARK_MS = 10;
const MOST_MARKS = 32_768;

interface Mark {
  offset: number;
  at: number;
}

/** The latest output of a port, by its offset from the first byte, with when each part was read. */
export class ReplayBuffer {
  /** How many bytes there have been. */
  end = 0;
  readonly #ring: Buffer;
  #marks: Mark[] = [];

  constructor(capacity: number) {
    // The system backs it with memory only as it is written, and nothing is read that was not written.
    this.#ring = Buffer.allocUnsafeSlow(capacity);
  }

  /** The offset of the oldest byte that is kept. */
  get start(): number {
    return Math.max(0, this.end - this.#ring.length);
  }

  append(data: Buffer, at: number): void {
    if (Math.abs(at - (this.#marks.at(-1)?.at ?? -Infinity)) >= MARK_MS) this.#mark(at);
    for (let copied = 0; copied < data.length; ) {
      const count = data.copy(this.#ring, this.end % this.#ring.length, copied);
      copied += count;
      this.end += count;
    }
  }

  /** Some bytes from an offset between `start` and `end`. They are valid until the next `append`. */
  read(offset: number, most: number): { data: Buffer; at: number } {
    const index = this.#markAt(offset);
    const position = offset % this.#ring.length;
    const length = Math.min(most, (this.#marks[index + 1]?.offset ?? this.end) - offset);
    return { data: this.#ring.subarray(position, position + length), at: (this.#marks[index] as Mark).at };
  }

  /** When there are too many marks, the times of older output become coarser. */
  #mark(at: number): void {
    if (this.#marks.length >= MOST_MARKS) {
      const kept = this.#marks.slice(this.#markAt(this.start));
      this.#marks = kept.filter((_, index) => index % 2 === 0 || index > MOST_MARKS / 2);
    }
    this.#marks.push({ offset: this.end, at });
  }

  #markAt(offset: number): number {
    let [low, high] = [0, this.#marks.length - 1];
    while (low < high) {
      const middle = Math.ceil((low + high) / 2);
      if ((this.#marks[middle] as Mark).offset <= offset) low = middle;
      else high = middle - 1;
    }
    return low;
  }
}
