import { limits } from "../../schemas/limits.ts";
import type { StreamMessage } from "../../schemas/protocol/stream.ts";
import { MESSAGE_COST } from "../../schemas/protocol/stream-constants.ts";

export type Done = Extract<StreamMessage, { type: "done" }>;

/** A WebSocket, of Node or of a browser. */
export interface Sender {
  send(content: Input["content"]): void;
}

export interface Input {
  content: Uint8Array<ArrayBuffer> | string;
  /** Gets the host's acknowledgement of this message, or undefined if only a later one's arrived. */
  onDone?: ((done: Done | undefined) => void) | undefined;
}

/** A console's input, kept until the host has carried it out, so that a new connection loses and repeats none. */
export class InputQueue {
  /** The host counts received input under this id, so a new queue starts from zero. */
  readonly viewerId = [...crypto.getRandomValues(new Uint32Array(3))].join("_");
  #inputs: Input[] = [];
  /** How many messages have been acknowledged, and so have left the queue. */
  #acknowledged = 0;
  #sent = 0;
  #bytesInFlight = 0;
  #socket: Sender | undefined;
  #onSent: (() => void) | undefined;

  get empty(): boolean {
    return this.#inputs.length === 0;
  }

  /** Whether more input would have to wait for an acknowledgement. */
  get full(): boolean {
    return this.#bytesInFlight >= limits.streamWindowBytes;
  }

  add(input: Input): void {
    this.#inputs.push(input);
    this.#send();
  }

  /** Calls back once all that has been added has been sent. */
  whenSent(callback: () => void): void {
    this.#onSent = callback;
    this.#send();
  }

  /** Resends what the host has not received. Returns false if it has forgotten input that it once acknowledged. */
  resume(socket: Sender, received: number): boolean {
    this.#socket = socket;
    this.#sent = received - this.#acknowledged;
    if (this.#sent < 0 || this.#sent > this.#inputs.length) return false;
    this.#bytesInFlight = this.#inputs.slice(0, this.#sent).reduce((sum, input) => sum + costOf(input), 0);
    this.#send();
    return true;
  }

  pause(): void {
    this.#socket = undefined;
  }

  /** Drops the messages that this covers. Returns true if there were any, and the last had no `onDone`. */
  acknowledge(done: Done): boolean {
    const inputs = this.#inputs.splice(0, Math.min(this.#sent, done.count - this.#acknowledged));
    this.#acknowledged += inputs.length;
    this.#sent -= inputs.length;
    for (const input of inputs) {
      this.#bytesInFlight -= costOf(input);
      input.onDone?.(input === inputs.at(-1) ? done : undefined);
    }
    this.#send();
    return inputs.length > 0 && !inputs.at(-1)?.onDone;
  }

  #send(): void {
    while (this.#socket && this.#sent < this.#inputs.length && !this.full) {
      const input = this.#inputs[this.#sent++] as Input;
      this.#bytesInFlight += costOf(input);
      this.#socket.send(input.content);
    }
    const callback = this.#sent === this.#inputs.length ? this.#onSent : undefined;
    if (!callback) return;
    this.#onSent = undefined;
    callback();
  }
}

function costOf({ content }: Input): number {
  return content.length + MESSAGE_COST;
}
