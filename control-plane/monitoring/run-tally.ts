import type { Figures, RunResult } from "../../schemas/entities/stats.ts";

/** Waits are counted in buckets that are 1% wide, so that any number of them takes little memory. */
const BUCKETS_PER_E = 100;

/** Some runs that ended alike. */
export interface RunBatch {
  result: RunResult;
  runs: number;
  busyMs: number;
  waitsMs: number[];
}

/** The sums behind one row of statistics. */
export class RunTally {
  #runs = 0;
  #failures = 0;
  #labFaults = 0;
  #busyMs = 0;
  #waits = 0;
  /** Made on first use, since most rows of a large fleet may have no runs. */
  #buckets: Map<number, number> | undefined;

  add({ result, runs, busyMs, waitsMs }: RunBatch): void {
    this.#runs += runs;
    if (result === "failed") this.#failures += runs;
    if (result === "lab_fault") this.#labFaults += runs;
    this.#busyMs += busyMs;
    this.#waits += waitsMs.length;
    for (const waitMs of waitsMs) {
      // Two servers' clocks may differ.
      const bucket = Math.round(BUCKETS_PER_E * Math.log1p(Math.max(0, waitMs)));
      this.#buckets ??= new Map();
      this.#buckets.set(bucket, (this.#buckets.get(bucket) ?? 0) + 1);
    }
  }

  /** Below 0 if this one comes first in a list: more runs that went wrong, and then more runs. */
  compare(other: RunTally): number {
    return other.#failures + other.#labFaults - this.#failures - this.#labFaults || other.#runs - this.#runs;
  }

  counts(): Omit<Figures, "busy_ms" | "utilisation"> {
    const buckets = [...(this.#buckets ?? [])].sort(([one], [other]) => one - other);
    const percentile = (share: number): number | null => {
      let remaining = share * this.#waits;
      for (const [bucket, count] of buckets) {
        remaining -= count;
        if (remaining <= 0) return Math.round(Math.expm1(bucket / BUCKETS_PER_E));
      }
      return null;
    };
    return {
      runs: this.#runs,
      failures: this.#failures,
      lab_faults: this.#labFaults,
      wait_median_ms: percentile(0.5),
      wait_p95_ms: percentile(0.95),
    };
  }

  /** `availableMs` is the time that the devices could have been held for. */
  figures(availableMs: number): Figures {
    const busy_ms = Math.max(0, this.#busyMs);
    const utilisation = availableMs > 0 ? Math.min(1, Number((busy_ms / availableMs).toFixed(4))) : 0;
    return { ...this.counts(), busy_ms, utilisation };
  }
}
