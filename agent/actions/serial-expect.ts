import type { Duplex } from "node:stream";
import { createContext, Script } from "node:vm";
import { OutputMatcher } from "../../client/console/output-matcher.ts";
import { patternOf } from "../../client/console/pattern.ts";
import { Problem } from "../../schemas/errors.ts";
import { Sleeper, unlessAborted } from "../../system/async.ts";
import { Failure } from "./verdict.ts";

/** A match must lie within this many bytes. */
const WINDOW = 8192;
/** What is kept of output that arrives while nothing is expected, as when flow control holds a send back. */
const BACKLOG = 1024 * 1024;
/** A task's pattern may backtrack without end. One match may block the agent for this long. */
const MATCH_MS = 200;
/** All matches together may take this long, plus a quarter of the elapsed time. */
const MATCHING_MS = 1000;

let vm: { script: Script; context: object } | undefined;

/** Only `vm` can interrupt a regular expression. Each call starts a thread for the timeout. */
function interruptibly<T>(work: () => T): T {
  vm ??= { script: new Script("work()"), context: createContext() };
  return vm.script.runInContext(Object.assign(vm.context, { work }), { timeout: MATCH_MS });
}

export class PortClosed extends Problem {
  override name = "PortClosed";
}

/** Sends text to an open port, and waits for patterns in its output. */
export class SerialExpect {
  readonly #port: Duplex;
  readonly #closed: Promise<unknown>;
  readonly #openedAt = performance.now();
  readonly #matcher = new OutputMatcher(WINDOW, (pattern, text) => this.#search(pattern, text));
  #matchingMs = 0;
  readonly #moreOutput = new Sleeper();

  constructor(port: Duplex, onOutput: (data: Buffer) => void) {
    this.#port = port;
    this.#closed = new Promise((resolve) => port.once("close", resolve));
    port.on("error", () => port.destroy()).on("close", this.#moreOutput.wake);
    port.on("data", (data: Buffer) => {
      onOutput(data);
      this.#matcher.add(data, BACKLOG);
      this.#moreOutput.wake();
    });
  }

  /** How many bytes of the port's output lie before the end of the last match. */
  get matchedBytes(): number {
    return this.#matcher.position;
  }

  /** Resolves once the bytes have left the port, since closing it would discard them. */
  async send(text: string, signal: AbortSignal): Promise<void> {
    const port: Duplex & { drain?(done: () => void): void } = this.#port;
    const sent = new Promise<Error | null | undefined>((resolve) =>
      port.write(text, (error) => (error || !port.drain ? resolve(error) : port.drain(() => resolve(null)))),
    );
    const failure = await unlessAborted(Promise.race([sent, this.#closed.then(() => true)]), signal);
    if (failure) throw new PortClosed("The serial port went away before all was sent. Check the device's cable.");
  }

  /** Searches what a terminal would show, from the end of the last match. */
  async expect(wanted: RegExp, signal: AbortSignal): Promise<RegExpExecArray> {
    const pattern = patternOf(wanted);
    for (;;) {
      const match = this.#matcher.take(pattern);
      if (match) return match;
      if (this.#port.destroyed) throw new PortClosed("The serial port went away. Check the device's cable.");
      await unlessAborted(this.#moreOutput.sleep(), signal);
    }
  }

  async close(): Promise<void> {
    this.#port.destroy();
    await this.#closed;
  }

  /** Only the pattern's own time counts against it, so neither much output nor a busy host fails a simple one. */
  #search(pattern: RegExp, text: string): RegExpExecArray | null {
    const { lastIndex } = pattern;
    const timed = (): RegExpExecArray | null => {
      const start = performance.now();
      pattern.lastIndex = lastIndex;
      const match = pattern.exec(text);
      this.#matchingMs += performance.now() - start;
      return match;
    };
    while (this.#matchingMs <= MATCHING_MS + (performance.now() - this.#openedAt) / 4) {
      const before = process.cpuUsage();
      try {
        return interruptibly(timed);
      } catch (error) {
        if ((error as NodeJS.ErrnoException).code !== "ERR_SCRIPT_EXECUTION_TIMEOUT") throw error;
        // If the process hardly ran in that time, the pattern gets another try.
        if (process.cpuUsage(before).user / 1000 > MATCH_MS / 4) break;
        this.#matchingMs += MATCH_MS;
      }
    }
    throw new Failure("action", "The pattern takes too long to match. Simplify it: start it with no .* or .+", 1);
  }
}
