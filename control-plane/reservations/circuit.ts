import type { WebSocket } from "ws";
import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { NO_CLOSE_FRAME, type StreamMessage } from "../../schemas/stream.ts";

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
function pass(from: WebSocket, to: WebSocket): void {
  const sent = (): void => {
    if (from.isPaused && to.bufferedAmount < limits.streamWindowBytes) from.resume();
  };
  from.on("message", (data, binary) => {
    to.send(data, { binary }, sent);
    if (to.bufferedAmount >= limits.streamWindowBytes) from.pause();
  });
}

/** One holder's connection, and the host's once it has dialled. */
export class Circuit {
  readonly holder: WebSocket;
  #host: WebSocket | undefined;
  #undo: (() => void)[] | undefined = [];

  constructor(holder: WebSocket) {
    this.holder = holder;
    holder.once("message", () => this.#host || this.cut(new MusterError("invalid_request", "Wait for `ready`.")));
    holder.once("close", () => {
      if (this.#finish() && this.#host) hangUp(this.#host);
    });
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
    pass(this.holder, host);
    pass(host, this.holder);
    host.once("close", (code) => {
      if (code === NO_CLOSE_FRAME) this.cut(new MusterError("unavailable", "The connection to the host was lost."));
      else if (this.#finish()) hangUp(this.holder);
    });
  }

  /** No byte passes either way after this call, even if the reason takes a while to put into words. */
  cut(reason: MusterError | Promise<MusterError>): void {
    if (!this.#finish()) return;
    this.holder.removeAllListeners("message");
    this.#host?.removeAllListeners("message").terminate();
    void Promise.resolve(reason).then((error) => dismiss(this.holder, error));
  }

  #finish(): boolean {
    const undo = this.#undo;
    this.#undo = undefined;
    for (const step of undo ?? []) step();
    return undo !== undefined;
  }
}
