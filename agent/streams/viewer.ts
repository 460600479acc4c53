import type { WebSocket } from "ws";
import { readMessage, tell } from "../../client/console/stream-socket.ts";
import { messageOf } from "../../schemas/errors.ts";
import { describeFaults } from "../../schemas/fields.ts";
import { limits } from "../../schemas/limits.ts";
import { type ConsoleCommand, consoleCommand, markRequest, type StreamMessage } from "../../schemas/protocol/stream.ts";
import { MESSAGE_COST, NO_CLOSE_FRAME, STAMP_BYTES } from "../../schemas/protocol/stream-constants.ts";
import { ignoring, isAbortOf } from "../../system/bugs.ts";
import type { PortRecorder } from "./port-recorder.ts";

/** Bytes are confirmed in batches, so that a keystroke's echo does not wait behind its receipt. */
const RECEIPT_MS = 25;

type Done = Extract<StreamMessage, { type: "done" }>;

/** Sends a port's output from an offset on, as fast as the socket takes it. No frame reaches across `live`. */
function sendOutput(socket: WebSocket, tap: PortRecorder, from: number, live: number): void {
  const { replay } = tap;
  let offset = from;
  let told: PortRecorder["state"] | undefined;
  function pump(): void {
    while (socket.readyState === socket.OPEN && socket.bufferedAmount < limits.streamWindowBytes) {
      if (offset < replay.start) {
        tell(socket, { type: "gap", bytes: replay.start - offset });
        offset = replay.start;
      }
      if (told !== tap.state && offset >= tap.state.offset) {
        told = tap.state;
        socket.send(JSON.stringify({ type: "port", state: told.state, message: told.message }), pump);
      }
      if (offset === replay.end) return;
      const { data, at } = replay.read(
        offset,
        Math.min(limits.streamFrameBytes, offset < live ? live - offset : Infinity),
      );
      const frame = Buffer.allocUnsafe(STAMP_BYTES + data.length);
      data.copy(frame, frame.writeDoubleBE(at));
      offset += data.length;
      socket.send(frame, pump);
    }
  }
  tap.on("change", pump);
  socket.once("close", () => tap.off("change", pump));
  pump();
}

/** One viewer of a port, through all its connections. Its input is carried out in order, and none of it twice. */
export class Viewer {
  readonly #tap: PortRecorder;
  readonly #ended: AbortSignal;
  #socket: WebSocket | undefined;
  #dropInput = new AbortController();
  /** How many of its messages have been begun. */
  #taken = 0;
  #done: Done = { type: "done", count: 0 };
  #queue: Promise<void> = Promise.resolve();
  #receipt: NodeJS.Timeout | undefined;
  #unconfirmedBytes = 0;

  constructor(tap: PortRecorder, ended: AbortSignal) {
    this.#tap = tap;
    this.#ended = ended;
  }

  get connected(): boolean {
    return this.#socket !== undefined;
  }

  attach(socket: WebSocket, wanted: number | undefined): void {
    // Input that an earlier connection left waiting is sent again on this one.
    this.#dropInput.abort();
    this.#socket?.terminate();
    const dropInput = new AbortController();
    [this.#socket, this.#dropInput] = [socket, dropInput];
    socket.once("close", (code) => {
      // The server cuts a connection without a goodbye when its holder may no longer write.
      if (code === NO_CLOSE_FRAME) dropInput.abort();
      if (this.#socket === socket) this.#socket = undefined;
    });
    this.#takeInput(socket, AbortSignal.any([dropInput.signal, this.#ended]));
    const live = this.#tap.replay.end;
    const offset = Math.min(wanted ?? live, live);
    tell(socket, { type: "ready", offset, received: this.#taken, live, marks: true });
    this.#confirm();
    sendOutput(socket, this.#tap, offset, live);
  }

  #takeInput(socket: WebSocket, signal: AbortSignal): void {
    let waitingBytes = 0;
    const refuse = (message: string): void => {
      tell(socket, { type: "end", code: "invalid_request", message });
      socket.removeAllListeners("message").close();
    };
    socket.on("message", (data: Buffer, binary) => {
      const message: unknown = binary ? undefined : readMessage(data);
      const asked = binary ? undefined : markRequest.safeParse(message).data;
      if (asked) return tell(socket, { ...asked, ...this.#tap.mark });
      const parsed = binary ? undefined : consoleCommand.safeParse(message);
      const cost = data.length + MESSAGE_COST;
      waitingBytes += cost;
      if (parsed?.error) return refuse(`That is no command (${describeFaults(parsed.error)}).`);
      if (waitingBytes > 2 * limits.streamWindowBytes) return refuse("Too much input is unconfirmed. Wait for `done`.");
      this.#queue = this.#queue.then(async () => {
        await this.#carryOut(parsed?.data ?? data, signal);
        waitingBytes -= cost;
      });
    });
  }

  async #carryOut(input: Buffer | ConsoleCommand, signal: AbortSignal): Promise<void> {
    const tap = this.#tap;
    const bytes = Buffer.isBuffer(input);
    // Bytes wait for a port that is away.
    if (bytes) await tap.opened(signal).catch(ignoring(isAbortOf(signal)));
    if (signal.aborted) return;
    const done: Done = { type: "done", count: ++this.#taken };
    try {
      if (bytes) await tap.write(input);
      else if (input.type === "configure")
        await tap.configure(input.settings as Parameters<PortRecorder["configure"]>[0]);
      else if (input.type === "lines") await tap.drive(input.steps, this.#ended);
    } catch (error) {
      done.error = messageOf(error);
    }
    if (bytes) this.#unconfirmedBytes += input.length + MESSAGE_COST;
    else done.status = await tap.status();
    this.#done = done;
    if (!bytes || done.error || this.#unconfirmedBytes >= limits.streamWindowBytes / 4) this.#confirm();
    else this.#receipt ??= setTimeout(() => this.#confirm(), RECEIPT_MS);
  }

  #confirm(): void {
    clearTimeout(this.#receipt);
    this.#receipt = undefined;
    this.#unconfirmedBytes = 0;
    if (this.#socket) tell(this.#socket, this.#done);
  }
}
