import { StringDecoder } from "node:string_decoder";

const [BEL, CAN, SUB, ESC] = ["\x07", "\x18", "\x1a", "\x1b"];
/** How far back in a line the cursor can be sure to reach. */
const EDITABLE_CELLS = 1024;
/** The cursor moves no further past the end of the text, which bounds the blanks that a movement adds. */
const LAST_COLUMN = 255;
/** Noise on the line can look like the start of a sequence, and must not hide all that follows. */
const LONGEST_SEQUENCE = 4096;

/** A character of the line being written, and the offset just past its last byte. */
interface Cell {
  character: string;
  end: number;
}

function isControl(character: string): boolean {
  return character < " " || (character >= "\x7f" && character <= "\x9f");
}

/**
 * Turns a port's bytes into the lines that a terminal shows one after another, however the bytes are split. Every line
 * ends with "\n", and one that is redrawn after a CR counts as a new line. Sequences are parsed as in ECMA-48.
 */
export class TerminalText {
  /** Whether the bytes are only decoded, and every control character is kept. */
  readonly raw: boolean;
  readonly #decoder = new StringDecoder();
  #decoding = false;
  #offset: number;
  /** The text that can no longer change, and for each of its code units the offset just past its last byte. */
  #settled = "";
  #settledEnds: number[] = [];
  #line: Cell[] = [];
  #cursor = 0;
  #discardedTo = 0;
  /** A CR has ended the line, so the next LF adds nothing. */
  #afterCarriageReturn = false;
  #state: "text" | "escape" | "csi" | "string" = "text";
  #sequence = "";

  /** `offset` is that of the first byte to be written. */
  constructor(offset: number, raw: boolean) {
    this.#offset = offset;
    this.raw = raw;
  }

  get text(): string {
    return this.#shownCells().reduce((text, { character }) => text + character, this.#settled);
  }

  write(data: Buffer): void {
    for (let index = 0; index < data.length; index++) {
      const byte = data[index] as number;
      this.#offset++;
      if (byte < 0x80) {
        if (this.#decoding) for (const character of this.#decoder.end()) this.#take(character);
        this.#take(String.fromCharCode(byte));
      } else for (const character of this.#decoder.write(data.subarray(index, index + 1))) this.#take(character);
      this.#decoding = byte >= 0x80;
    }
  }

  /** The offset just past the bytes that made the first `length` code units of `text`, or 0 for none. */
  offsetAfter(length: number): number {
    let end = this.#settledEnds[Math.min(length, this.#settled.length) - 1] ?? 0;
    let left = length - this.#settled.length;
    for (const cell of this.#shownCells()) {
      if (left <= 0) break;
      left -= cell.character.length;
      end = Math.max(end, cell.end);
    }
    return end;
  }

  /** Leaves out of `text` what the bytes before an offset made. */
  discardTo(offset: number): void {
    const firstKept = this.#settledEnds.findIndex((end) => end > offset);
    const count = firstKept < 0 ? this.#settled.length : firstKept;
    this.#settled = this.#settled.slice(count);
    this.#settledEnds.splice(0, count);
    this.#discardedTo = offset;
  }

  /** Blanks after the cursor are what "\b \b" leaves of an erased character. */
  #shownCells(): Cell[] {
    const length = Math.max(this.#cursor, this.#line.findLastIndex(({ character }) => character !== " ") + 1);
    const first = this.#line.findIndex(({ end }) => end > this.#discardedTo);
    return first < 0 ? [] : this.#line.slice(first, length);
  }

  #take(character: string): void {
    if (this.raw) this.#settle(character, this.#offset);
    else if (character === ESC) [this.#state, this.#sequence] = ["escape", ""];
    else if (isControl(character)) this.#control(character);
    else if (this.#state === "text") this.#print(character);
    else this.#continueSequence(character);
  }

  #control(character: string): void {
    const endsString = character === BEL && this.#state === "string";
    if (endsString || character === CAN || character === SUB || character === "\n") this.#state = "text";
    if (this.#state === "string") return;
    if (character === "\t") this.#print(character);
    else if (character === "\b") this.#moveTo(this.#cursor - 1);
    else if (character === "\r") this.#leaveLine();
    else if (character === "\n" || character === "\v" || character === "\f") {
      if (!this.#afterCarriageReturn) this.#endLine();
      this.#afterCarriageReturn = false;
    }
  }

  #continueSequence(character: string): void {
    const [state, before] = [this.#state, this.#sequence];
    if (state === "escape" && before === "" && "[]PX^_".includes(character)) {
      this.#state = character === "[" ? "csi" : "string";
    } else if (state === "string" || character < (state === "csi" ? "@" : "0")) {
      this.#sequence += character;
      if (this.#sequence.length > LONGEST_SEQUENCE) this.#state = "text";
    } else {
      this.#state = "text";
      if (state === "csi") this.#applySequence(character, before);
      else if (before === "" && "DEMc".includes(character)) this.#leaveLine();
    }
  }

  /** Of the control sequences, only those that move the cursor or edit its line change the text. */
  #applySequence(command: string, parameters: string): void {
    if (!/^[\d;]*$/.test(parameters)) return;
    const value = Number.parseInt(parameters, 10) || 0;
    const count = value || 1;
    if (command === "C") this.#moveTo(this.#cursor + count);
    else if (command === "D") this.#moveTo(this.#cursor - count);
    else if (command === "G" && count > 1) this.#moveTo(count - 1);
    else if (command === "P") this.#line.splice(this.#cursor, count);
    else if ("JK".includes(command) && value === 0) this.#line.splice(this.#cursor);
    else if ("ABEFGHJKdf".includes(command)) this.#leaveLine();
  }

  #moveTo(column: number): void {
    this.#cursor = Math.min(Math.max(column, 0), Math.max(this.#line.length, LAST_COLUMN));
  }

  #print(character: string): void {
    const end = this.#offset;
    while (this.#line.length < this.#cursor) this.#line.push({ character: " ", end });
    this.#line[this.#cursor++] = { character, end };
    this.#afterCarriageReturn = false;
    if (this.#cursor < 2 * EDITABLE_CELLS) return;
    this.#settleCells(this.#line.splice(0, EDITABLE_CELLS));
    this.#cursor -= EDITABLE_CELLS;
  }

  #leaveLine(): void {
    this.#afterCarriageReturn ||= this.#line.length > 0;
    if (this.#line.length > 0) this.#endLine();
    this.#cursor = 0;
  }

  #endLine(): void {
    this.#settleCells(this.#shownCells());
    this.#settle("\n", this.#offset);
    [this.#line, this.#cursor] = [[], 0];
  }

  /** An edit can make a cell newer than those after it, so each offset is raised to at least the one before. */
  #settleCells(cells: Cell[]): void {
    for (const { character, end } of cells) this.#settle(character, Math.max(end, this.#settledEnds.at(-1) ?? 0));
  }

  #settle(character: string, end: number): void {
    if (end <= this.#discardedTo) return;
    this.#settled += character;
    for (let unit = 0; unit < character.length; unit++) this.#settledEnds.push(end);
  }
}
