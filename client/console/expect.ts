import { Problem } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import type { Mark } from "../../schemas/protocol/stream.ts";
import { OutputMatcher } from "./output-matcher.ts";
import { type Pattern, patternOf } from "./pattern.ts";

const WINDOW_BYTES = 64 * 1024;
/** How much output is kept while another reader consumes the stream, since it may never be searched. */
const SHARED_OUTPUT_BYTES = 1024 * 1024;
/** How long past its timeout a wait allows for the mark, so that a short wait still searches the output so far. */
const MARK_GRACE_MS = 2000;

interface Wait {
  id: number;
  pattern: Pattern;
  /** Nothing is searched until the host has said where to begin. */
  mark?: Mark;
  overdue: boolean;
  resolve(match: RegExpExecArray): void;
  reject(error: Error): void;
  timeOut(): void;
}

/**
 * A console's `expect`. Each wait first asks the host for the mark: the offset at which the last action began. So it
 * never matches older output, whoever ran that action and however much of that output is still on its way.
 */
export class Expecter {
  readonly #matcher = new OutputMatcher(WINDOW_BYTES);
  readonly #askForMark: (id: number) => void;
  #wait: Wait | undefined;
  #waits = 0;

  /** The answer to `askForMark` must be passed to `takeMark`. It does nothing while there is no connection. */
  constructor(askForMark: (id: number) => void) {
    this.#askForMark = askForMark;
  }

  get waiting(): boolean {
    return this.#wait !== undefined;
  }

  expect(wanted: string | RegExp, timeoutMs: number): Promise<RegExpExecArray> {
    const pattern = patternOf(wanted);
    let timer: NodeJS.Timeout | undefined;
    return new Promise<RegExpExecArray>((resolve, reject) => {
      const timeOut = (): void => {
        const name = typeof wanted === "string" ? JSON.stringify(wanted) : wanted;
        this.fail(new Problem(`${name} did not appear within ${timeoutMs} ms. ${this.#explain(wait.mark)}`));
      };
      const wait: Wait = { id: ++this.#waits, pattern, overdue: false, resolve, reject, timeOut };
      const late = (): void => {
        wait.overdue = true;
        if (wait.mark) timeOut();
        else timer = setTimeout(timeOut, MARK_GRACE_MS);
      };
      if (timeoutMs !== Infinity) timer = setTimeout(late, timeoutMs);
      this.#wait = wait;
      this.#askForMark(wait.id);
    }).finally(() => clearTimeout(timer));
  }

  /** Repeats a request for the mark that was lost with the last connection. */
  reconnected(): void {
    if (this.#wait && !this.#wait.mark) this.#askForMark(this.#wait.id);
  }

  takeMark(id: number, mark: Mark): void {
    const wait = this.#wait;
    if (wait?.id !== id) return;
    wait.mark = mark;
    this.#matcher.skipTo(mark.offset);
    this.#search();
    if (this.#wait === wait && wait.overdue) wait.timeOut();
  }

  add(data: Buffer, hasOtherReader: boolean): void {
    this.#matcher.add(data, hasOtherReader && !this.#wait ? SHARED_OUTPUT_BYTES : limits.consoleReplayBytes);
    this.#search();
  }

  addGap(bytes: number): void {
    this.#matcher.addGap(bytes);
  }

  skipTo(offset: number): void {
    this.#matcher.skipTo(offset);
  }

  fail(error: Error): void {
    this.#wait?.reject(error);
    this.#wait = undefined;
  }

  #search(): void {
    const match = this.#wait?.mark && this.#matcher.take(this.#wait.pattern);
    if (!match) return;
    this.#wait?.resolve(match);
    this.#wait = undefined;
  }

  #explain(mark: Mark | undefined): string {
    if (!mark) return "The host did not answer, so nothing was searched. Check the connection to it.";
    const since = mark.action ? ` since the action ${mark.action} began` : "";
    const missed = mark.took_port ? " That action had the port, and may have read some of it." : "";
    return `The last output${since} was ${JSON.stringify(this.#matcher.recentText)}.${missed}`;
  }
}
