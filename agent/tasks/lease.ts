import { EventEmitter } from "node:events";
import type { Assignment } from "../../schemas/entities/task.ts";
import type { HostEvent } from "../../schemas/operations/host.ts";
import { at } from "../../system/async.ts";
import { isAbortOf, isProblem, notifyAll, reportUnless } from "../../system/bugs.ts";
import type { ServerLink } from "../connection/server-link.ts";

/** Work that must not outlive its lease is told to stop this long before the end, or a quarter of a short lease. */
const STOPPING_MARGIN_MS = 4000;
const MIN_TIMEOUT_MS = 2000;
const MAX_TIMEOUT_MS = 60_000;
/** After this many renewals that were slower than the lease, it counts as lapsing: work would never get to start. */
const STALE_REPLIES = 3;

export type LeaseTerms = Pick<Assignment, "task_id" | "lease_id" | "lease_ms" | "retryable">;

interface LeaseEvents {
  renewed: [];
  cancel: [];
  /** The server has ended the lease, or a bug has ended its renewals. */
  lost: [];
  /** No renewal has come through in time, and the lease may be about to end. */
  expiring: [];
}

/** Keeps one lease, through outages, until it is lost or let go. It knows nothing of what runs under it. */
export class Lease extends EventEmitter<LeaseEvents> {
  readonly #terms: LeaseTerms;
  lost = false;
  /** When the first renewal that came through was sent. All times are on the monotonic clock. */
  takenAt = Infinity;
  #endsAt = Infinity;
  #marginMs = 0;
  #staleReplies = 0;
  #cancelExpiryTimer = (): void => {};
  #renewNow = (): void => {};
  readonly #serverLink: ServerLink;
  readonly #ended = new AbortController();

  constructor(serverLink: ServerLink, terms: LeaseTerms) {
    super();
    this.#serverLink = serverLink;
    this.#terms = terms;
  }

  /** The time by which a program must be dead, if its task could be retried elsewhere. */
  get killAt(): number {
    return this.#endsAt - this.#marginMs / 2;
  }

  /** Renews at once, and from then on. */
  start(): void {
    this.#serverLink.on("event", this.#onEvent).on("linked", this.#onLinked);
    this.#renewLoop().catch((error: unknown) => {
      reportUnless(error, isProblem, isAbortOf(this.#ended.signal));
      if (this.#ended.signal.aborted) return;
      this.lost = true;
      this.#notify("lost");
    });
  }

  /** Emits `lapsing` if it is due. A process that was frozen may learn of other things before its timers fire. */
  checkTime(): void {
    if (this.#expiring) this.#notify("expiring");
  }

  stop(): void {
    this.#serverLink.off("event", this.#onEvent).off("linked", this.#onLinked);
    this.#ended.abort();
    this.#cancelExpiryTimer();
    this.#renewNow();
  }

  /** Unlike `emit`, this lets no listener's bug stop the renewals, or keep the event from another listener. */
  #notify(event: keyof LeaseEvents): void {
    notifyAll(this.rawListeners(event));
  }

  get #expiring(): boolean {
    return performance.now() >= this.#endsAt - this.#marginMs;
  }

  readonly #onEvent = (event: HostEvent): void => {
    if (event?.type !== "cancel" || event.lease_id !== this.#terms.lease_id) return;
    this.#notify("cancel");
    // That tells the server that the order has arrived.
    this.#renewNow();
  };

  /** A cancellation may have been missed while the link was down. */
  readonly #onLinked = (): void => this.#renewNow();

  async #renewLoop(): Promise<void> {
    const { task_id, lease_id, lease_ms: offeredMs } = this.#terms;
    const { signal } = this.#ended;
    let lastWaitMs = 0;
    while (!signal.aborted) {
      let sentAt = 0;
      const { lease_ms, cancel } = await this.#serverLink.persist(
        ({ connection }) => {
          sentAt = performance.now();
          // Patience follows a slow server. Otherwise each repeat would queue behind the last, and none be in time.
          const timeoutMs = Math.max(offeredMs / 3, MIN_TIMEOUT_MS, Math.min(2 * lastWaitMs, MAX_TIMEOUT_MS));
          return connection.request("renew", { task_id, lease_id }, timeoutMs).finally(() => {
            lastWaitMs = performance.now() - sentAt;
          });
        },
        { signal, longestPauseMs: offeredMs / 10 },
      );
      if (signal.aborted) return;
      this.checkTime();
      if (cancel) this.#notify("cancel");
      this.#extend(sentAt, lease_ms);
      await new Promise<void>((resolve) => {
        const cancelTimer = at(sentAt + lease_ms / 3, resolve);
        this.#renewNow = () => {
          cancelTimer();
          resolve();
        };
        if (signal.aborted) this.#renewNow();
      });
    }
  }

  #extend(sentAt: number, leaseMs: number): void {
    const marginMs = Math.min(STOPPING_MARGIN_MS, leaseMs / 4);
    this.takenAt = Math.min(this.takenAt, sentAt);
    // A reply that was this long on its way promises nothing. The next renewal follows at once.
    const stale = this.#terms.retryable && performance.now() >= sentAt + leaseMs - marginMs;
    if (stale && this.#staleReplies++ < STALE_REPLIES) return;
    this.#endsAt = sentAt + leaseMs;
    this.#marginMs = marginMs;
    this.#cancelExpiryTimer();
    this.#cancelExpiryTimer = at(this.#endsAt - marginMs, () => this.#notify("expiring"));
    this.#notify("renewed");
  }
}
