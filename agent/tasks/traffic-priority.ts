import { unlessAborted } from "../../system/async.ts";

/** Lets the uploads of cancelled tasks wait while any other task has something to send or fetch. */
export class TrafficPriority {
  readonly #urgent = new Set<Promise<unknown>>();

  /** Counts a transfer as urgent until it settles. */
  urgent<T>(transfer: Promise<T>): Promise<T> {
    const settled: Promise<unknown> = Promise.allSettled([transfer]).then(() => this.#urgent.delete(settled));
    this.#urgent.add(settled);
    return transfer;
  }

  async untilQuiet(signal: AbortSignal): Promise<void> {
    while (this.#urgent.size > 0) await unlessAborted(Promise.all(this.#urgent), signal);
  }
}
