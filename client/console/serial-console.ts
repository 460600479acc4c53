import { setMaxListeners } from "node:events";
import { Duplex } from "node:stream";
import { setTimeout as sleep } from "node:timers/promises";
import type { WebSocket } from "ws";
import { isRetryable, MusterError, Problem } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type {
  ConsoleCommand,
  LineStep,
  MarkRequest,
  PortState,
  PortStatus,
  SerialSettings,
} from "../../schemas/protocol/stream.ts";
import { onAbort, unlessAborted } from "../../system/async.ts";
import { ignoring, isLibraryError } from "../../system/bugs.ts";
import { ifSlow } from "../../system/slow-waits.ts";
import type { ControllerApi } from "../transport/controller-api.ts";
import { RETRY_FOR_MS, retrying } from "../transport/retry.ts";
import { ConsoleClient } from "./console-client.ts";
import { Expecter } from "./expect.ts";
import type { Done } from "./input-queue.ts";
import { openStream, type Ready } from "./open-stream.ts";
import { readMessage } from "./stream-socket.ts";

const EXPECT_MS = 10_000;
/** Keeps a connection that fails as soon as it is made from being made in a tight loop. */
const RECONNECT_MS = 100;
const NO_MARKS =
  "The host's agent is too old to say where an action began, so a pattern may match output from before it. Upgrade the agent.";

/** An event on a console, other than output. `message` describes it for a person. */
export type Notice = { message: string } & (
  | { type: "gap"; bytes: number }
  | { type: "port"; state: PortState["state"] }
  | { type: "link"; up: boolean }
  | { type: "opening" }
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
  /** Called in order with `onNotice`. The host read the bytes `at` that time: if `replayed`, before this connection. */
  onOutput?: ((data: Buffer, at: Date, replayed: boolean) => void) | undefined;
}

export interface ExpectOptions {
  /** The default is 10 s. */
  timeoutMs?: number | undefined;
  /** Gives up waiting. */
  signal?: AbortSignal | undefined;
}

/** The schema takes longer to load than a console takes to open, so it is left until a command needs it. */
async function checkCommand(command: ConsoleCommand): Promise<void> {
  if (command.type === "status") return;
  const fault = (await import("../../schemas/protocol/stream.ts")).consoleCommand.safeParse(command).error;
  if (fault) throw new MusterError("invalid_request", (await import("../../schemas/fields.ts")).describeFaults(fault));
}

/** A reserved device's serial port. It rides out outages with no gap or repeat, and fails when the reservation ends. */
export class SerialConsole extends Duplex {
  /** Resolves when the host has first answered. If it rejects, the stream fails too. */
  readonly opened: Promise<void>;
  readonly #controller: ControllerApi;
  readonly #taskId: string;
  readonly #options: ConsoleOptions;
  readonly #client = new ConsoleClient<Buffer>({
    output: (data, at, replayed) => this.#onOutput(data, at, replayed),
    gap: (bytes) => this.#onGap(bytes),
    port: (state) => this.#notify({ type: "port", ...state }),
    done: ({ error }) => error && this.#notify({ type: "input_lost", message: error }),
    mark: (id, mark) => this.#expecter.takeMark(id, mark),
  });
  readonly #expecter = new Expecter((id) => this.#askForMark(id));
  readonly #closing = new AbortController();
  /** Each command is written as an empty buffer, which keeps its place among the bytes. */
  readonly #commands = new WeakMap<Buffer, () => Promise<void>>();
  #socket: WebSocket | undefined;
  #hostHasMarks = false;
  #warnedOfOldAgent = false;

  /** Use a reservation's `console`. What is written before it has opened waits for that. */
  constructor(controller: ControllerApi, taskId: string, options: ConsoleOptions) {
    super({ highWaterMark: limits.streamFrameBytes });
    this.#controller = controller;
    this.#taskId = taskId;
    this.#options = options;
    if (options.replay === false) this.#client.offset = undefined;
    setMaxListeners(0, this.#closing.signal);
    // A failure also reaches whoever calls a method, so it need not end a process that does not listen for it.
    this.on("error", ignoring(isLibraryError));
    const message = "Waiting for the console to open, through the server to its host.";
    this.opened = ifSlow(this.#connect(RETRY_FOR_MS), () => this.#notify({ type: "opening", message }));
    this.opened.catch((error: Error) => this.destroy(error));
  }

  /**
   * Waits for text or a pattern in what a terminal would show, after both the last match and the beginning of the
   * reservation's last action. It reads the stream if nothing else does.
   */
  async expect(wanted: string | RegExp, options: ExpectOptions = {}): Promise<RegExpExecArray> {
    const { timeoutMs = EXPECT_MS, signal } = options;
    signal?.throwIfAborted();
    if (this.#expecter.waiting) throw new Problem("Another expect is waiting on this console. Await it first.");
    if (this.destroyed) throw this.#whyClosed;
    const alone = this.listenerCount("data") === 0 && this.listenerCount("readable") === 0;
    if (alone) this.resume();
    const stopListening = signal && onAbort(signal, () => this.#expecter.fail(signal.reason));
    try {
      return await this.#expecter.expect(wanted, timeoutMs);
    } finally {
      stopListening?.();
      if (alone && this.listenerCount("data") === 0) this.pause();
    }
  }

  /** No later `expect` matches the output that has arrived so far. */
  skipOutput(): void {
    this.#expecter.skipTo(this.#client.offset ?? 0);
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
    const addCommand = this.#commands.get(data);
    if (addCommand) {
      void addCommand().then(() => this.#client.input.whenSent(done));
      return;
    }
    // The writer may reuse its buffer before the host has acknowledged it.
    for (let at = 0; at < data.length; at += limits.streamFrameBytes) {
      this.#client.input.add({ content: Buffer.from(data.subarray(at, at + limits.streamFrameBytes)) });
    }
    this.#client.input.whenSent(done);
  }

  /** `finish` means that all input has gone to the port. Output goes on. */
  override _final(done: () => void): void {
    if (this.#client.input.empty) done();
    else this.#client.input.add({ content: JSON.stringify({ type: "status" }), onDone: () => done() });
  }

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    this.#closing.abort(this.#whyClosed);
    this.#socket?.resume();
    this.#socket?.close();
    this.#expecter.fail(this.#whyClosed);
    done(error);
  }

  get #whyClosed(): Error {
    return this.errored ?? new Problem("The console is closed.");
  }

  async #command(command: ConsoleCommand): Promise<PortStatus> {
    if (this.writableEnded) throw new Problem("The console's input has been ended, so it takes no more commands.");
    if (this.destroyed) throw this.#whyClosed;
    const content = JSON.stringify(command);
    const acknowledged = new Promise<Done | undefined>((onDone, reject) => {
      const marker = Buffer.alloc(0);
      const add = (): void => this.#client.input.add({ content, onDone });
      const checked = checkCommand(JSON.parse(content));
      // The refusal must not wait behind bytes that cannot be sent yet.
      checked.catch(reject);
      this.#commands.set(marker, () => checked.then(add, reject));
      this.write(marker);
    });
    const done = await unlessAborted(acknowledged, this.#closing.signal);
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
      const request = this.#client.request(this.#options.port);
      return openStream(
        this.#controller,
        this.#taskId,
        request,
        (socket, ready) => this.#attach(socket, ready),
        this.#closing.signal,
      );
    };
    return retrying(attempt, { retryMs, signal: this.#closing.signal });
  }

  #attach(socket: WebSocket, ready: Ready): void {
    if (this.#client.offset === undefined) this.#expecter.addGap(ready.offset);
    this.#hostHasMarks = ready.marks ?? false;
    this.#socket = socket;
    socket.on("message", (data: Buffer, binary) => {
      if (this.destroyed) return;
      if (binary) this.#client.receiveOutput(data);
      else this.#client.receiveMessage(readMessage(data));
    });
    socket.once("close", () => void this.#reconnect());
    if (this.destroyed) socket.close();
    else if (this.#client.connected(socket, ready)) this.#expecter.reconnected();
    else this.destroy(new Problem("The host has lost track of the input."));
  }

  async #reconnect(): Promise<void> {
    const reason =
      this.#client.disconnected() ?? new MusterError("unavailable", "The connection to the server was lost.");
    this.#socket = undefined;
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

  #onOutput(data: Buffer, at: Date, replayed: boolean): void {
    this.#options.onOutput?.(data, at, replayed);
    this.#expecter.add(data, this.readableFlowing === true);
    // Acknowledgements share the socket, so a caller that only writes must not be stalled by unread output.
    if (!this.push(data) && this.readableLength > limits.consoleReplayBytes) this.#socket?.pause();
  }

  #onGap(bytes: number): void {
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
