import { EventEmitter, once } from "node:events";
import type { Duplex } from "node:stream";
import pLimit from "p-limit";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { LineStep, Lines, Mark, PortState, PortStatus, SerialSettings } from "../../schemas/protocol/stream.ts";
import { onAbort, pause, within } from "../../system/async.ts";
import { ignoring, isAbortOf, isLibraryError, isSystemError } from "../../system/bugs.ts";
import { tryIgnoring } from "../../system/try.ts";
import { DEFAULT_UART, type Uart } from "../config/schema.ts";
import type { DeviceLock } from "../devices/device-lock.ts";
import { ReplayBuffer } from "./replay-buffer.ts";
import { UnreadOutput } from "./unread-output.ts";

/** A port that has just gone, or that an action may bring up, is retried quickly, to catch its first output. */
const FAST_RETRY = { everyMs: 50, forMs: 15_000 };
const RETRY_MS = 500;
/** Flow control may hold output back for ever, and a reset may be what would free it. */
const DRAIN_MS = 5000;

/** The modem lines and settings of a real port. A simulated port has none. */
export interface PortControls {
  set(lines: { dtr: boolean; rts: boolean; brk: boolean }): Promise<void>;
  update(options: { baudRate: number }): Promise<void>;
  get(): Promise<{ cts: boolean; dsr: boolean; dcd: boolean }>;
  drain(): Promise<void>;
}

type OpenPort = Duplex & { port?: PortControls };

/** A pty has no modem lines, and a port can go at any moment. The binding says so with errors that have no code. */
const ignorePortFault = ignoring(isLibraryError);

/** Keeps one serial port of a reserved device open whenever it can be, and records its output. */
export class PortRecorder extends EventEmitter<{ change: [] }> {
  readonly replay = new ReplayBuffer(limits.consoleReplayBytes);
  readonly name: string | undefined;
  /** Replaced at each change. `offset` is where in the output the change happened. */
  state: PortState & { offset: number } = { state: "away", message: "The port is being opened.", offset: 0 };
  mark: Mark = { offset: 0 };
  /** Where a `serial` action starts to search: at the mark, or after what an earlier one has matched since. */
  unmatched = 0;
  readonly #lock: Pick<DeviceLock, "open">;
  readonly #configured: () => Uart | undefined;
  readonly #mutex = pLimit(1);
  #overrides: Partial<SerialSettings> = {};
  /** The system raises both lines when it opens a port. */
  #lines: Lines = { dtr: true, rts: true, break: false };
  #port: OpenPort | undefined;
  #unread: UnreadOutput | undefined;
  #undrained = false;
  #fastRetryUntil = 0;
  #loop: { stop: AbortController; ended: Promise<void> } | undefined;

  constructor(lock: Pick<DeviceLock, "open">, name: string | undefined, configured: () => Uart | undefined) {
    super();
    this.setMaxListeners(0);
    this.#lock = lock;
    this.name = name;
    this.#configured = configured;
  }

  get settings(): SerialSettings {
    return { ...DEFAULT_UART, ...this.#configured(), ...this.#overrides } as SerialSettings;
  }

  /** Resolves after the first try at opening the port. Later tries go on until `stop`. */
  start(): Promise<void> {
    return this.#mutex(async () => {
      this.#unread?.collect((data) => this.#append(data));
      await this.#startLoop();
      this.#unread?.close();
    });
  }

  /** Closes the port for others. With `keptTty`, output that they leave unread is recorded at the next `start`. */
  stop(state: PortState, keptTty?: string): Promise<void> {
    return this.#mutex(async () => {
      this.#unread?.close();
      this.#unread = keptTty && this.#port ? tryIgnoring(isSystemError, () => new UnreadOutput(keptTty)) : undefined;
      await this.#stopLoop();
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
  }

  retryQuickly(): void {
    this.#fastRetryUntil = performance.now() + FAST_RETRY.forMs;
  }

  async opened(signal: AbortSignal): Promise<void> {
    while (!this.#port) await once(this, "change", { signal });
  }

  async write(data: Buffer): Promise<void> {
    const port = this.#port;
    this.#undrained = true;
    const written = await new Promise<boolean>((resolve) => {
      if (!port) return resolve(false);
      const onClose = (): void => resolve(false);
      port.once("close", onClose).write(data, (error) => {
        port.off("close", onClose);
        resolve(!error);
      });
    });
    if (!written) throw new Problem(`The port went away while ${data.length} bytes were being written to it.`);
  }

  /** Resolves once all that was written has left the port, however long flow control holds it back. */
  async drained(): Promise<void> {
    await this.#port?.port?.drain().catch(ignorePortFault);
  }

  /** The settings last for the reservation, through every reopening. */
  async configure(wanted: Partial<SerialSettings>): Promise<void> {
    const before = this.settings;
    const changed = (Object.keys(wanted) as (keyof SerialSettings)[]).filter((key) => wanted[key] !== before[key]);
    if (changed.length === 0) return;
    await this.#drain();
    await this.#mutex(async () => {
      const overridesBefore = this.#overrides;
      this.#overrides = { ...overridesBefore, ...wanted };
      const controls = this.#port?.port;
      try {
        if (!controls) return;
        if (changed.join() === "baud") return await controls.update({ baudRate: this.settings.baud });
        // `serialport` can change nothing else on an open port.
        await this.#stopLoop();
        await this.#startLoop();
        if (!this.#port) throw new Problem(this.state.message);
      } catch (error) {
        this.#overrides = overridesBefore;
        throw new Problem(`The port refused the settings. ${messageOf(error)}`);
      }
    });
  }

  /** Sets the modem lines step by step. The timing is done here, so that network delay does not affect it. */
  async drive(steps: LineStep[], signal: AbortSignal): Promise<void> {
    await this.#drain();
    for (const { hold_ms, ...step } of steps) {
      const lines = { ...this.#lines, ...step } as Lines;
      if (JSON.stringify(lines) !== JSON.stringify(this.#lines)) {
        if (!this.#port) throw new Problem(`The lines cannot be set now. ${this.state.message}`);
        await this.#port.port?.set({ dtr: lines.dtr, rts: lines.rts, brk: lines.break }).catch((error: unknown) => {
          throw new Problem(`The port's lines cannot be set (${messageOf(error)}). A pty has none.`);
        });
        this.#lines = lines;
      }
      if (hold_ms) await pause(hold_ms, signal);
    }
  }

  async status(): Promise<PortStatus> {
    const read = await this.#port?.port?.get().catch(ignorePortFault);
    const signals = read && { cts: read.cts, dsr: read.dsr, dcd: read.dcd };
    return { settings: this.settings, lines: this.#lines, signals };
  }

  /** A change of speed throws away what has not left the port. */
  async #drain(): Promise<void> {
    const controls = this.#undrained && this.#port?.port;
    this.#undrained = false;
    if (controls) await within(DRAIN_MS, controls.drain());
  }

  #startLoop(): Promise<void> {
    if (this.#loop) return Promise.resolve();
    const stop = new AbortController();
    return new Promise((tried) => {
      this.#loop = { stop, ended: this.#keepOpen(stop.signal, tried) };
    });
  }

  async #stopLoop(): Promise<void> {
    this.#loop?.stop.abort();
    await this.#loop?.ended;
    this.#loop = undefined;
  }

  async #keepOpen(signal: AbortSignal, tried: () => void): Promise<void> {
    let gone: PortState | undefined;
    for (this.retryQuickly(); !signal.aborted; ) {
      try {
        await this.#record(await this.#lock.open(this.name, this.#overrides), signal, tried);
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
    const closed = port.closed || new Promise((resolve) => port.once("close", resolve));
    const stopListening = onAbort(signal, () => port.destroy());
    port.on("error", () => port.destroy());
    const { dtr, rts } = this.#lines;
    this.#lines = { dtr, rts, break: false };
    if (!(dtr && rts)) await port.port?.set({ dtr, rts, brk: false }).catch(ignorePortFault);
    if (!port.destroyed) {
      this.#port = port;
      this.#setState({ state: "open", message: `The port is open, at ${this.settings.baud} baud.` });
      // The port is read even with no viewer, since an unread UART drops bytes silently.
      this.#unread?.close();
      port.on("data", (data: Buffer) => this.#append(data));
      onOpen();
    }
    await closed;
    this.#port = undefined;
    stopListening();
  }

  #append(data: Buffer): void {
    this.replay.append(data, Date.now());
    this.emit("change");
  }

  #setState({ state, message }: PortState): void {
    if (state === this.state.state && message === this.state.message) return;
    this.state = { state, message, offset: this.replay.end };
    this.emit("change");
  }
}
