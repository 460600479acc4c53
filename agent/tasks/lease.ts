import { EventEmitter } from "node:events";
import type { HostEvent } from "../../schemas/operations/host.ts";
import { at, Sleeper } from "../../system/async.ts";
import { isAbortOf, isProblem, notifyAll, reportUnless } from "../../system/bugs.ts";
import type { ServerLink } from "../connection/server-link.ts";
import type { AttemptInfo } from "../workspace/journal.ts";

/** Retryable work is told to stop this long before its lease expires, or a quarter of the lease if that is less. */
const STOPPING_MARGIN_MS = 4000;
const MIN_TIMEOUT_MS = 2000;
const MAX_TIMEOUT_MS = 60_000;
/** After this many renewals slower than the lease, it counts as expiring. Otherwise work might never start. */
const STALE_REPLIES = 3;
/** The time that an unanswered renewal may need on a slow link, to be found out and repeated on a new connection. */
const RECONNECT_MS = 12_000;

/** A third of the lease, or down to a fifth where that leaves time to reconnect. */
function renewalIntervalMs(leaseMs: number): number {
  return Math.max(leaseMs / 5, Math.min(leaseMs / 3, leaseMs - STOPPING_MARGIN_MS - RECONNECT_MS));
}

interface LeaseEvents {
  renewed: [];
  cancel: [];
  /** The server has ended the lease, or a bug has ended its renewals. */
  lost: [];
  /** No renewal has succeeded in time, and the lease is about to expire. */
  expiring: [];
}

/** Renews one lease, through outages, until it is lost or stopped. It knows nothing of what runs under it. */
export class Lease extends EventEmitter<LeaseEvents> {
  readonly #info: AttemptInfo;
  lost = false;
  /** When the first successful renewal was sent. All times are on the monotonic clock. */
  takenAt = Infinity;
  #endsAt = Infinity;
  #marginMs = 0;
  #staleReplies = 0;
  #cancelExpiryTimer = (): void => {};
  /** Waking it renews at once. */
  readonly #renewal = new Sleeper();
  readonly #serverLink: ServerLink;
  readonly #ended = new AbortController();

  constructor(serverLink: ServerLink, info: AttemptInfo) {
    super();
    this.#serverLink = serverLink;
    this.#info = info;
  }

  /** The time by which a program must be dead, if its task could be retried elsewhere. */
  get killAt(): number {
    return this.#endsAt - this.#marginMs / 2;
  }

  /** Renews at once, and from then on. */
  start(): void {
    // A new connection renews at once, since a cancellation may have been missed while there was none.
    this.#serverLink.on("event", this.#onEvent).on("linked", this.#renewal.wake);
    this.#renewLoop().catch((error: unknown) => {
      reportUnless(error, isProblem, isAbortOf(this.#ended.signal));
      if (this.#ended.signal.aborted) return;
      this.lost = true;
      this.#notify("lost");
    });
  }

  /** Emits `expiring` if it is due. After the process was frozen, other events may arrive before the timer fires. */
  checkTime(): void {
    if (this.#expiring) this.#notify("expiring");
  }

  stop(): void {
    this.#serverLink.off("event", this.#onEvent).off("linked", this.#renewal.wake);
    this.#ended.abort();
    this.#cancelExpiryTimer();
    this.#renewal.wake();
  }

  /** Unlike with `emit`, a listener that throws stops neither the renewals nor the other listeners. */
  #notify(event: keyof LeaseEvents): void {
    notifyAll(this.rawListeners(event));
  }

  get #expiring(): boolean {
    return performance.now() >= this.#endsAt - this.#marginMs;
  }

  readonly #onEvent = (event: HostEvent): void => {
    if (event?.type === "cancel" && event.lease_id === this.#info.lease_id) this.#notify("cancel");
  };

  async #renewLoop(): Promise<void> {
    const { task_id, lease_id, lease_ms: offeredMs } = this.#info;
    const { signal } = this.#ended;
    let lastWaitMs = 0;
    while (!signal.aborted) {
      let sentAt = 0;
      const { lease_ms, cancel } = await this.#serverLink.retryUntilAnswered(
        ({ connection }) => {
          sentAt = performance.now();
          // The timeout grows with a slow server. Otherwise each retry would queue behind the last, and all time out.
          const timeoutMs = Math.max(offeredMs / 3, MIN_TIMEOUT_MS, Math.min(2 * lastWaitMs, MAX_TIMEOUT_MS));
          return connection.request("renew", { task_id, lease_id, enforces_timeout: true }, timeoutMs).finally(() => {
            lastWaitMs = performance.now() - sentAt;
            // It is stuck behind this host's own data, on a link that has slowed down. A new connection has no backlog.
            if (lastWaitMs >= timeoutMs && connection.sending) void connection.close();
          });
        },
        // An offer can be accepted only once the device is online again.
        { signal, longestPauseMs: offeredMs / 10, urgent: this.takenAt !== Infinity },
      );
      if (signal.aborted) return;
      this.checkTime();
      if (cancel) this.#notify("cancel");
      this.#extend(sentAt, lease_ms);
      if (!signal.aborted) await this.#renewal.sleep(sentAt + renewalIntervalMs(lease_ms));
    }
  }

  #extend(sentAt: number, leaseMs: number): void {
    const marginMs = Math.min(STOPPING_MARGIN_MS, leaseMs / 4);
    this.takenAt = Math.min(this.takenAt, sentAt);
    // The lease may have expired while so slow a reply was on its way. The next renewal follows at once.
    const stale = this.#info.retryable && performance.now() >= sentAt + leaseMs - marginMs;
    if (stale && this.#staleReplies++ < STALE_REPLIES) return;
    this.#endsAt = sentAt + leaseMs;
    this.#marginMs = marginMs;
    this.#cancelExpiryTimer();
    this.#cancelExpiryTimer = at(this.#endsAt - marginMs, () => this.#notify("expiring"));
    this.#notify("renewed");
  }
}
