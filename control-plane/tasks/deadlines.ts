import { setTimeout as sleep } from "node:timers/promises";

const TICK_MS = 200;
/** A tick that takes longer than this means that the server or its database stood still. */
const STALL_MS = 2000;

export interface Deadline {
  /** How long from now. */
  ms: number;
  /** How long it is from the end of an interruption, at the least. */
  afterInterruptionMs: number;
  /** Called until it resolves. */
  expire(): Promise<unknown>;
}

interface Armed extends Deadline {
  dueAt: number;
  expiring: boolean;
}

/**
 * Timers that blame nobody for the server's own absence. They run on the monotonic clock, fire only while the
 * database is in reach, and are pushed back whenever it was not, or the server was frozen.
 */
export class Deadlines {
  readonly #armed = new Map<string, Armed>();
  readonly #isHealthy: () => Promise<boolean>;
  #stopped = false;

  /** `isHealthy` says whether the database answers now, and has failed nothing since the last call. */
  constructor(isHealthy: () => Promise<boolean>) {
    this.#isHealthy = isHealthy;
    void this.#run();
  }

  set(key: string, deadline: Deadline): void {
    this.#armed.set(key, { ...deadline, dueAt: performance.now() + deadline.ms, expiring: false });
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
      const healthy = await this.#isHealthy();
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
    try {
      await armed.expire();
      if (this.#armed.get(key) === armed) this.#armed.delete(key);
    } catch {
      armed.expiring = false;
    }
  }
}
