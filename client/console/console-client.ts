// Both the library and the dashboard use this, so it imports nothing from Node.
import { MusterError } from "../../schemas/errors.ts";
import type { ConsoleRequest, Mark, PortState, StreamMessage } from "../../schemas/protocol/stream.ts";
import { STAMP_BYTES } from "../../schemas/protocol/stream-constants.ts";
import { type Done, InputQueue, type Sender } from "./input-queue.ts";

export interface ConsoleEvents<Bytes> {
  /** `at` is when the host read the bytes, and `replayed` whether that was before this connection. */
  output(data: Bytes, at: Date, replayed: boolean): void;
  gap(bytes: number): void;
  port(state: PortState): void;
  /** The host's acknowledgement of input that has no `onDone` of its own. */
  done(done: Done): void;
  mark?(id: number, mark: Mark): void;
}

/** A viewer's side of the console protocol, across connections. Its owner opens them and passes on what arrives. */
export class ConsoleClient<Bytes extends Uint8Array> {
  input = new InputQueue();
  /** The next byte of output to receive. Undefined means whatever the port says next. */
  offset: number | undefined = 0;
  readonly #events: ConsoleEvents<Bytes>;
  /** Output up to this offset is older than the current connection. */
  #liveFrom = 0;
  #endReason: MusterError | undefined;

  constructor(events: ConsoleEvents<Bytes>) {
    this.#events = events;
  }

  /** What to open the next connection with, so that it resumes where the last one stopped. */
  request(port: string | undefined): ConsoleRequest {
    return { type: "console", port, viewer: this.input.viewerId, offset: this.offset };
  }

  /** Returns false if the host has forgotten input that it once acknowledged. */
  connected(socket: Sender, { offset, received, live = 0 }: Extract<StreamMessage, { type: "ready" }>): boolean {
    this.offset = offset;
    this.#liveFrom = live;
    return this.input.resume(socket, received);
  }

  /** Returns the reason that the other end gave for closing, if it gave one. */
  disconnected(): MusterError | undefined {
    const reason = this.#endReason;
    this.#endReason = undefined;
    this.input.pause();
    return reason;
  }

  receiveOutput(frame: Bytes): void {
    const data = frame.subarray(STAMP_BYTES) as Bytes;
    if (data.length === 0) return;
    this.offset = (this.offset as number) + data.length;
    const at = new Date(new DataView(frame.buffer, frame.byteOffset).getFloat64(0));
    this.#events.output(data, at, this.offset <= this.#liveFrom);
  }

  receiveMessage(message: StreamMessage): void {
    if (message.type === "port") this.#events.port(message);
    else if (message.type === "mark") this.#events.mark?.(message.id, message);
    else if (message.type === "end") this.#endReason = new MusterError(message.code, message.message);
    else if (message.type === "done" && this.input.acknowledge(message)) this.#events.done(message);
    else if (message.type === "gap") {
      this.offset = (this.offset as number) + message.bytes;
      this.#events.gap(message.bytes);
    }
  }
}
