import type { RawData, WebSocket } from "ws";
import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { StreamMessage } from "../../schemas/protocol/stream.ts";
import { NO_CLOSE_FRAME } from "../../schemas/protocol/stream-constants.ts";
import { notifyAll } from "../../system/bugs.ts";
import type { FreshnessGate } from "../requests/freshness-gate.ts";

/** Sends the reason, then closes. A client that does not read it is dropped when the closing handshake times out. */
export function closeWithError(socket: WebSocket, { code, message }: MusterError): void {
  socket.send(JSON.stringify({ type: "end", code, message } satisfies StreamMessage));
  closeCleanly(socket);
}

/** Closes after what has been sent. A paused socket would never see the peer's side of the closing handshake. */
function closeCleanly(socket: WebSocket): void {
  socket.removeAllListeners("message").resume();
  socket.close();
}

/** Forwards messages unparsed, and pauses reading while the receiver's buffer is full. */
function forward(from: WebSocket, to: WebSocket, whenFresh: (step: () => void) => void): void {
  const sent = (): void => {
    if (from.isPaused && to.bufferedAmount < limits.streamWindowBytes) from.resume();
  };
  from.on("message", (data, binary) =>
    whenFresh(() => {
      to.send(data, { binary }, sent);
      if (to.bufferedAmount >= limits.streamWindowBytes) from.pause();
    }),
  );
}

/** Joins a host's connection to one that is being opened to another server. That server makes all the checks. */
export async function passOn(host: WebSocket, opening: Promise<WebSocket>): Promise<void> {
  // A host speaks first, and pausing does not hold back what has been read already.
  const early: [RawData, boolean][] = [];
  host.on("message", (data, binary) => early.push([data, binary])).pause();
  const server = await opening;
  if (host.readyState !== host.OPEN) return server.terminate();
  host.removeAllListeners("message").resume();
  for (const [data, binary] of early) server.send(data, { binary });
  const join = (from: WebSocket, to: WebSocket): void => {
    forward(from, to, (step) => step());
    from.once("close", (code) => (code === NO_CLOSE_FRAME ? to.terminate() : closeCleanly(to)));
  };
  join(host, server);
  join(server, host);
}

/** One holder's connection, and the host's once it has dialled. */
export class RelayedStream {
  readonly holder: WebSocket;
  #host: WebSocket | undefined;
  #cleanups: (() => void)[] | undefined = [];
  readonly #freshness: FreshnessGate;
  #held: (() => void)[] | undefined;

  constructor(holder: WebSocket, freshness: FreshnessGate) {
    this.#freshness = freshness;
    this.holder = holder;
    holder.once("message", () => this.#host || this.abort(new MusterError("invalid_request", "Wait for `ready`.")));
    holder.once("close", () => this.#whenFresh(() => this.#finish() && this.#host && closeCleanly(this.#host)));
  }

  get isOpen(): boolean {
    return this.#cleanups !== undefined;
  }

  onEnd(cleanup: () => void): void {
    if (this.#cleanups) this.#cleanups.push(cleanup);
    else cleanup();
  }

  join(host: WebSocket): void {
    this.#host = host;
    if (this.isOpen) {
      forward(this.holder, host, this.#whenFresh);
      forward(host, this.holder, this.#whenFresh);
    } else host.terminate();
    host.once("close", (code) => {
      if (code === NO_CLOSE_FRAME) this.abort(new MusterError("unavailable", "The connection to the host was lost."));
      else this.#whenFresh(() => this.#finish() && closeCleanly(this.holder));
    });
  }

  /** No byte passes either way after this call, even while the reason is still a pending promise. */
  abort(reason: MusterError | Promise<MusterError>): void {
    if (!this.#finish()) return;
    this.holder.removeAllListeners("message");
    this.#host?.removeAllListeners("message").terminate();
    void Promise.resolve(reason).then((error) => closeWithError(this.holder, error));
  }

  /** Holds data while this server lags, since either end may have been revoked. If that lasts, the relay aborts. */
  readonly #whenFresh = (step: () => void): void => {
    if (!this.#held && !this.#freshness.isFresh) void this.#holdBack();
    if (this.#held) this.#held.push(step);
    else step();
  };

  async #holdBack(): Promise<void> {
    const held: (() => void)[] = [];
    this.#held = held;
    for (const socket of [this.holder, this.#host]) socket?.pause();
    if (!(await this.#freshness.waitUntilFresh()) || !this.isOpen) return;
    this.#held = undefined;
    for (const socket of [this.holder, this.#host]) socket?.resume();
    for (const step of held) step();
  }

  #finish(): boolean {
    const cleanups = this.#cleanups;
    this.#cleanups = undefined;
    notifyAll(cleanups ?? []);
    return cleanups !== undefined;
  }
}
