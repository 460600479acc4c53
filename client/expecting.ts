import { StringDecoder } from "node:string_decoder";
import { limits } from "../schemas/limits.ts";

const PASSING_BYTES = 1024 * 1024;
/** How far back a match may start in output that has been searched. */
const SEARCHED_CHARACTERS = 64 * 1024;
const LAST_WORDS = 300;

/** The output that no pattern has matched yet. It is decoded only if someone looks. */
export class Unmatched {
  readonly #decoder = new StringDecoder();
  #chunks: Buffer[] = [];
  #bytes = 0;
  #text = "";

  /** `passing` is for output that another reader takes, and that may never be searched. Only its end is kept. */
  add(data: Buffer, passing: boolean): void {
    this.#chunks.push(data);
    this.#bytes += data.length;
    if (this.#bytes < 2 * (passing ? PASSING_BYTES : limits.consoleReplayBytes)) return;
    const kept = Buffer.concat(this.#chunks).subarray(-PASSING_BYTES);
    this.clear();
    this.add(kept, passing);
  }

  clear(): void {
    [this.#chunks, this.#bytes, this.#text] = [[], 0, ""];
  }

  /** Uses up the output to the end of the match, if there is one. */
  take(pattern: RegExp): RegExpExecArray | null {
    const text = this.#text + this.#decoder.write(Buffer.concat(this.#chunks));
    this.clear();
    const match = pattern.exec(text);
    this.#text = match ? text.slice(match.index + match[0].length) : text.slice(-SEARCHED_CHARACTERS);
    return match;
  }

  get lastWords(): string {
    return this.#text.slice(-LAST_WORDS);
  }
}

/** Text stands for itself. A pattern loses the flags that would make it remember its place. */
export function patternOf(wanted: string | RegExp): RegExp {
  return typeof wanted === "string"
    ? new RegExp(wanted.replace(/[^\w\s]/g, "\\$&"))
    : new RegExp(wanted.source, wanted.flags.replace(/[gy]/g, ""));
}
