import { EventEmitter, once } from "node:events";
import pLimit from "p-limit";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { LineStep, Lines, Mark, PortState, PortStatus, SerialSettings } from "../../schemas/protocol/stream.ts";
import { onAbort, pause, unlessAborted } from "../../system/async.ts";
import { ignoring, isAbortOf, isLibraryError, isProblem } from "../../system/bugs.ts";
import type { Uart } from "../config/schema.ts";
import type { DeviceLock } from "../devices/device-lock.ts";
import { levelsOf, settingsOf } from "../devices/port-controls.ts";
import { TTY_SUPPORTED, type Tty } from "../devices/tty.ts";
import { asksForBootloader, FAST_RETRY, HeldPort } from "./held-port.ts";
import { OpenPort } from "./open-port.ts";
import type { Handover } from "./port-use.ts";
import { ReplayBuffer } from "./replay-buffer.ts";

const RETRY_MS = 500;

type Lock = Pick<DeviceLock, "open" | "findPort">;

/** Keeps one serial port of a reserved device open whenever it can be, and records its output. */
export class PortRecorder extends EventEmitter<{ change: []; output: [Buffer]; notice: [string] }> {
  readonly replay = new ReplayBuffer(limits.consoleReplayBytes);
  readonly name: string | undefined;
  /** Replaced at each change. `offset` is where in the output the change happened. */
  state: PortState & { offset: number } = { state: "away", message: "The port is being opened.", offset: 0 };
  mark: Mark = { offset: 0 };
  /** Where a `serial` action starts to search: at the mark, or after what an earlier one has matched since. */
  unmatched = 0;
  readonly #lock: Lock;
  readonly #configured: () => Uart | undefined;
  readonly #mutex = pLimit(1);
  #overrides: Partial<SerialSettings> = {};
  #port: OpenPort | undefined;
  #held: HeldPort | undefined;
  /** What the port holds at the first try is from before this recording. */
  #tried = false;
  #fastRetryUntil = 0;
  #loop: { stop: AbortController; ended: Promise<void> } | undefined;

  constructor(lock: Lock, name: string | undefined, configured: () => Uart | undefined) {
    super();
    this.setMaxListeners(0);
    this.#lock = lock;
    this.name = name;
    this.#configured = configured;
  }

  get settings(): SerialSettings {
    return settingsOf({ ...this.#configured(), ...this.#overrides });
  }

  /** Resolves after the first try at opening the port. Later tries go on until `stop`. */
  start(): Promise<void> {
    return this.#mutex(async () => this.#startLoop(await this.#takeHeld()));
  }

  /** Leaves the port to others. Unless it is closed, output that they leave unread is recorded at the next `start`. */
  stop(state: PortState, handover: Handover = "close"): Promise<void> {
    return this.#mutex(async () => {
      const port = this.#port;
      const holds = handover !== "close" && TTY_SUPPORTED;
      const tty = holds ? await port?.keepOpen(handover === "hang-up") : undefined;
      await this.#stopLoop();
      if (holds) {
        const find = (): ReturnType<Lock["findPort"]> => this.#lock.findPort(this.name);
        this.#held ??= new HeldPort(port && tty && { tty, where: port.where }, { find, overrides: this.#overrides });
      } else await (await this.#takeHeld())?.close();
      this.#setState(state);
    });
  }

  /** Closes the port and opens it again, unless it has been stopped. */
  reopen(): Promise<void> {
    return this.#mutex(async () => {
      if (!this.#loop) return;
      await this.#stopLoop();
      await this.#startLoop();
    });
  }

  /** Notes that an action begins here in the output. */
  setMark(action: Omit<Mark, "offset">): void {
    this.mark = { ...action, offset: this.replay.end };
    this.unmatched = this.replay.end;
    // An action that takes the port has been announced by the change of state.
    if (!action.took_port) this.emit("notice", `The action ${action.action} begins.`);
  }

  retryQuickly(): void {
    this.#fastRetryUntil = performance.now() + FAST_RETRY.forMs;
  }

  async opened(signal: AbortSignal): Promise<void> {
    while (!this.#port) await once(this, "change", { signal });
  }

  /** Resolves when the wait after the port's opening is over, or the port has closed. */
  async settled(): Promise<void> {
    await this.#port?.settled;
  }

  /** Resolves when the port is open and takes input. */
  async writable(signal: AbortSignal): Promise<void> {
    for (let port: OpenPort | undefined; !port || port !== this.#port || port.stream.destroyed; ) {
      if (port?.stream.destroyed && port === this.#port) await once(this, "change", { signal });
      await this.opened(signal);
      port = this.#port;
      await unlessAborted(this.settled(), signal);
    }
  }

  async write(data: Buffer): Promise<void> {
    if (!this.#port) throw new Problem(`${data.length} bytes could not be written to the port. ${this.state.message}`);
    await this.#port.write(data);
  }

  /** Resolves once all that was written has left the port, however long flow control holds it back. */
  async drained(): Promise<void> {
    await this.#port?.drained();
  }

  /** The settings last for the reservation, through every reopening. */
  async configure(wanted: Partial<SerialSettings>): Promise<void> {
    const before = this.settings;
    if ((Object.keys(wanted) as (keyof SerialSettings)[]).every((key) => wanted[key] === before[key])) return;
    await this.#port?.drainBriefly();
    await this.#mutex(async () => {
      const overridesBefore = this.#overrides;
      this.#overrides = { ...overridesBefore, ...wanted };
      const controls = this.#port?.stream.controls;
      try {
        if (!controls || (await controls.configure(this.settings))) return;
        await this.#stopLoop();
        await this.#startLoop();
        if (!this.#port) throw new Problem(this.state.message);
      } catch (error) {
        this.#overrides = overridesBefore;
        await controls?.configure(this.settings).catch(ignoring(isLibraryError, isProblem));
        throw new Problem(`The port refused the settings: ${messageOf(error)}`);
      }
    });
  }

  async drive(steps: LineStep[], signal: AbortSignal): Promise<void> {
    if (this.#port) return this.#port.drive(steps, signal);
    // pyserial asks for the usual levels whenever it connects.
    const changes = (step: LineStep): boolean =>
      Object.entries(this.#lines).some(([line, level]) => (step[line as keyof Lines] ?? level) !== level);
    if (steps.some(changes)) throw new Problem(`The lines cannot be set now. ${this.state.message}`);
  }

  async status(): Promise<PortStatus> {
    const signals = await this.#port?.signals();
    return { settings: this.settings, lines: this.#lines, signals };
  }

  get #lines(): Lines {
    return this.#port?.lines ?? { ...levelsOf(this.#configured()), break: false };
  }

  #takeHeld(): Promise<Tty | undefined> | undefined {
    const held = this.#held;
    this.#held = undefined;
    return held?.take();
  }

  #startLoop(held?: Tty): Promise<void> {
    if (this.#loop) return Promise.resolve();
    const stop = new AbortController();
    return new Promise((tried) => {
      this.#loop = { stop, ended: this.#keepOpen(stop.signal, tried, held) };
    });
  }

  async #stopLoop(): Promise<void> {
    this.#loop?.stop.abort();
    await this.#loop?.ended;
    this.#loop = undefined;
  }

  async #keepOpen(signal: AbortSignal, tried: () => void, first: Tty | undefined): Promise<void> {
    let gone: PortState | undefined;
    this.retryQuickly();
    for (let held = first; !signal.aborted; held = undefined) {
      try {
        const keepOutput = this.#tried;
        this.#tried = true;
        const stream = await this.#lock.open(this.name, this.#overrides, { held, keepOutput });
        await this.#record(new OpenPort(stream, stream.where), signal, tried);
        // With that rate again, the board would go back to its bootloader as soon as it returned.
        if (asksForBootloader(stream.where, this.#overrides.baud)) delete this.#overrides.baud;
        if (signal.aborted) break;
        this.retryQuickly();
        this.#setState({ state: "away", message: "The port has gone. The console goes on when it is back." });
        gone = this.state;
      } catch (error) {
        // A rebooting board fails to open in several ways, which are not reported during the fast retries.
        if (this.state !== gone || performance.now() > this.#fastRetryUntil)
          this.#setState({ state: "away", message: messageOf(error) });
      }
      tried();
      const retryMs = performance.now() < this.#fastRetryUntil ? FAST_RETRY.everyMs : RETRY_MS;
      await pause(retryMs, signal).catch(ignoring(isAbortOf(signal)));
    }
    tried();
  }

  async #record(port: OpenPort, signal: AbortSignal, onOpen: () => void): Promise<void> {
    const { stream } = port;
    const closed = stream.closed || new Promise((resolve) => stream.once("close", resolve));
    const stopListening = onAbort(signal, () => stream.destroy());
    stream.on("error", () => stream.destroy());
    if (!stream.destroyed) {
      this.#port = port;
      this.#setState({ state: "open", message: `The port is open, at ${this.settings.baud} baud.` });
      // The port is read even with no viewer, since an unread UART drops bytes silently.
      stream.on("data", (data: Buffer) => this.#append(data));
      onOpen();
    }
    await closed;
    this.#port = undefined;
    stopListening();
  }

  #append(data: Buffer): void {
    this.replay.append(data, Date.now());
    this.emit("output", data);
    this.emit("change");
  }

  #setState({ state, message }: PortState): void {
    if (state === this.state.state && message === this.state.message) return;
    this.state = { state, message, offset: this.replay.end };
    this.emit("notice", message);
    this.emit("change");
  }
}
