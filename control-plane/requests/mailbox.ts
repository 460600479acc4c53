import pLimit, { type LimitFunction } from "p-limit";
import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { Reply, RequestId } from "../../schemas/protocol/envelope.ts";
import type { MqttConnection } from "../../schemas/protocol/gateway.ts";
import { type ErrorHandler, toWire } from "./error-handler.ts";
import { type FreshnessGate, type Interruptible, staleServerError, stoppingError } from "./freshness-gate.ts";
import { parseBody, validate } from "./parsing.ts";
import { isLongPoll, type Route, type Routes } from "./routes.ts";

const LONGEST_REQUEST_ID = 128;
const MOST_HELD_REPLIES = 256;
const HOLD_REPLY_MS = 30_000;

/** What the mailboxes of one scope have in common. */
export interface MailboxOptions<Caller> {
  routes: Routes<Caller>;
  handleError: ErrorHandler;
  maxBytes: number;
  /** A machine that is joining counts as a host. */
  callers: "host" | "controller";
  freshness: FreshnessGate;
}

interface QueuedRequest<Caller> {
  requestId: RequestId | undefined;
  route: Route<Caller>;
  request: unknown;
  bytes: number;
  arrivedAt: number;
}

function requestIdOf({ request_id: id }: { request_id?: unknown }): RequestId | undefined {
  if (id === undefined || id === null) return undefined;
  if (typeof id === "number" || (typeof id === "string" && id.length <= LONGEST_REQUEST_ID)) return id;
  throw new MusterError("invalid_request", `request_id: must be text of at most ${LONGEST_REQUEST_ID} characters.`);
}

/** One connection's requests: validated, started in the order sent, bounded, and answered to that connection alone. */
export class Mailbox<Caller> implements Interruptible {
  readonly #options: MailboxOptions<Caller>;
  readonly #connection: MqttConnection;
  readonly #caller: Caller;
  readonly #waiting: QueuedRequest<Caller>[] = [];
  #blocked = false;
  #awaitingFreshness = false;
  /** The number of requests in progress, not counting long polls that still wait. */
  #working = 0;
  #longPolls: Set<QueuedRequest<Caller>> | undefined;
  /** Set once the server has begun to drain this connection. */
  #onIdle: (() => void) | undefined;
  #finished = false;
  /** Created on first use, since few connections ever fall behind. */
  #oneReplyAtATime: LimitFunction | undefined;
  #requests = 0;
  #bytes = 0;

  constructor(options: MailboxOptions<Caller>, connection: MqttConnection, caller: Caller) {
    this.#options = options;
    this.#connection = connection;
    this.#caller = caller;
  }

  receive(operation: string, payload: Buffer): void {
    let requestId: RequestId | undefined;
    try {
      const body = parseBody(payload);
      requestId = requestIdOf(body);
      const route = this.#options.routes.get(operation);
      if (!route) throw new MusterError("invalid_request", `There is no operation "${operation.slice(0, 64)}" here.`);
      if (this.#requests >= limits.mailboxRequests || this.#bytes + payload.length > this.#options.maxBytes) {
        throw new MusterError("rate_limited", "Too many requests are unanswered. Wait for their replies.", 250);
      }
      const request = validate(route, body);
      const queued = { requestId, route, request, bytes: payload.length, arrivedAt: performance.now() };
      this.#requests++;
      this.#bytes += queued.bytes;
      this.#waiting.push(queued);
      this.#advance();
    } catch (error) {
      this.#refuse(requestId, error);
    }
  }

  /** Refuses the remaining requests only after the last result is sent, since a refused client may disconnect. */
  async finish(): Promise<void> {
    await new Promise<void>((resolve) => {
      this.#onIdle = resolve;
      if (this.#working === 0) resolve();
    });
    for (const { requestId } of [...(this.#longPolls ?? []), ...this.#waiting.splice(0)]) {
      if (requestId !== undefined) this.#refuse(requestId, stoppingError());
    }
    this.#refuse(undefined, stoppingError());
    this.#finished = true;
  }

  interrupt(reason: Error): void {
    for (const queued of this.#longPolls ?? []) this.#endLongPoll(queued, Promise.reject(reason));
  }

  #advance(): void {
    while (this.#waiting.length > 0 && !this.#connection.closed && !this.#onIdle) {
      const { arrivedAt } = this.#waiting[0] as QueuedRequest<Caller>;
      if (!this.#options.freshness.isFreshFor(arrivedAt)) return void this.#awaitFreshness(arrivedAt);
      if (this.#blocked) return;
      this.#start(this.#waiting.shift() as QueuedRequest<Caller>);
    }
  }

  async #awaitFreshness(since: number): Promise<void> {
    if (this.#awaitingFreshness) return;
    this.#awaitingFreshness = true;
    const fresh = await this.#options.freshness.waitUntilFresh(since);
    this.#awaitingFreshness = false;
    if (fresh) return this.#advance();
    for (const queued of this.#waiting.splice(0)) {
      this.#release(queued);
      if (queued.requestId !== undefined) this.#refuse(queued.requestId, staleServerError());
    }
  }

  /** A handler that has nothing to wait for costs no promise, which is what keeps heartbeats cheap. */
  #start(queued: QueuedRequest<Caller>): void {
    try {
      const outcome = queued.route.handle(queued.request, this.#caller);
      if (outcome instanceof Promise) {
        if (isLongPoll(queued.request)) this.#beginLongPoll(queued, outcome);
        else void this.#await(queued, outcome);
        return;
      }
      this.#answer(queued.requestId, outcome);
    } catch (error) {
      this.#refuse(queued.requestId, error);
    }
    this.#release(queued);
  }

  /** Not `async`: every idle device has a claim waiting, and each suspended function would take memory. */
  #beginLongPoll(queued: QueuedRequest<Caller>, outcome: Promise<unknown>): void {
    this.#longPolls = (this.#longPolls ?? new Set<QueuedRequest<Caller>>()).add(queued);
    this.#options.freshness.interruptibles.add(this);
    const end = (): void => this.#endLongPoll(queued, outcome);
    outcome.then(end, end);
  }

  /** `outcome` has settled. Of a result and an interruption, only the first counts. */
  #endLongPoll(queued: QueuedRequest<Caller>, outcome: Promise<unknown>): void {
    if (!this.#longPolls?.delete(queued)) return;
    if (this.#longPolls.size === 0) this.#options.freshness.interruptibles.delete(this);
    void this.#await(queued, outcome);
  }

  async #await(queued: QueuedRequest<Caller>, outcome: Promise<unknown>): Promise<void> {
    const { freshness } = this.#options;
    if (queued.route.exclusive) this.#blocked = true;
    this.#working++;
    try {
      const result = await outcome;
      if (this.#connection.behind) await this.#waitForSendBuffer();
      if (!freshness.isFresh) await freshness.requireFreshForReply();
      this.#answer(queued.requestId, result);
    } catch (error) {
      this.#refuse(queued.requestId, error);
    }
    this.#release(queued);
    if (--this.#working === 0) this.#onIdle?.();
    if (!queued.route.exclusive) return;
    this.#blocked = false;
    this.#advance();
  }

  /** Sends replies one at a time as the buffer drains, so that a reading client is not dropped as stalled. */
  async #waitForSendBuffer(): Promise<void> {
    this.#oneReplyAtATime ??= pLimit(1);
    if (this.#oneReplyAtATime.activeCount + this.#oneReplyAtATime.pendingCount >= MOST_HELD_REPLIES) return;
    await this.#oneReplyAtATime(async () => {
      await new Promise(setImmediate);
      const stalled = setTimeout(() => this.#connection.close("it stopped reading"), HOLD_REPLY_MS).unref();
      if (this.#connection.behind) await this.#connection.drained();
      clearTimeout(stalled);
    });
  }

  #release(queued: QueuedRequest<Caller>): void {
    this.#requests--;
    this.#bytes -= queued.bytes;
  }

  #answer(requestId: RequestId | undefined, result: unknown): void {
    if (requestId !== undefined) this.#send({ request_id: requestId, ok: true, result });
  }

  #refuse(requestId: RequestId | undefined, error: unknown): void {
    this.#send({
      request_id: requestId ?? null,
      ok: false,
      error: toWire(this.#options.handleError(error), this.#options.callers),
    });
  }

  #send(reply: Reply): void {
    if (!this.#finished) this.#connection.send(`${this.#connection.scope}reply`, JSON.stringify(reply));
  }
}
