import type { WebSocket } from "ws";
import { limits } from "../../schemas/limits.ts";
import type { StreamMessage } from "../../schemas/protocol/stream.ts";
import { MESSAGE_COST } from "../../schemas/protocol/stream-constants.ts";

export type Done = Extract<StreamMessage, { type: "done" }>;

interface Letter {
  content: Buffer | string;
  /** Gets the host's word on this very message, unless that was lost with a connection. */
  onDone?: ((done: Done | undefined) => void) | undefined;
}

/** A console's input, kept until the host has carried it out, so that a new connection loses and repeats none. */
export class Outbox {
  #letters: Letter[] = [];
  /** How many messages came before the first letter. */
  #confirmed = 0;
  #sent = 0;
  #bytesInFlight = 0;
  #socket: WebSocket | undefined;
  #onRoom: (() => void) | undefined;

  get empty(): boolean {
    return this.#letters.length === 0;
  }

  add(letter: Letter): void {
    this.#letters.push(letter);
    this.#send();
  }

  /** Calls back once all that has been added is on its way. */
  whenSent(callback: () => void): void {
    this.#onRoom = callback;
    this.#send();
  }

  /** False if the host has forgotten input that it once confirmed. */
  resume(socket: WebSocket, received: number): boolean {
    this.#socket = socket;
    this.#sent = received - this.#confirmed;
    if (this.#sent < 0 || this.#sent > this.#letters.length) return false;
    this.#bytesInFlight = this.#letters.slice(0, this.#sent).reduce((sum, letter) => sum + costOf(letter), 0);
    this.#send();
    return true;
  }

  pause(): void {
    this.#socket = undefined;
  }

  /** Returns whether the last message that this covers is news, and nobody was waiting for word of it. */
  confirm(done: Done): boolean {
    const letters = this.#letters.splice(0, Math.min(this.#sent, done.count - this.#confirmed));
    this.#confirmed += letters.length;
    this.#sent -= letters.length;
    for (const letter of letters) {
      this.#bytesInFlight -= costOf(letter);
      letter.onDone?.(letter === letters.at(-1) ? done : undefined);
    }
    this.#send();
    return letters.length > 0 && !letters.at(-1)?.onDone;
  }

  #send(): void {
    while (this.#socket && this.#sent < this.#letters.length && this.#bytesInFlight < limits.streamWindowBytes) {
      const letter = this.#letters[this.#sent++] as Letter;
      this.#bytesInFlight += costOf(letter);
      this.#socket.send(letter.content);
    }
    const callback = this.#sent === this.#letters.length ? this.#onRoom : undefined;
    if (!callback) return;
    this.#onRoom = undefined;
    callback();
  }
}

function costOf({ content }: Letter): number {
  return content.length + MESSAGE_COST;
}
