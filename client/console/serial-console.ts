import { randomBytes } from "node:crypto";
import { Duplex } from "node:stream";
import { setTimeout as sleep } from "node:timers/promises";
import type { WebSocket } from "ws";
import { isRetryable, MusterError, Problem } from "../../schemas/errors.ts";
import { describeFaults } from "../../schemas/fields.ts";
import { limits } from "../../schemas/limits.ts";
import {
  type ConsoleCommand,
  consoleCommand,
  type LineStep,
  type MarkRequest,
  type PortState,
  type PortStatus,
  type SerialSettings,
} from "../../schemas/protocol/stream.ts";
import { STAMP_BYTES } from "../../schemas/protocol/stream-constants.ts";
import { ignoring, isLibraryError } from "../../system/bugs.ts";
import type { ControllerApi } from "../transport/controller-api.ts";
import { RETRY_FOR_MS, retrying } from "../transport/retry.ts";
import { Expecter } from "./expect.ts";
import { openStream, type Ready } from "./open-stream.ts";
import { type Done, Outbox } from "./outbox.ts";
import { readMessage } from "./stream-socket.ts";

const EXPECT_MS = 10_000;
/** Keeps a connection that fails as soon as it is made from being made in a tight loop. */
const RECONNECT_MS = 100;
const NO_MARKS =
  "The host's agent is too old to say where an action began, so a pattern may match output from before it. Upgrade the agent.";

/** What happens to a console beside its bytes. `message` says it in words. */
export type Notice = { message: string } & (
  | { type: "gap"; bytes: number }
  | { type: "port"; state: PortState["state"] }
  | { type: "link"; up: boolean }
  | { type: "input_lost" }
  | { type: "old_agent" }
);

export interface ConsoleOptions {
  /** Which port, if the device has several. */
  port?: string | undefined;
  /** Whether to start with the output since the reservation began. The default is true. */
  replay?: boolean | undefined;
  /** Without it, lost bytes make the stream fail. */
  onNotice?: ((notice: Notice) => void) | undefined;
  /** Gets the output as it arrives, in order with the notices, when the host read it, and if that was before this connection. */
  onOutput?: ((data: Buffer, at: Date, replayed: boolean) => void) | undefined;
}

/** A reserved device's serial port. It rides out outages with no gap or repeat, and fails when the reservation ends. */
export class SerialConsole extends Duplex {
  readonly #controller: ControllerApi;
  readonly #taskId: string;
  readonly #options: ConsoleOptions;
  readonly #viewer = randomBytes(12).toString("hex");
  readonly #outbox = new Outbox();
  readonly #expecter = new Expecter((id) => this.#askForMark(id));
  readonly #closing = new AbortController();
  /** Each command is written as an empty buffer, which keeps its place among the bytes. */
  readonly #commands = new WeakMap<Buffer, Parameters<Outbox["add"]>[0]>();
  readonly #waiting = new Set<(error: Error) => void>();
  #socket: WebSocket | undefined;
  #offset: number | undefined;
  #live = 0;
  #hostHasMarks = false;
  #warnedOfOldAgent = false;

  /** Use a reservation's `console`. */
  static async open(controller: ControllerApi, taskId: string, options: ConsoleOptions): Promise<SerialConsole> {
    const serial = new SerialConsole(controller, taskId, options);
    await serial.#connect(RETRY_FOR_MS);
    return serial;
  }

  private constructor(controller: ControllerApi, taskId: string, options: ConsoleOptions) {
    super({ highWaterMark: limits.streamFrameBytes });
    this.#controller = controller;
    this.#taskId = taskId;
    this.#options = options;
    this.#offset = options.replay === false ? undefined : 0;
    // A failure also reaches whoever calls a method, so it need not end a process that does not listen for it.
    this.on("error", ignoring(isLibraryError));
  }

  /**
   * Waits for text or a pattern in what a terminal would show, after both the last match and the beginning of the
   * reservation's last action. It reads the stream if nothing else does.
   */
  async expect(wanted: string | RegExp, { timeoutMs = EXPECT_MS } = {}): Promise<RegExpExecArray> {
    if (this.#expecter.waiting) throw new Problem("Another expect is waiting on this console. Await it first.");
    if (this.destroyed) throw this.#whyClosed;
    const alone = this.listenerCount("data") === 0 && this.listenerCount("readable") === 0;
    if (alone) this.resume();
    try {
      return await this.#expecter.expect(wanted, timeoutMs);
    } finally {
      if (alone && this.listenerCount("data") === 0) this.pause();
    }
  }

  /** Changes the baud rate or the framing, once what was written before has left the port. */
  configure(settings: Partial<SerialSettings>): Promise<PortStatus> {
    return this.#command({ type: "configure", settings });
  }

  /** Sets DTR, RTS and break. The host times the steps, so no delay on the network can stretch or squeeze them. */
  setLines(...steps: LineStep[]): Promise<PortStatus> {
    return this.#command({ type: "lines", steps });
  }

  /** It is answered once all that was written before has gone to the port. */
  status(): Promise<PortStatus> {
    return this.#command({ type: "status" });
  }

  override _read(): void {
    this.#socket?.resume();
  }

  override _write(data: Buffer, _encoding: string, done: () => void): void {
    const command = this.#commands.get(data);
    if (command) this.#outbox.add(command);
    // The writer may reuse its buffer before the host has confirmed it.
    for (let at = 0; at < data.length; at += limits.streamFrameBytes) {
      this.#outbox.add({ content: Buffer.from(data.subarray(at, at + limits.streamFrameBytes)) });
    }
    this.#outbox.whenSent(done);
  }

  /** `finish` means that all input has gone to the port. Output goes on. */
  override _final(done: () => void): void {
    if (this.#outbox.empty) done();
    else this.#outbox.add({ content: JSON.stringify({ type: "status" }), onDone: () => done() });
  }

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    this.#closing.abort();
    this.#socket?.resume();
    this.#socket?.close();
    for (const reject of this.#waiting) reject(this.#whyClosed);
    this.#expecter.fail(this.#whyClosed);
    done(error);
  }

  get #whyClosed(): Error {
    return this.errored ?? new Problem("The console is closed.");
  }

  #untilClosed<T>(work: (resolve: (value: T) => void, reject: (error: Error) => void) => void): Promise<T> {
    let fail = (_: Error): void => {};
    return new Promise<T>((resolve, reject) => {
      if (this.destroyed) throw this.#whyClosed;
      fail = reject;
      this.#waiting.add(reject);
      work(resolve, reject);
    }).finally(() => this.#waiting.delete(fail));
  }

  async #command(command: ConsoleCommand): Promise<PortStatus> {
    const fault = consoleCommand.safeParse(command).error;
    if (fault) throw new MusterError("invalid_request", describeFaults(fault));
    if (this.writableEnded) throw new Problem("The console's input has been ended, so it takes no more commands.");
    const done = await this.#untilClosed<Done | undefined>((onDone) => {
      const marker = Buffer.alloc(0);
      this.#commands.set(marker, { content: JSON.stringify(command), onDone });
      this.write(marker);
    });
    if (done?.error) throw new Problem(done.error);
    return done?.status ?? this.status();
  }

  #askForMark(id: number): void {
    if (!this.#socket) return;
    if (this.#hostHasMarks) this.#socket.send(JSON.stringify({ type: "mark", id } satisfies MarkRequest));
    else {
      if (!this.#warnedOfOldAgent) this.#notify({ type: "old_agent", message: NO_MARKS });
      this.#warnedOfOldAgent = true;
      this.#expecter.takeMark(id, { offset: 0 });
    }
  }

  #connect(retryMs: number): Promise<void> {
    const attempt = (): Promise<void> => {
      const wish = { type: "console", port: this.#options.port, viewer: this.#viewer, offset: this.#offset } as const;
      return openStream(this.#controller, this.#taskId, wish, (socket, ready) => this.#adopt(socket, ready));
    };
    return retrying(attempt, { retryMs, signal: this.#closing.signal });
  }

  #adopt(socket: WebSocket, { offset, received, live = 0, marks = false }: Ready): void {
    if (this.#offset === undefined) this.#expecter.addGap(offset);
    this.#hostHasMarks = marks;
    this.#socket = socket;
    this.#offset = offset;
    this.#live = live;
    let reason: Error = new MusterError("unavailable", "The connection to the server was lost.");
    socket.on("message", (data: Buffer, binary) => {
      if (this.destroyed) return;
      if (binary) return this.#takeOutput(socket, data);
      const message = readMessage(data);
      if (message.type === "port") this.#notify(message);
      else if (message.type === "gap") this.#skip(message.bytes);
      else if (message.type === "mark") this.#expecter.takeMark(message.id, message);
      else if (message.type === "end") reason = new MusterError(message.code, message.message);
      else if (message.type === "done" && this.#outbox.confirm(message) && message.error) {
        this.#notify({ type: "input_lost", message: message.error });
      }
    });
    socket.once("close", () => void this.#reconnect(reason));
    if (this.destroyed) socket.close();
    else if (!this.#outbox.resume(socket, received)) this.destroy(new Problem("The host has lost track of the input."));
    else this.#expecter.reconnected();
  }

  async #reconnect(reason: Error): Promise<void> {
    this.#socket = undefined;
    this.#outbox.pause();
    if (this.destroyed) return;
    try {
      if (!isRetryable(reason)) throw reason;
      this.#notify({ type: "link", up: false, message: `${reason.message} Reconnecting.` });
      await sleep(RECONNECT_MS, undefined, { signal: this.#closing.signal });
      await this.#connect(Infinity);
      this.#notify({ type: "link", up: true, message: "Reconnected." });
    } catch (error) {
      this.destroy(error as Error);
    }
  }

  #takeOutput(socket: WebSocket, frame: Buffer): void {
    const data = frame.subarray(STAMP_BYTES);
    if (data.length === 0) return;
    this.#offset = (this.#offset as number) + data.length;
    this.#options.onOutput?.(data, new Date(frame.readDoubleBE()), this.#offset <= this.#live);
    this.#expecter.add(data, this.readableFlowing === true);
    // Receipts come on the same socket, so a caller that only writes must not be stalled by output that it ignores.
    if (!this.push(data) && this.readableLength > limits.consoleReplayBytes) socket.pause();
  }

  #skip(bytes: number): void {
    this.#offset = (this.#offset as number) + bytes;
    this.#expecter.addGap(bytes);
    const message = `${bytes} bytes of output were lost here: the host keeps only the last ${limits.consoleReplayBytes}.`;
    this.#notify({ type: "gap", bytes, message });
  }

  #notify(notice: Notice): void {
    const { onNotice } = this.#options;
    if (this.destroyed) return;
    if (onNotice) onNotice(notice);
    else if (notice.type === "old_agent") process.emitWarning(notice.message);
    else if (notice.type === "gap" || notice.type === "input_lost") {
      this.destroy(new Problem(`${notice.message} To carry on past a loss, give the console an onNotice.`));
    }
  }
}
