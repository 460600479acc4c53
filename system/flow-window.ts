import pLimit from "p-limit";
import { acquireSlot } from "./async.ts";

/** How long the bytes in flight may take beyond a round trip. It is what a renewal on the same link waits at most. */
const QUEUE_MS = 700;
const LONGEST_ROUND_TRIP_MS = 1000;
const MOST_GROWTH = 4;
const MOST_REQUESTS = 4;
/** Both ends hold what is in flight in memory. */
const MOST_BYTES = 8.125 * 1024 * 1024;
/** After this long unused, the link's speed is found afresh. */
const STALE_MS = 10_000;

/** The right to have one request in flight. It lasts until that request has ended. */
export interface Slot {
  /** How much the request should carry. */
  bytes: number;
  /** Runs the request, and learns from how long it takes to move this many bytes. */
  use<T>(bytes: number | ((result: T) => number), request: () => Promise<T>): Promise<T>;
}

/**
 * Sizes and paces bulk requests in one direction: enough in flight to fill the link, and too little to build a queue in
 * front of other traffic. A very slow link gets one small request at a time.
 */
export class FlowWindow {
  readonly #smallest: number;
  readonly #largest: number;
  readonly #slots = pLimit(1);
  #bytes = 0;
  #delivered = 0;
  #quickestMs = LONGEST_ROUND_TRIP_MS;
  #usedAt = -Infinity;

  /** Takes the range of one request's size. */
  constructor(smallest: number, largest: number) {
    this.#smallest = smallest;
    this.#largest = largest;
  }

  async acquire(signal: AbortSignal): Promise<Slot> {
    if (this.#slots.activeCount === 0 && performance.now() - this.#usedAt > STALE_MS) this.#resize(2 * this.#smallest);
    const release = await acquireSlot(this.#slots, signal);
    const bytes = Math.min(this.#largest, Math.floor(this.#bytes / this.#slots.concurrency));
    return { bytes, use: (moved, request) => this.#measure(moved, request).finally(release) };
  }

  async #measure<T>(bytes: number | ((result: T) => number), request: () => Promise<T>): Promise<T> {
    const [startedAt, deliveredBefore] = [performance.now(), this.#delivered];
    try {
      const result = await request();
      const tookMs = Math.max(1, performance.now() - startedAt);
      this.#delivered += typeof bytes === "number" ? bytes : bytes(result);
      this.#quickestMs = Math.min(this.#quickestMs, tookMs);
      const targetMs = this.#quickestMs + QUEUE_MS;
      const fitting = ((this.#delivered - deliveredBefore) * targetMs) / tookMs;
      // A quick request that had little to carry says nothing against the window.
      if (tookMs > targetMs) this.#resize(Math.min(this.#bytes, fitting));
      else this.#resize(Math.max(this.#bytes, Math.min(fitting, MOST_GROWTH * this.#bytes)));
      return result;
    } catch (error) {
      this.#resize(this.#smallest);
      throw error;
    } finally {
      this.#usedAt = performance.now();
    }
  }

  #resize(bytes: number): void {
    this.#bytes = Math.max(this.#smallest, Math.min(bytes, MOST_REQUESTS * this.#largest, MOST_BYTES));
    // Two requests hide the round trip. A cut loses part of each, so there are more only once those are full.
    const full = Math.ceil(this.#bytes / this.#largest);
    this.#slots.concurrency = this.#bytes < 2 * this.#smallest ? 1 : Math.max(2, full);
  }
}
