import { MusterError, NotServing } from "../../schemas/errors.ts";

/** A revocation must take effect on every server within this time. */
export const REVOCATION_MS = 1000;
/** Requests wait for a lagging change stream, unless the database has not responded for this long. */
export const DATABASE_SILENCE_MS = 2000;
/** The longest that requests wait for a database that responds, but commits nothing. */
const STANDSTILL_MS = 8000;
/** Waits are counted in ticks, so a server that was frozen first gets the time to catch up. */
const TICK_MS = 50;

export interface ReplicationProgress {
  /** Every change stored before this moment, on the monotonic clock, has been received. */
  readonly caughtUpTo: number;
  /** Counts the change stream's responses, including empty ones. */
  readonly responseCount: number;
}

interface Waiter {
  since: number;
  onFresh(): void;
  onRefusal?(): void;
}

/** Something that waits for long, and must end if this server stops or can no longer receive changes. */
export interface Interruptible {
  interrupt(reason: Error): void;
}

export const staleServerError = (): NotServing =>
  new NotServing("This server is out of touch with its database. Try another, or again shortly.", 250);

export const stoppingError = (): NotServing => new NotServing("The server is stopping. Try another, or again shortly.");

/**
 * Delays a request or an outgoing message until this server has received every change, revocations included, stored up
 * to a second before it. So a slow database slows the server, and only an unreachable one makes it refuse.
 */
export class FreshnessGate {
  /** The server is shutting down: it accepts no connections, and is closing the rest. */
  draining = false;
  /** Each is removed when it is interrupted, and removes itself if its wait ends first. */
  readonly interruptibles = new Set<Interruptible>();
  readonly #progress: ReplicationProgress | undefined;
  readonly #waiters: Waiter[] = [];
  #seen: ReplicationProgress = { caughtUpTo: -Infinity, responseCount: 0 };
  #standstillMs = 0;
  #silenceMs = 0;
  #givenUp = false;

  /** On a standalone MongoDB this server makes every change itself, so it has no `progress` and is always fresh. */
  constructor(progress?: ReplicationProgress) {
    this.#progress = progress;
    if (progress) setInterval(() => this.#tick(progress), TICK_MS).unref();
  }

  get isFresh(): boolean {
    return !this.#progress || this.isFreshFor(performance.now());
  }

  /** Whether a request or message from the moment `since` may proceed. */
  isFreshFor(since: number): boolean {
    return !this.#progress || this.#progress.caughtUpTo > since - REVOCATION_MS;
  }

  /** Resolves with true once `isFreshFor(since)` holds, or with false if the database is out of reach. */
  async waitUntilFresh(since = performance.now()): Promise<boolean> {
    if (this.isFreshFor(since)) return true;
    if (this.#givenUp) return false;
    return new Promise((resolve) =>
      this.#waiters.push({ since, onFresh: () => resolve(true), onRefusal: () => resolve(false) }),
    );
  }

  /** Waits until this server is fresh, or rejects with NotServing. */
  async requireFresh(): Promise<void> {
    if (!(await this.waitUntilFresh())) throw staleServerError();
  }

  /** The same for a result. Its request has had its effect, so the refusal must not say otherwise. */
  async requireFreshForReply(): Promise<void> {
    if (!(await this.waitUntilFresh())) throw new MusterError("unavailable", staleServerError().message, 250);
  }

  /** Calls back once `isFreshFor(since)` holds, however long that takes. */
  whenFresh(onFresh: () => void, since = performance.now()): void {
    this.#waiters.push({ since, onFresh });
  }

  /** Wraps a long wait, which is rejected when it is interrupted. */
  interruptible<Value>(wait: Promise<Value>): Promise<Value> {
    return new Promise((resolve, reject) => {
      const waiting = { interrupt: reject };
      this.interruptibles.add(waiting);
      void wait.then(resolve, reject).then(() => this.interruptibles.delete(waiting));
    });
  }

  interruptAll(reason: Error): void {
    for (const waiting of this.interruptibles) waiting.interrupt(reason);
    this.interruptibles.clear();
  }

  #tick({ caughtUpTo, responseCount }: ReplicationProgress): void {
    const advancing = this.isFresh || caughtUpTo !== this.#seen.caughtUpTo;
    this.#standstillMs = advancing ? 0 : this.#standstillMs + TICK_MS;
    this.#silenceMs = advancing || responseCount !== this.#seen.responseCount ? 0 : this.#silenceMs + TICK_MS;
    this.#seen = { caughtUpTo, responseCount };
    this.#givenUp =
      !advancing && (this.#givenUp || this.#standstillMs >= STANDSTILL_MS || this.#silenceMs >= DATABASE_SILENCE_MS);
    for (const waiter of this.#waiters.splice(0)) {
      if (this.isFreshFor(waiter.since)) waiter.onFresh();
      else if (this.#givenUp && waiter.onRefusal) waiter.onRefusal();
      else this.#waiters.push(waiter);
    }
    if (this.#givenUp) this.interruptAll(staleServerError());
  }
}
