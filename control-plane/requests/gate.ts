import { MusterError, NotServing } from "../../schemas/errors.ts";

const TICK_MS = 50;
/** A busy server is behind for moments at a time. Work waits that out, and is turned away only after this long. */
const TICKS_OF_PATIENCE = 2000 / TICK_MS;

export const outOfTouch = (): NotServing =>
  new NotServing("This server is out of touch with its database. Try another, or again shortly.", 250);

export const stopping = (): NotServing => new NotServing("The server is stopping. Try another, or again shortly.");

/** Whether this server may serve. While it could have missed a revocation, nothing is let in and nothing out. */
export class Gate {
  /** The server takes no new connections, and is letting the others go. */
  draining = false;
  readonly #isCurrent: (() => boolean) | undefined;
  readonly #waits = new Set<(reason: Error) => void>();
  #verdict: Promise<boolean> | undefined;
  #decide: ((open: boolean) => void) | undefined;
  #afterwards: (() => void)[] = [];
  #ticksShut = 0;

  /** A sole server makes every change itself, so it has no `isCurrent`. */
  constructor(isCurrent?: () => boolean) {
    this.#isCurrent = isCurrent;
    if (isCurrent) setInterval(() => this.#tick(), TICK_MS).unref();
  }

  get open(): boolean {
    return this.#isCurrent?.() ?? true;
  }

  /** True as soon as the gate is open; false once it has been shut for too long. */
  async opens(): Promise<boolean> {
    if (this.open) return true;
    if (this.#ticksShut >= TICKS_OF_PATIENCE) return false;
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
    const { open } = this;
    this.#ticksShut = open ? 0 : this.#ticksShut + 1;
    if (!open && this.#ticksShut !== TICKS_OF_PATIENCE) return;
    this.#decide?.(open);
    this.#verdict = this.#decide = undefined;
    if (open) for (const callback of this.#afterwards.splice(0)) callback();
    else this.interruptAll(outOfTouch());
  }
}
