import type { WebSocket } from "ws";
import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { StreamMessage } from "../../schemas/protocol/stream.ts";
import { NO_CLOSE_FRAME } from "../../schemas/protocol/stream-constants.ts";
import { notifyAll } from "../../system/bugs.ts";
import type { FreshnessGate } from "../requests/freshness-gate.ts";

/** Tells a peer why it is let go. One that does not read the reason is dropped when the closing handshake times out. */
export function dismiss(socket: WebSocket, { code, message }: MusterError): void {
  socket.send(JSON.stringify({ type: "end", code, message } satisfies StreamMessage));
  hangUp(socket);
}

/** Closes after what has been sent. A paused socket would never see the peer's side of the closing handshake. */
function hangUp(socket: WebSocket): void {
  socket.removeAllListeners("message").resume();
  socket.close();
}

/** Passes messages on unread, and reads no more while the other side is behind. */
function pass(from: WebSocket, to: WebSocket, inTurn: (step: () => void) => void): void {
  const sent = (): void => {
    if (from.isPaused && to.bufferedAmount < limits.streamWindowBytes) from.resume();
  };
  from.on("message", (data, binary) =>
    inTurn(() => {
      to.send(data, { binary }, sent);
      if (to.bufferedAmount >= limits.streamWindowBytes) from.pause();
    }),
  );
}

/** One holder's connection, and the host's once it has dialled. */
export class RelayedStream {
  readonly holder: WebSocket;
  #host: WebSocket | undefined;
  #undo: (() => void)[] | undefined = [];
  readonly #gate: FreshnessGate;
  #held: (() => void)[] | undefined;

  constructor(holder: WebSocket, gate: FreshnessGate) {
    this.#gate = gate;
    this.holder = holder;
    holder.once("message", () => this.#host || this.cut(new MusterError("invalid_request", "Wait for `ready`.")));
    holder.once("close", () => this.#inTurn(() => this.#finish() && this.#host && hangUp(this.#host)));
  }

  get open(): boolean {
    return this.#undo !== undefined;
  }

  atEnd(undo: () => void): void {
    if (this.#undo) this.#undo.push(undo);
    else undo();
  }

  join(host: WebSocket): void {
    this.#host = host;
    if (this.open) {
      pass(this.holder, host, this.#inTurn);
      pass(host, this.holder, this.#inTurn);
    } else host.terminate();
    host.once("close", (code) => {
      if (code === NO_CLOSE_FRAME) this.cut(new MusterError("unavailable", "The connection to the host was lost."));
      else this.#inTurn(() => this.#finish() && hangUp(this.holder));
    });
  }

  /** No byte passes either way after this call, even if the reason takes a while to put into words. */
  cut(reason: MusterError | Promise<MusterError>): void {
    if (!this.#finish()) return;
    this.holder.removeAllListeners("message");
    this.#host?.removeAllListeners("message").terminate();
    void Promise.resolve(reason).then((error) => dismiss(this.holder, error));
  }

  /** Nothing passes while either end could have been revoked unheard. If that lasts, the circuit's owner cuts it. */
  readonly #inTurn = (step: () => void): void => {
    if (!this.#held && !this.#gate.open) void this.#holdBack();
    if (this.#held) this.#held.push(step);
    else step();
  };

  async #holdBack(): Promise<void> {
    const held: (() => void)[] = [];
    this.#held = held;
    for (const socket of [this.holder, this.#host]) socket?.pause();
    if (!(await this.#gate.opens()) || !this.open) return;
    this.#held = undefined;
    for (const socket of [this.holder, this.#host]) socket?.resume();
    for (const step of held) step();
  }

  #finish(): boolean {
    const undo = this.#undo;
    this.#undo = undefined;
    notifyAll(undo ?? []);
    return undo !== undefined;
  }
}
