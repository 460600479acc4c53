import { setTimeout as sleep } from "node:timers/promises";
import { staleServerError } from "../requests/freshness-gate.ts";
import type { Room } from "./queue-budget.ts";

const POLL_MS = 25;
const LONGEST_WAIT_MS = 15_000;
/** A server may always have this part of a share unconfirmed, or a burst would near its limit ever more slowly. */
const LEAST_PART_OF_SHARE = 0.02;

/** The servers on one database. cluster/membership.ts implements it. */
export interface Servers {
  readonly addresses: unknown[];
  /** Every change stored before this moment, on the monotonic clock, has been received. */
  readonly caughtUpTo: number;
}

/**
 * Keeps several servers from each giving a key all that is left of its share. A submission is unconfirmed until this
 * server has heard of everything stored before it. Each server's unconfirmed submissions stay within its part of what
 * is left, and the rest wait. A key that is far from its limit never waits.
 */
export class SubmissionPacer {
  readonly #servers: Servers;
  readonly #unconfirmedBytes = new Map<string, number>();
  /** Oldest first. */
  readonly #written: { keyId: string; bytes: number; at: number }[] = [];
  #nextPoll: Promise<void> | undefined;

  constructor(servers: Servers) {
    this.#servers = servers;
  }

  /** Calls `write` in the same turn as the `room` that allowed it. `room` throws if the key has none. */
  async run<Result>(keyId: string, bytes: number, room: () => Room, write: () => Promise<Result>): Promise<Result> {
    const began = performance.now();
    while (!this.#mayProceed(keyId, room())) {
      if (performance.now() - began > LONGEST_WAIT_MS) throw staleServerError();
      this.#nextPoll ??= sleep(POLL_MS).then(() => (this.#nextPoll = undefined));
      await this.#nextPoll;
    }
    this.#count(keyId, bytes);
    try {
      return await write();
    } finally {
      this.#written.push({ keyId, bytes, at: performance.now() });
    }
  }

  #mayProceed(keyId: string, { left, share }: Room): boolean {
    const { addresses, caughtUpTo } = this.#servers;
    const firstUnconfirmed = this.#written.findIndex(({ at }) => at >= caughtUpTo);
    for (const confirmed of this.#written.splice(0, firstUnconfirmed < 0 ? Infinity : firstUnconfirmed))
      this.#count(confirmed.keyId, -confirmed.bytes);
    const part = Math.max(left / addresses.length, share * LEAST_PART_OF_SHARE);
    return addresses.length <= 1 || (this.#unconfirmedBytes.get(keyId) ?? 0) < part;
  }

  #count(keyId: string, bytes: number): void {
    const total = (this.#unconfirmedBytes.get(keyId) ?? 0) + bytes;
    if (total > 0) this.#unconfirmedBytes.set(keyId, total);
    else this.#unconfirmedBytes.delete(keyId);
  }
}
