import { MusterError, NotServing } from "../../schemas/errors.ts";

const TICK_MS = 50;
/** A busy server is behind for moments at a time. Work waits that out, unless the database is silent for this long. */
const TICKS_OF_SILENCE = 2000 / TICK_MS;
/** The longest that work waits for a database that answers, but too slowly. */
const TICKS_OF_PATIENCE = 8000 / TICK_MS;

export interface News {
  /** Whether all that was stored up to a moment ago has been heard of. */
  readonly current: boolean;
  /** Rises whenever the database answers, however late its news. */
  readonly progress: number;
}

export const outOfTouch = (): NotServing =>
  new NotServing("This server is out of touch with its database. Try another, or again shortly.", 250);

export const stopping = (): NotServing => new NotServing("The server is stopping. Try another, or again shortly.");

/** Whether this server may serve. While it could have missed a revocation, nothing is let in and nothing out. */
export class Gate {
  /** The server takes no new connections, and is letting the others go. */
  draining = false;
  readonly #news: News | undefined;
  readonly #waits = new Set<(reason: Error) => void>();
  #verdict: Promise<boolean> | undefined;
  #decide: ((open: boolean) => void) | undefined;
  #afterwards: (() => void)[] = [];
  #ticksShut = 0;
  #ticksSilent = 0;
  #progress = 0;
  #givenUp = false;

  /** A sole server makes every change itself, so it needs no `news`. */
  constructor(news?: News) {
    this.#news = news;
    if (news) setInterval(() => this.#tick(), TICK_MS).unref();
  }

  get open(): boolean {
    return this.#news?.current ?? true;
  }

  /** True as soon as the gate is open; false once it has been shut for too long. */
  async opens(): Promise<boolean> {
    if (this.open) return true;
    if (this.#givenUp) return false;
    this.#verdict ??= new Promise((decide) => (this.#decide = decide));
    return this.#verdict;
  }

  /** Rejects with NotServing unless the gate opens in time. */
  async letIn(): Promise<void> {
    if (!(await this.opens())) throw outOfTouch();
  }

  /** The same for a result. Its request has had its effect, so the refusal must not say otherwise. */
  async letOut(): Promise<void> {
    if (!(await this.opens())) throw new MusterError("unavailable", outOfTouch().message, 250);
  }

  /** Calls back when the gate is next open, however long that takes. */
  whenOpen(callback: () => void): void {
    this.#afterwards.push(callback);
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

  #tick(): void {
    const { current: open, progress } = this.#news as News;
    this.#ticksShut = open ? 0 : this.#ticksShut + 1;
    this.#ticksSilent = open || progress !== this.#progress ? 0 : this.#ticksSilent + 1;
    this.#progress = progress;
    const patient = this.#ticksShut < TICKS_OF_PATIENCE && this.#ticksSilent < TICKS_OF_SILENCE;
    if (!open && (patient || this.#givenUp)) return;
    this.#givenUp = !open;
    this.#decide?.(open);
    this.#verdict = this.#decide = undefined;
    if (open) for (const callback of this.#afterwards.splice(0)) callback();
    else this.interruptAll(outOfTouch());
  }
}
