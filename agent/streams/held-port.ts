import { readlinkSync, realpathSync } from "node:fs";
import { pause } from "../../system/async.ts";
import { ignoring, isAbortOf, isLibraryError, isProblem } from "../../system/bugs.ts";
import type { Uart } from "../config/schema.ts";
import type { PortOfPart } from "../devices/device-lock.ts";
import { levelsOf, settingsOf } from "../devices/port-controls.ts";
import { Tty } from "../devices/tty.ts";
import { entriesOf, ifReachable, processIds } from "../process/try-read.ts";

/** A port that has just gone, or that an action may bring up, is looked for often, to catch its first output. */
export const FAST_RETRY = { everyMs: 50, forMs: 15_000 };
/** A port that has gone must be closed quickly, or it would come back under another name. */
const CHECK_MS = 10;
const SLOW_MS = 500;
/** A board with native USB takes these rates as a request to enter its bootloader: Teensy's, and everyone else's. */
const BOOTLOADER_RATES = [134, 1200];

/** A port can go, or be refused, at any moment. The recorder reports that when it takes the port back. */
const ignorePortFault = ignoring(isLibraryError, isProblem);

export function asksForBootloader({ part }: PortOfPart, baud: number | undefined): boolean {
  return part.usb?.kind === "acm" && BOOTLOADER_RATES.includes(baud ?? 0);
}

function isOpenInAnyProcess(path: string): boolean {
  const real = realpathSync(path);
  const leadsThere = (link: string): boolean => ifReachable(() => readlinkSync(link)) === real;
  return processIds().some((pid) =>
    entriesOf(`/proc/${pid}/fd`).some(({ name }) => leadsThere(`/proc/${pid}/fd/${name}`)),
  );
}

export interface HeldPortOptions {
  /** Where the port is now, from a new scan. Rejects with a Problem while it is missing. */
  find(): Promise<PortOfPart>;
  /** The console's changes to the config's settings. */
  overrides: Uart;
}

/**
 * Keeps a port open, unlocked and unread while a program has it, so that the kernel buffers whatever the program does
 * not read. A port that appears or returns meanwhile is held too.
 */
export class HeldPort {
  readonly #options: HeldPortOptions;
  readonly #stop = new AbortController();
  readonly #ended: Promise<Tty | undefined>;
  #seenAt = performance.now();

  /** `open` is the port as the recorder had it, if it was there. */
  constructor(open: { tty: Tty; where: PortOfPart } | undefined, options: HeldPortOptions) {
    this.#options = options;
    this.#ended = this.#follow(open);
  }

  /** Stops following the port, and hands over its descriptor, if it has one. */
  take(): Promise<Tty | undefined> {
    this.#stop.abort();
    return this.#ended;
  }

  async #follow(first: { tty: Tty; where: PortOfPart } | undefined): Promise<Tty | undefined> {
    const { signal } = this.#stop;
    let held = first;
    while (!signal.aborted) {
      if (!held) held = await this.#open().catch(ignorePortFault);
      else if (await this.#mustClose(held.tty, held.where)) {
        await held.tty.close().catch(ignorePortFault);
        await this.#untilGone(held.where);
        held = undefined;
      }
      if (held) this.#seenAt = performance.now();
      await this.#pause(held ? CHECK_MS : this.#searchMs);
    }
    return held?.tty;
  }

  /** An Arduino enters its bootloader when its port is closed at 1200 baud, so that close must be the last. */
  async #mustClose(tty: Tty, where: PortOfPart): Promise<boolean> {
    const mode = tty.isAt(where.port.path as string) && (await tty.mode().catch(ignorePortFault));
    return !mode || asksForBootloader(where, mode.baud);
  }

  async #untilGone({ part, port }: PortOfPart): Promise<void> {
    while (part.usb && !this.#stop.signal.aborted) {
      const now = await this.#options.find().catch(ignorePortFault);
      if (!now || now.port.path !== port.path || now.part.usb?.address !== part.usb.address) return;
      await this.#pause(this.#searchMs);
    }
  }

  async #open(): Promise<{ tty: Tty; where: PortOfPart } | undefined> {
    const where = await this.#options.find();
    const { path, uart } = where.port;
    // Opening raises DTR and RTS, which would upset a tool that is already driving them.
    if (!path || isOpenInAnyProcess(path)) return void (await this.#pause(SLOW_MS));
    const tty = await Tty.open(path);
    try {
      if (!(await tty.mode()).echoes) return { tty, where };
      await tty.configure(settingsOf({ ...uart, ...this.#options.overrides }));
      const levels = levelsOf(uart);
      if (!(levels.dtr && levels.rts) && (await tty.lines())) await tty.setLines(levels);
      return { tty, where };
    } catch (error) {
      await tty.close();
      await this.#pause(SLOW_MS);
      throw error;
    }
  }

  get #searchMs(): number {
    return performance.now() - this.#seenAt < FAST_RETRY.forMs ? FAST_RETRY.everyMs : SLOW_MS;
  }

  #pause(ms: number): Promise<void> {
    return pause(ms, this.#stop.signal).catch(ignoring(isAbortOf(this.#stop.signal)));
  }
}
