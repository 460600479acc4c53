import type { Pattern } from "./pattern.ts";
import { TerminalText } from "./terminal-text.ts";

const LF = 0x0a;
const RECENT_TEXT_LENGTH = 300;
/** Stands before text whose start was cut off, so that `^` does not match there. */
const CUT = "\0";

export type Search = (regexp: RegExp, text: string) => RegExpExecArray | null;

/** Finds patterns in a port's output, each after the last. The output is decoded only when it is searched. */
export class OutputMatcher {
  readonly #windowBytes: number;
  readonly #search: Search;
  #position = 0;
  /** The offset of the next byte to be added. It is below `position` while output is being skipped. */
  #end = 0;
  /** The bytes from `position` on: those that `#terminal` has had, then the rest. */
  #decoded = Buffer.alloc(0);
  #pending: Buffer[] = [];
  #terminal = new TerminalText(0, false);
  #cut = false;

  /** A match of up to `windowBytes` is always found. `search` can put a limit on a pattern's time. */
  constructor(windowBytes: number, search: Search = (regexp, text) => regexp.exec(text)) {
    this.#windowBytes = windowBytes;
    this.#search = search;
  }

  /** The offset before which nothing can match any more. After a match, it is that match's end. */
  get position(): number {
    return this.#position;
  }

  get recentText(): string {
    return this.#terminal.text.slice(-RECENT_TEXT_LENGTH);
  }

  /** Of output that has not been searched, at least the last `keepBytes` are kept. */
  add(data: Buffer, keepBytes: number): void {
    const wanted = data.subarray(Math.max(0, this.#position - this.#end));
    this.#end += data.length;
    if (wanted.length > 0) this.#pending.push(wanted);
    if (this.#end - this.#position - this.#decoded.length < 2 * keepBytes) return;
    this.skipTo(this.#end - keepBytes);
    this.#cut = true;
  }

  /** Skips bytes that were lost. No match reaches across them. */
  addGap(bytes: number): void {
    this.#end += bytes;
    this.skipTo(this.#end);
  }

  /** Nothing before this offset will match, whether it has been added or is still to come. */
  skipTo(offset: number): void {
    if (offset <= this.#position) return;
    const chunks = [this.#decoded, ...this.#pending];
    let start = this.#position;
    this.#pending = chunks.flatMap((chunk) => {
      const skipped = Math.max(0, offset - start);
      start += chunk.length;
      return skipped < chunk.length ? [chunk.subarray(skipped)] : [];
    });
    [this.#position, this.#decoded, this.#cut] = [offset, Buffer.alloc(0), false];
    this.#terminal = new TerminalText(offset, false);
  }

  /** Uses up the output to the end of the match, if there is one. */
  take({ regexp, raw }: Pattern): RegExpExecArray | null {
    if (raw !== this.#terminal.raw) {
      this.#terminal = new TerminalText(this.#position, raw);
      this.#terminal.write(this.#decoded);
    }
    do {
      if (this.#decoded.length <= 2 * this.#windowBytes) this.#decodeMore();
      const prefix = this.#cut ? CUT : "";
      regexp.lastIndex = prefix.length;
      const match = this.#search(regexp, prefix + this.#terminal.text);
      if (match) {
        this.#advance(this.#terminal.offsetAfter(match.index + match[0].length - prefix.length), false);
        return match;
      }
      if (this.#decoded.length > 2 * this.#windowBytes)
        this.#advance(this.#position + this.#decoded.length - this.#windowBytes, true);
    } while (this.#pending.length > 0);
    return null;
  }

  /** A backlog is decoded a window at a time. Each ends with a line if it can, so that `$` cannot match mid-line. */
  #decodeMore(): void {
    let [count, bytes] = [0, 0];
    while (count < this.#pending.length && bytes <= this.#windowBytes) bytes += this.#pending[count++]?.length ?? 0;
    if (count === 0) return;
    const chunks = this.#pending.splice(0, count);
    let piece = count === 1 ? (chunks[0] as Buffer) : Buffer.concat(chunks);
    if (bytes > this.#windowBytes) {
      const length = piece.subarray(0, this.#windowBytes).lastIndexOf(LF) + 1 || this.#windowBytes;
      this.#pending.unshift(piece.subarray(length));
      piece = piece.subarray(0, length);
    }
    this.#terminal.write(piece);
    this.#decoded = Buffer.concat([this.#decoded, piece]);
  }

  #advance(offset: number, cut: boolean): void {
    if (offset <= this.#position) return;
    this.#decoded = this.#decoded.subarray(offset - this.#position);
    this.#terminal.discardTo(offset);
    [this.#position, this.#cut] = [offset, cut];
  }
}
