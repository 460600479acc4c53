import { isDeepStrictEqual } from "node:util";
import { messageOf, Problem } from "../../schemas/errors.ts";
import type { LineStep, Lines, PortStatus } from "../../schemas/protocol/stream.ts";
import { RESET_PULSE } from "../../schemas/protocol/stream-constants.ts";
import { at, never, pause, within } from "../../system/async.ts";
import { ignoring, isLibraryError, isProblem } from "../../system/bugs.ts";
import type { PortOfPart } from "../devices/device-lock.ts";
import { levelsOf, type PortStream } from "../devices/port-controls.ts";
import type { Tty } from "../devices/tty.ts";

/** Flow control may hold output back for ever, and a reset may be what would free it. */
const DRAIN_MS = 5000;
/** Opening its port resets an Arduino, whose bootloader then takes all input for up to this long. */
const BOOTLOADER_MS = 2000;
/** Output this soon after the opening may be from before the reset, out of the adapter's buffer. */
const STALE_OUTPUT_MS = 250;
/** How long a chip may take to leave reset and read its boot pins. */
const BOOT_PINS_MS = 50;

/** A port can go at any moment. */
const ignorePortFault = ignoring(isLibraryError, isProblem);

/** One opening of a port: its input and its modem lines. The lines start at the config's levels every time. */
export class OpenPort {
  readonly stream: PortStream;
  readonly where: PortOfPart;
  lines: Lines;
  /** Resolves when input may be sent, or the port has closed. */
  readonly settled: Promise<void>;
  #settle = (): void => {};
  #undrained = false;

  constructor(stream: PortStream, where: PortOfPart) {
    this.stream = stream;
    this.where = where;
    this.lines = { ...levelsOf(where.port.uart), break: false };
    this.settled = new Promise((resolve) => {
      this.#settle = resolve;
    });
    this.#waitAfterOpening();
  }

  /** Rejects if the port closes before it has taken everything. */
  async write(data: Buffer): Promise<void> {
    const delay = this.where.port.uart.char_delay;
    this.#undrained = true;
    const step = delay ? 1 : data.length;
    for (let sent = 0; sent < data.length; sent += step) {
      if (!(await this.#writePiece(data.subarray(sent, sent + step))))
        throw new Problem(`The port went away while ${data.length} bytes were being written to it.`);
      if (delay) await this.drained().then(() => pause(delay, never()));
    }
  }

  /** Resolves once all that was written has left the port, however long flow control holds it back. */
  async drained(): Promise<void> {
    await this.stream.controls?.drain().catch(ignorePortFault);
  }

  /** A change of settings or lines must follow the input that came before it. */
  async drainBriefly(): Promise<void> {
    if (!this.#undrained) return;
    this.#undrained = false;
    await within(DRAIN_MS, this.drained());
  }

  /** Sets the modem lines step by step. The timing is done here, so that network delay does not affect it. */
  async drive(steps: LineStep[], signal: AbortSignal): Promise<void> {
    await this.drainBriefly();
    for (const { hold_ms, ...step } of steps) {
      await this.#setLines({ ...this.lines, ...step } as Lines);
      if (hold_ms) await pause(hold_ms, signal);
    }
    if (!isDeepStrictEqual(steps, RESET_PULSE)) return;
    // The reset leaves DTR low, and firmware that waits for a terminal would say nothing.
    await pause(BOOT_PINS_MS, signal);
    // The reset may have taken the port away. It then comes back with these levels.
    await this.#setLines({ ...this.lines, ...levelsOf(this.where.port.uart) }).catch(ignoring(isProblem));
  }

  async signals(): Promise<PortStatus["signals"]> {
    const read = await this.stream.controls?.signals().catch(ignorePortFault);
    return read && { cts: read.cts, dsr: read.dsr, dcd: read.dcd };
  }

  /** An unlocked descriptor that outlasts the stream, where there can be one. `hangUp` drops the lines as a close would. */
  async keepOpen(hangUp: boolean): Promise<Tty | undefined> {
    const { controls } = this.stream;
    // A tool that opens a terminal server's pty would not raise the lines again.
    const levels = hangUp && controls?.hasLines && !this.where.port.url ? { dtr: false, rts: false } : {};
    await this.#setLines({ ...this.lines, ...levels, break: false }).catch(ignoring(isProblem));
    if (this.stream.destroyed) return undefined;
    const tty = controls?.keepOpen?.();
    tty?.unlock();
    return tty;
  }

  /** By default only a port that can reset its board waits, and only until the board speaks: bootloaders are silent. */
  #waitAfterOpening(): void {
    const { stream, where } = this;
    const { open_wait } = where.port.uart;
    const mayReset = stream.controls?.hasLines && ["serial", "acm"].includes(where.part.usb?.kind ?? "");
    const raisedAt = stream.controls?.raisedAt ?? performance.now();
    const until = raisedAt + (open_wait ?? (mayReset ? BOOTLOADER_MS : 0));
    if (until <= performance.now()) this.#settle();
    const cancelTimer = at(until, this.#settle);
    const onOutput = (): void => {
      if (open_wait === undefined && performance.now() > raisedAt + STALE_OUTPUT_MS) this.#settle();
    };
    stream.on("data", onOutput).once("close", this.#settle);
    void this.settled.then(() => {
      cancelTimer();
      stream.off("data", onOutput);
    });
  }

  #writePiece(data: Buffer): Promise<boolean> {
    const { stream } = this;
    return new Promise((resolve) => {
      const onClose = (): void => resolve(false);
      stream.once("close", onClose).write(data, (error) => {
        stream.off("close", onClose);
        resolve(!error);
      });
    });
  }

  async #setLines({ dtr, rts, break: breaking }: Lines): Promise<void> {
    const { controls } = this.stream;
    if (dtr !== this.lines.dtr || rts !== this.lines.rts) {
      if (controls?.hasLines === false) throw new Problem("The port's lines cannot be set: it has none, like a pty.");
      await controls?.setLines({ dtr, rts }).catch((error: unknown) => {
        throw new Problem(`The port's lines cannot be set (${messageOf(error)}). Check the adapter and its cable.`);
      });
      this.lines = { ...this.lines, dtr, rts };
      // Whoever resets the board by hand may mean to talk to its bootloader.
      this.#settle();
    }
    if (breaking === this.lines.break) return;
    await controls?.setBreak(breaking).catch((error: unknown) => {
      throw new Problem(`The port cannot send a break (${messageOf(error)}). Some CDC-ACM adapters have none.`);
    });
    this.lines = { ...this.lines, break: breaking };
  }
}
