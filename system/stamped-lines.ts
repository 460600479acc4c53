/** The format of a console's log: its output as it came, with the time before each line. */
export class StampedLines {
  #midLine: boolean;

  constructor(midLine = false) {
    this.#midLine = midLine;
  }

  output(data: Buffer, at: Date): Buffer {
    if (data.length === 0) return data;
    const stamp = `[${at.toJSON()}] `;
    // Latin-1 keeps every byte as it is.
    const text = data.toString("latin1");
    const stamped = `${this.#midLine ? "" : stamp}${text.slice(0, -1).replaceAll("\n", `\n${stamp}`)}${text.at(-1)}`;
    this.#midLine = !text.endsWith("\n");
    return Buffer.from(stamped, "latin1");
  }

  /** Muster's own remarks get lines of their own. */
  remark(text: string): Buffer {
    return this.output(Buffer.from(`${this.#midLine ? "\n" : ""}--- muster: ${text}\n`), new Date());
  }
}
