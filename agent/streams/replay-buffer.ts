/** Output that arrives within this long of a timestamp shares it. */
const RESOLUTION_MS = 10;
const MOST_TIMESTAMPS = 32_768;

interface Timestamp {
  offset: number;
  at: number;
}

/** A ring buffer of a port's latest output, addressed by offset from the first byte, with timestamps. */
export class ReplayBuffer {
  /** How many bytes there have been. */
  end = 0;
  readonly #ring: Buffer;
  #timestamps: Timestamp[] = [];

  constructor(capacity: number) {
    // The system backs it with memory only as it is written, and nothing is read that was not written.
    this.#ring = Buffer.allocUnsafeSlow(capacity);
  }

  /** The offset of the oldest byte that is kept. */
  get start(): number {
    return Math.max(0, this.end - this.#ring.length);
  }

  append(data: Buffer, at: number): void {
    if (Math.abs(at - (this.#timestamps.at(-1)?.at ?? -Infinity)) >= RESOLUTION_MS) this.#addTimestamp(at);
    for (let copied = 0; copied < data.length; ) {
      const count = data.copy(this.#ring, this.end % this.#ring.length, copied);
      copied += count;
      this.end += count;
    }
  }

  /** Some bytes from an offset between `start` and `end`. They are valid until the next `append`. */
  read(offset: number, most: number): { data: Buffer; at: number } {
    const index = this.#timestampAt(offset);
    const position = offset % this.#ring.length;
    const length = Math.min(most, (this.#timestamps[index + 1]?.offset ?? this.end) - offset);
    return { data: this.#ring.subarray(position, position + length), at: (this.#timestamps[index] as Timestamp).at };
  }

  /** When there are too many timestamps, those of older output are thinned out. */
  #addTimestamp(at: number): void {
    if (this.#timestamps.length >= MOST_TIMESTAMPS) {
      const kept = this.#timestamps.slice(this.#timestampAt(this.start));
      this.#timestamps = kept.filter((_, index) => index % 2 === 0 || index > MOST_TIMESTAMPS / 2);
    }
    this.#timestamps.push({ offset: this.end, at });
  }

  #timestampAt(offset: number): number {
    let [low, high] = [0, this.#timestamps.length - 1];
    while (low < high) {
      const middle = Math.ceil((low + high) / 2);
      if ((this.#timestamps[middle] as Timestamp).offset <= offset) low = middle;
      else high = middle - 1;
    }
    return low;
  }
}
