import { MusterError, NotServing } from "../../schemas/errors.ts";

/** A revocation must bite on every server within this time. */
export const REVOCATION_MS = 1000;
/** Work waits for news that is late, unless the database is silent for this long. */
export const SILENCE_MS = 2000;
/** The longest that work waits on a database that answers, but commits nothing. */
const STANDSTILL_MS = 8000;
/** Waits are counted in ticks, so a server that was frozen first gets the time to catch up. */
const TICK_MS = 50;

export interface ReplicationProgress {
  /** All that was stored before this moment, on the monotonic clock, has been heard of. */
  readonly heardUpTo: number;
  /** Rises whenever the database answers, with news or without. */
  readonly answers: number;
}

interface Waiter {
  since: number;
  onOpen(): void;
  onRefusal?(): void;
}

export const outOfTouch = (): NotServing =>
  new NotServing("This server is out of touch with its database. Try another, or again shortly.", 250);

export const stopping = (): NotServing => new NotServing("The server is stopping. Try another, or again shortly.");

/**
 * Lets a request in, or a message out, once this server has heard of every revocation up to a second before it arose.
 * So a slow database makes the server slow, and only one that is out of reach makes it refuse.
 */
export class FreshnessGate {
  /** The server takes no new connections, and is letting the others go. */
  draining = false;
  readonly #news: ReplicationProgress | undefined;
  readonly #waits = new Set<(reason: Error) => void>();
  readonly #waiters: Waiter[] = [];
  #seen: ReplicationProgress = { heardUpTo: -Infinity, answers: 0 };
  #standstillMs = 0;
  #silenceMs = 0;
  #givenUp = false;

  /** A sole server makes every change itself, so it needs no `news`. */
  constructor(news?: ReplicationProgress) {
    this.#news = news;
    if (news) setInterval(() => this.#tick(news), TICK_MS).unref();
  }

  get open(): boolean {
    return !this.#news || this.openTo(performance.now());
  }

  /** For what arose at this moment. */
  openTo(since: number): boolean {
    return !this.#news || this.#news.heardUpTo > since - REVOCATION_MS;
  }

  /** True once the gate is open to what arose at `since`; false if the server is out of touch. */
  async opens(since = performance.now()): Promise<boolean> {
    if (this.openTo(since)) return true;
    if (this.#givenUp) return false;
    return new Promise((resolve) =>
      this.#waiters.push({ since, onOpen: () => resolve(true), onRefusal: () => resolve(false) }),
    );
  }

  /** Rejects with NotServing unless the gate opens. */
  async letIn(): Promise<void> {
    if (!(await this.opens())) throw outOfTouch();
  }

  /** The same for a result. Its request has had its effect, so the refusal must not say otherwise. */
  async letOut(): Promise<void> {
    if (!(await this.opens())) throw new MusterError("unavailable", outOfTouch().message, 250);
  }

  /** Calls back once the gate is open to what arose at `since`, however long that takes. */
  whenOpen(onOpen: () => void, since = performance.now()): void {
    this.#waiters.push({ since, onOpen });
  }

  /** For a request that only waits for news. It is turned away if this server can no longer hear any. */
  interruptible<Value>(wait: Promise<Value>): Promise<Value> {
    return new Promise((resolve, reject) => {
      this.#waits.add(reject);
      void wait.then(resolve, reject).then(() => this.#waits.delete(reject));
    });
  }

  interruptAll(reason: Error): void {
    for (const reject of this.#waits) reject(reason);
    this.#waits.clear();
  }

  #tick({ heardUpTo, answers }: ReplicationProgress): void {
    const advancing = this.open || heardUpTo !== this.#seen.heardUpTo;
    this.#standstillMs = advancing ? 0 : this.#standstillMs + TICK_MS;
    this.#silenceMs = advancing || answers !== this.#seen.answers ? 0 : this.#silenceMs + TICK_MS;
    this.#seen = { heardUpTo, answers };
    this.#givenUp =
      !advancing && (this.#givenUp || this.#standstillMs >= STANDSTILL_MS || this.#silenceMs >= SILENCE_MS);
    for (const waiter of this.#waiters.splice(0)) {
      if (this.openTo(waiter.since)) waiter.onOpen();
      else if (this.#givenUp && waiter.onRefusal) waiter.onRefusal();
      else this.#waiters.push(waiter);
    }
    if (this.#givenUp) this.interruptAll(outOfTouch());
  }
}
