import { StringDecoder } from "node:string_decoder";
import type { Output } from "../../client/index.ts";
import { escapeControls, roomToPrint } from "../terminal.ts";

const ESCAPE = "\x1b";
/** What a log may do on a terminal: lay out its lines, redraw the current one, and use colour. */
const HARMLESS = new RegExp(`([\\n\\r\\t\\b]|${ESCAPE}\\[[0-9;]{0,32}[mK])`);
const UNFINISHED_SEQUENCE = new RegExp(`${ESCAPE}(\\[[0-9;]{0,32})?$`);
const LONGEST_LINE = 64 * 1024;

function sanitize(text: string): string {
  return text
    .split(HARMLESS)
    .map((piece, index) => (index % 2 === 1 ? piece : escapeControls(piece)))
    .join("");
}

/** Copies one of a task's streams to stdout or stderr. A pipe or file gets the raw bytes, unless there is a prefix. */
class StreamPrinter {
  readonly #target: NodeJS.WriteStream;
  readonly #prefix: string;
  readonly #decoder = new StringDecoder();
  #held = "";
  #coloured = false;

  constructor(target: NodeJS.WriteStream, prefix: string) {
    this.#target = target;
    this.#prefix = prefix;
  }

  async write(data: Buffer): Promise<void> {
    const raw = !this.#target.isTTY && !this.#prefix;
    this.#target.write(raw ? data : this.#render(this.#complete(this.#decoder.write(data))));
    await roomToPrint();
  }

  end(): void {
    const rest = this.#render(this.#held + this.#decoder.end());
    this.#target.write(this.#coloured ? `${rest}${ESCAPE}[0m` : rest);
  }

  /** Holds back an unfinished escape sequence, or with a prefix an unfinished line. */
  #complete(more: string): string {
    const text = this.#held + more;
    let cut = this.#prefix ? text.lastIndexOf("\n") + 1 : (UNFINISHED_SEQUENCE.exec(text.slice(-40))?.[0].length ?? 0);
    if (!this.#prefix) cut = text.length - cut;
    if (text.length - cut > LONGEST_LINE) cut = text.length;
    this.#held = text.slice(cut);
    return text.slice(0, cut);
  }

  #render(text: string): string {
    if (text === "") return "";
    const safe = this.#target.isTTY ? sanitize(text) : text;
    this.#coloured ||= this.#target.isTTY === true && safe.includes(ESCAPE);
    if (!this.#prefix) return safe;
    const lines = safe.replace(/\r?\n$/, "").split(/\r?\n|\r/);
    return lines.map((line) => `${this.#prefix}${line}\n`).join("");
  }
}

export interface OutputPrinter {
  write(output: Output): Promise<void>;
  end(): void;
}

/** Prints a task's output. With `keepStdout` all of it goes to standard error, which leaves room for JSON. */
export function outputPrinter({ prefix = "", keepStdout = false } = {}): OutputPrinter {
  const printers = {
    stdout: new StreamPrinter(keepStdout ? process.stderr : process.stdout, prefix),
    stderr: new StreamPrinter(process.stderr, prefix),
    muster: new StreamPrinter(process.stderr, prefix),
  };
  return {
    write: ({ stream, data }) => printers[stream].write(data),
    end() {
      for (const printer of Object.values(printers)) printer.end();
    },
  };
}
