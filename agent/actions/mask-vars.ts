import type { Vars } from "../config/device-values.ts";

/** A shorter value, such as an outlet's number or `root`, would be found all over ordinary output. */
const SHORTEST = 6;

/** Puts `{vars.NAME}` in the place of each var's value in a stream of output, however that is cut into chunks. */
export class VarMask {
  /** Values are held as latin1 text of their bytes, so that any output passes unchanged. Longest first. */
  readonly #names: Map<string, string>;
  readonly #pattern: RegExp;
  readonly #write: (data: Buffer) => void;
  #held = "";
  #ended = false;

  constructor(vars: Vars, write: (data: Buffer) => void) {
    const masked = Object.entries(vars)
      .filter(([, value]) => value.length >= SHORTEST)
      .map(([name, value]): [string, string] => [Buffer.from(value).toString("latin1"), name]);
    this.#names = new Map(masked.sort(([one], [other]) => other.length - one.length));
    const escaped = [...this.#names.keys()].map((value) => value.replace(/[\\^$.*+?()[{|]/g, "\\$&"));
    this.#pattern = new RegExp(escaped.join("|"), "g");
    this.#write = write;
  }

  write(data: Buffer): void {
    if (this.#names.size === 0) this.#write(data);
    else this.#mask(data);
  }

  #mask(data: Buffer): void {
    const text = this.#held + data.toString("latin1");
    let [output, done] = ["", 0];
    let heldFrom = this.#unfinishedFrom(text, 0);
    for (const { 0: value, index } of text.matchAll(this.#pattern)) {
      if (index >= heldFrom) break;
      output += `${text.slice(done, index)}{vars.${this.#names.get(value)}}`;
      done = index + value.length;
      if (done > heldFrom) heldFrom = this.#unfinishedFrom(text, done);
    }
    output += text.slice(done, heldFrom);
    this.#held = text.slice(heldFrom);
    if (output) this.#write(Buffer.from(output, "latin1"));
  }

  /** Writes what was held back. Later output, from a helper that the program has left running, is not held back. */
  end(): void {
    this.#ended = true;
    if (this.#held) this.write(Buffer.alloc(0));
  }

  /** Where the end of the text could be the start of a value. */
  #unfinishedFrom(text: string, from: number): number {
    const values = this.#ended ? [] : [...this.#names.keys()];
    for (let start = Math.max(from, text.length - (values[0]?.length ?? 0)); start < text.length; start++) {
      const rest = text.slice(start);
      if (values.some((value) => value.length > rest.length && value.startsWith(rest))) return start;
    }
    return text.length;
  }
}
