import type { Reply, RequestId } from "../../schemas/envelope.ts";
import { MusterError } from "../../schemas/errors.ts";
import type { Peer } from "../../schemas/gateway.ts";
import { limits } from "../../schemas/limits.ts";
import type { Explain } from "./failures.ts";
import { parseBody, validate } from "./parsing.ts";
import type { Route, Routes } from "./routes.ts";

const LONGEST_REQUEST_ID = 128;

/** What the mailboxes of one scope have in common. */
export interface MailboxKind<Caller> {
  routes: Routes<Caller>;
  explain: Explain;
  maxBytes: number;
}

interface Letter<Caller> {
  requestId: RequestId | undefined;
  route: Route<Caller>;
  request: unknown;
  bytes: number;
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
      const letter = { requestId, route, request: validate(route, body), bytes: payload.length };
      this.#requests++;
      this.#bytes += letter.bytes;
      if (this.#blocked) this.#waiting.push(letter);
      else this.#start(letter);
    } catch (error) {
      this.#refuse(requestId, error);
    }
  }

  /** A handler that has nothing to wait for costs no promise, which is what keeps heartbeats cheap. */
  #start(letter: Letter<Caller>): void {
    let outcome: unknown;
    try {
      outcome = letter.route.handle(letter.request, this.#caller);
    } catch (error) {
      this.#release(letter);
      this.#refuse(letter.requestId, error);
      return;
    }
    if (outcome instanceof Promise) void this.#await(letter, outcome);
    else {
      this.#release(letter);
      this.#answer(letter.requestId, outcome);
    }
  }

  async #await(letter: Letter<Caller>, outcome: Promise<unknown>): Promise<void> {
    this.#blocked = letter.route.exclusive;
    try {
      this.#answer(letter.requestId, await outcome);
    } catch (error) {
      this.#refuse(letter.requestId, error);
    }
    this.#release(letter);
    if (!letter.route.exclusive) return;
    this.#blocked = false;
    while (!this.#blocked && !this.#peer.closed && this.#waiting.length > 0) {
      this.#start(this.#waiting.shift() as Letter<Caller>);
    }
  }

  #release(letter: Letter<Caller>): void {
    this.#requests--;
    this.#bytes -= letter.bytes;
  }

  #answer(requestId: RequestId | undefined, result: unknown): void {
    if (requestId !== undefined) this.#send({ request_id: requestId, ok: true, result });
  }

  #refuse(requestId: RequestId | undefined, error: unknown): void {
    const { code, message, retryAfterMs } = this.#kind.explain(error);
    this.#send({ request_id: requestId ?? null, ok: false, error: { code, message, retry_after_ms: retryAfterMs } });
  }

  #send(reply: Reply): void {
    this.#peer.send(`${this.#peer.scope}reply`, JSON.stringify(reply));
  }
}
