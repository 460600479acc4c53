import { setTimeout as sleep } from "node:timers/promises";
import type { Database } from "../storage/database.ts";

const TICK_MS = 200;
/** A tick that takes longer than this means that the server or its database stood still. */
const STALL_MS = 2000;

export interface Deadline {
  /** How long from now. */
  ms: number;
  /** How long it is from the end of an interruption, at the least. */
  afterInterruptionMs: number;
  /** Called until it resolves. It may wait behind a renewal that then fails, so it asks `stillDue` before it acts. */
  expire(stillDue: () => boolean): Promise<unknown>;
}

interface Armed extends Omit<Deadline, "ms"> {
  dueAt: number;
  expiring: boolean;
}

/**
 * Timers that blame nobody for the server's own absence. They run on the monotonic clock, fire only while the
 * database is in reach, and are pushed back whenever it was not, or the server was frozen.
 */
export class Deadlines {
  readonly #armed = new Map<string, Armed>();
  readonly #database: Database;
  readonly #othersPresent: () => Promise<boolean>;
  #failuresSeen: number;
  #stopped = false;

  /** `othersPresent` says whether every other server is serving. If one is not, its hosts need time to move. */
  constructor(database: Database, othersPresent: () => Promise<boolean>) {
    this.#othersPresent = othersPresent;
    this.#database = database;
    this.#failuresSeen = database.failures;
    void this.#run();
  }

  set(key: string, { ms, afterInterruptionMs, expire }: Deadline): void {
    this.#armed.set(key, { afterInterruptionMs, expire, dueAt: performance.now() + ms, expiring: false });
  }

  clear(key: string): void {
    this.#armed.delete(key);
  }

  stop(): void {
    this.#stopped = true;
  }

  async #run(): Promise<void> {
    while (!this.#stopped) {
      const previous = performance.now();
      await sleep(TICK_MS, undefined, { ref: false });
      if (this.#armed.size === 0 || this.#stopped) continue;
      const began = performance.now();
      const checks = await Promise.all([this.#database.reachable(), this.#othersPresent()]);
      const healthy = checks.every(Boolean) && this.#database.failures === this.#failuresSeen;
      this.#failuresSeen = this.#database.failures;
      const now = performance.now();
      const interrupted = !healthy || now - previous > STALL_MS;
      for (const [key, armed] of this.#armed) {
        if (interrupted) armed.dueAt = Math.max(armed.dueAt, now + armed.afterInterruptionMs);
        else if (armed.dueAt <= began && !armed.expiring) void this.#fire(key, armed);
      }
    }
  }

  async #fire(key: string, armed: Armed): Promise<void> {
    armed.expiring = true;
    const failures = this.#failuresSeen;
    const stillDue = (): boolean => this.#database.failures === failures;
    try {
      await armed.expire(stillDue);
      if (stillDue() && this.#armed.get(key) === armed) this.#armed.delete(key);
    } catch {
      // It stays armed, and a later tick tries again.
    }
    armed.expiring = false;
  }
}
