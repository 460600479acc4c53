import pLimit, { type LimitFunction } from "p-limit";
import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { Reply, RequestId } from "../../schemas/protocol/envelope.ts";
import type { Peer } from "../../schemas/protocol/gateway.ts";
import { type Explain, toWire } from "./failures.ts";
import { type FreshnessGate, outOfTouch, stopping } from "./freshness-gate.ts";
import { parseBody, validate } from "./parsing.ts";
import { onlyWaits, type Route, type Routes } from "./routes.ts";

const LONGEST_REQUEST_ID = 128;
const MOST_HELD_REPLIES = 256;
const HOLD_REPLY_MS = 30_000;

/** What the mailboxes of one scope have in common. */
export interface MailboxKind<Caller> {
  routes: Routes<Caller>;
  explain: Explain;
  maxBytes: number;
  /** A machine that is joining counts as a host. */
  callers: "host" | "controller";
  gate: FreshnessGate;
}

interface Letter<Caller> {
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
export class Mailbox<Caller> {
  readonly #kind: MailboxKind<Caller>;
  readonly #peer: Peer;
  readonly #caller: Caller;
  readonly #waiting: Letter<Caller>[] = [];
  #blocked = false;
  #atGate = false;
  /** Requests that have started and have an effect to see through, unlike those that only wait for news. */
  #working = 0;
  #parked: Set<Letter<Caller>> | undefined;
  /** Set once the server has begun to let this connection go. */
  #onIdle: (() => void) | undefined;
  #dismissed = false;
  /** Created on first use, since few connections ever fall behind. */
  #oneReplyAtATime: LimitFunction | undefined;
  #requests = 0;
  #bytes = 0;

  constructor(kind: MailboxKind<Caller>, peer: Peer, caller: Caller) {
    this.#kind = kind;
    this.#peer = peer;
    this.#caller = caller;
  }

  receive(operation: string, payload: Buffer): void {
    let requestId: RequestId | undefined;
    try {
      const body = parseBody(payload);
      requestId = requestIdOf(body);
      const route = this.#kind.routes.get(operation);
      if (!route) throw new MusterError("invalid_request", `There is no operation "${operation.slice(0, 64)}" here.`);
      if (this.#requests >= limits.mailboxRequests || this.#bytes + payload.length > this.#kind.maxBytes) {
        throw new MusterError("rate_limited", "Too many requests are unanswered. Wait for their replies.", 250);
      }
      const request = validate(route, body);
      const letter = { requestId, route, request, bytes: payload.length, arrivedAt: performance.now() };
      this.#requests++;
      this.#bytes += letter.bytes;
      this.#waiting.push(letter);
      this.#advance();
    } catch (error) {
      this.#refuse(requestId, error);
    }
  }

  /** The refusals wait for the last result, since a client that hears one may hang up. */
  async finish(): Promise<void> {
    await new Promise<void>((resolve) => {
      this.#onIdle = resolve;
      if (this.#working === 0) resolve();
    });
    for (const { requestId } of [...(this.#parked ?? []), ...this.#waiting.splice(0)]) {
      if (requestId !== undefined) this.#refuse(requestId, stopping());
    }
    this.#refuse(undefined, stopping());
    this.#dismissed = true;
  }

  #advance(): void {
    while (this.#waiting.length > 0 && !this.#peer.closed && !this.#onIdle) {
      const { arrivedAt } = this.#waiting[0] as Letter<Caller>;
      if (!this.#kind.gate.openTo(arrivedAt)) return void this.#waitAtGate(arrivedAt);
      if (this.#blocked) return;
      this.#start(this.#waiting.shift() as Letter<Caller>);
    }
  }

  async #waitAtGate(since: number): Promise<void> {
    if (this.#atGate) return;
    this.#atGate = true;
    const open = await this.#kind.gate.opens(since);
    this.#atGate = false;
    if (open) return this.#advance();
    for (const letter of this.#waiting.splice(0)) {
      this.#release(letter);
      if (letter.requestId !== undefined) this.#refuse(letter.requestId, outOfTouch());
    }
  }

  /** A handler that has nothing to wait for costs no promise, which is what keeps heartbeats cheap. */
  #start(letter: Letter<Caller>): void {
    try {
      const outcome = letter.route.handle(letter.request, this.#caller);
      if (outcome instanceof Promise) return void this.#await(letter, outcome);
      this.#answer(letter.requestId, outcome);
    } catch (error) {
      this.#refuse(letter.requestId, error);
    }
    this.#release(letter);
  }

  async #await(letter: Letter<Caller>, outcome: Promise<unknown>): Promise<void> {
    const { gate } = this.#kind;
    const parked = onlyWaits(letter.request);
    this.#blocked = letter.route.exclusive;
    if (parked) this.#parked = (this.#parked ?? new Set<Letter<Caller>>()).add(letter);
    else this.#working++;
    try {
      const result = await (parked ? gate.interruptible(outcome) : outcome);
      if (this.#peer.behind) await this.#roomToSend();
      if (!gate.open) await gate.letOut();
      this.#answer(letter.requestId, result);
    } catch (error) {
      this.#refuse(letter.requestId, error);
    }
    this.#release(letter);
    if (parked) this.#parked?.delete(letter);
    else if (--this.#working === 0) this.#onIdle?.();
    if (!letter.route.exclusive) return;
    this.#blocked = false;
    this.#advance();
  }

  /** Large results that are ready together take turns, so that a peer which is reading is not taken for stalled. */
  async #roomToSend(): Promise<void> {
    this.#oneReplyAtATime ??= pLimit(1);
    if (this.#oneReplyAtATime.activeCount + this.#oneReplyAtATime.pendingCount >= MOST_HELD_REPLIES) return;
    await this.#oneReplyAtATime(async () => {
      await new Promise(setImmediate);
      const stalled = setTimeout(() => this.#peer.close("it stopped reading"), HOLD_REPLY_MS).unref();
      if (this.#peer.behind) await this.#peer.drained();
      clearTimeout(stalled);
    });
  }

  #release(letter: Letter<Caller>): void {
    this.#requests--;
    this.#bytes -= letter.bytes;
  }

  #answer(requestId: RequestId | undefined, result: unknown): void {
    if (requestId !== undefined) this.#send({ request_id: requestId, ok: true, result });
  }

  #refuse(requestId: RequestId | undefined, error: unknown): void {
    this.#send({
      request_id: requestId ?? null,
      ok: false,
      error: toWire(this.#kind.explain(error), this.#kind.callers),
    });
  }

  #send(reply: Reply): void {
    if (!this.#dismissed) this.#peer.send(`${this.#peer.scope}reply`, JSON.stringify(reply));
  }
}
