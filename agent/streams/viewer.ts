import pLimit from "p-limit";
import type { WebSocket } from "ws";
import { readMessage, sendMessage } from "../../client/console/stream-socket.ts";
import { messageOf } from "../../schemas/errors.ts";
import { describeFaults } from "../../schemas/fields.ts";
import { limits } from "../../schemas/limits.ts";
import { type ConsoleCommand, consoleCommand, markRequest, type StreamMessage } from "../../schemas/protocol/stream.ts";
import { MESSAGE_COST, NO_CLOSE_FRAME, STAMP_BYTES } from "../../schemas/protocol/stream-constants.ts";
import { ignoring, isAbortOf } from "../../system/bugs.ts";
import type { PortRecorder } from "./port-recorder.ts";

/** Input is acknowledged in batches, so that a keystroke's echo does not wait behind its acknowledgement. */
const ACK_MS = 25;

type Done = Extract<StreamMessage, { type: "done" }>;

/** Sends a port's output from an offset on, as fast as the socket takes it. No frame spans the offset `live`. */
function sendOutput(socket: WebSocket, recorder: PortRecorder, from: number, live: number): void {
  const { replay } = recorder;
  let offset = from;
  let sentState: PortRecorder["state"] | undefined;
  function pump(): void {
    while (socket.readyState === socket.OPEN && socket.bufferedAmount < limits.streamWindowBytes) {
      if (offset < replay.start) {
        sendMessage(socket, { type: "gap", bytes: replay.start - offset });
        offset = replay.start;
      }
      if (sentState !== recorder.state && offset >= recorder.state.offset) {
        sentState = recorder.state;
        socket.send(JSON.stringify({ type: "port", state: sentState.state, message: sentState.message }), pump);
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
  recorder.on("change", pump);
  socket.once("close", () => recorder.off("change", pump));
  pump();
}

/** One console client of a port, across its reconnections. Its input is executed in order, and never twice. */
export class Viewer {
  readonly #recorder: PortRecorder;
  readonly #ended: AbortSignal;
  #socket: WebSocket | undefined;
  #dropInput = new AbortController();
  /** How many of its messages have started to execute. */
  #started = 0;
  #done: Done = { type: "done", count: 0 };
  readonly #queue = pLimit(1);
  #ackTimer: NodeJS.Timeout | undefined;
  #unacknowledgedBytes = 0;

  constructor(recorder: PortRecorder, ended: AbortSignal) {
    this.#recorder = recorder;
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
      // The server drops a connection with no close frame when the client may no longer write.
      if (code === NO_CLOSE_FRAME) dropInput.abort();
      if (this.#socket === socket) this.#socket = undefined;
    });
    this.#readInput(socket, AbortSignal.any([dropInput.signal, this.#ended]));
    const live = this.#recorder.replay.end;
    const offset = Math.min(wanted ?? live, live);
    sendMessage(socket, { type: "ready", offset, received: this.#started, live, marks: true });
    this.#acknowledge();
    sendOutput(socket, this.#recorder, offset, live);
  }

  #readInput(socket: WebSocket, signal: AbortSignal): void {
    let waitingBytes = 0;
    const refuse = (message: string): void => {
      sendMessage(socket, { type: "end", code: "invalid_request", message });
      socket.removeAllListeners("message").close();
    };
    socket.on("message", (data: Buffer, binary) => {
      const message: unknown = binary ? undefined : readMessage(data);
      const asked = binary ? undefined : markRequest.safeParse(message).data;
      if (asked) return sendMessage(socket, { ...asked, ...this.#recorder.mark });
      const parsed = binary ? undefined : consoleCommand.safeParse(message);
      const cost = data.length + MESSAGE_COST;
      waitingBytes += cost;
      if (parsed?.error) return refuse(`That is no command (${describeFaults(parsed.error)}).`);
      if (waitingBytes > 2 * limits.streamWindowBytes) return refuse("Too much input is unconfirmed. Wait for `done`.");
      void this.#queue(async () => {
        await this.#execute(parsed?.data ?? data, signal);
        waitingBytes -= cost;
      });
    });
  }

  async #execute(input: Buffer | ConsoleCommand, signal: AbortSignal): Promise<void> {
    const recorder = this.#recorder;
    const bytes = Buffer.isBuffer(input);
    // Bytes wait until the port is open, and its board listens.
    if (bytes) await recorder.writable(signal).catch(ignoring(isAbortOf(signal)));
    if (signal.aborted) return;
    const done: Done = { type: "done", count: ++this.#started };
    try {
      if (bytes) await recorder.write(input);
      else if (input.type === "configure")
        await recorder.configure(input.settings as Parameters<PortRecorder["configure"]>[0]);
      else if (input.type === "lines") await recorder.drive(input.steps, this.#ended);
    } catch (error) {
      done.error = messageOf(error);
    }
    if (bytes) this.#unacknowledgedBytes += input.length + MESSAGE_COST;
    else done.status = await recorder.status();
    this.#done = done;
    if (!bytes || done.error || this.#unacknowledgedBytes >= limits.streamWindowBytes / 4) this.#acknowledge();
    else this.#ackTimer ??= setTimeout(() => this.#acknowledge(), ACK_MS);
  }

  #acknowledge(): void {
    clearTimeout(this.#ackTimer);
    this.#ackTimer = undefined;
    this.#unacknowledgedBytes = 0;
    if (this.#socket) sendMessage(this.#socket, this.#done);
  }
}
