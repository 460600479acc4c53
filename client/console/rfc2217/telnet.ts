export const IAC = 255;
export const [WILL, WONT, DO, DONT] = [251, 252, 253, 254] as const;
const [SE, SB] = [240, 250];
/** Far more than any of RFC 2217's commands. A longer one is dropped whole. */
export const LONGEST_SUBNEGOTIATION = 256;

export type TelnetEvent =
  | { type: "data"; data: Buffer }
  | { type: "option"; verb: number; option: number }
  /** The option's number, then its own bytes. */
  | { type: "subnegotiation"; body: Buffer };

/** Splits a Telnet stream into data and commands, however it is cut into chunks. It keeps a bounded state. */
export class TelnetParser {
  #escaped = false;
  #verb: number | undefined;
  #body: number[] | undefined;

  parse(chunk: Buffer): TelnetEvent[] {
    const events: TelnetEvent[] = [];
    const data = Buffer.allocUnsafe(chunk.length);
    let [start, end] = [0, 0];
    const flush = (): void => {
      if (end > start) events.push({ type: "data", data: data.subarray(start, end) });
      start = end;
    };
    for (const byte of chunk) {
      const meaning = this.#read(byte);
      if (meaning === "data") data[end++] = byte;
      else if (meaning) {
        flush();
        events.push(meaning);
      }
    }
    flush();
    return events;
  }

  #read(byte: number): TelnetEvent | "data" | undefined {
    const [verb, escaped, body] = [this.#verb, this.#escaped, this.#body];
    this.#verb = undefined;
    this.#escaped = verb === undefined && !escaped && byte === IAC;
    if (verb !== undefined) return { type: "option", verb, option: byte };
    if (this.#escaped) return undefined;
    if (!escaped || byte === IAC) {
      if (!body) return "data";
      if (body.length <= LONGEST_SUBNEGOTIATION) body.push(byte);
      return undefined;
    }
    this.#body = byte === SB ? [] : undefined;
    if (byte >= WILL) this.#verb = byte;
    const whole = byte === SE && body && body.length <= LONGEST_SUBNEGOTIATION;
    return whole ? { type: "subnegotiation", body: Buffer.from(body) } : undefined;
  }
}

export function escapeData(data: Buffer): Buffer {
  return data.includes(IAC) ? Buffer.from(data.toString("latin1").replaceAll("\xff", "\xff\xff"), "latin1") : data;
}

export function encode(event: TelnetEvent): Buffer {
  if (event.type === "data") return escapeData(event.data);
  if (event.type === "option") return Buffer.of(IAC, event.verb, event.option);
  return Buffer.concat([Buffer.of(IAC, SB), escapeData(event.body), Buffer.of(IAC, SE)]);
}
