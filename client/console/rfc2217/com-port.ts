import type { Socket } from "node:net";
import { messageOf, Problem } from "../../../schemas/errors.ts";
import { limits } from "../../../schemas/limits.ts";
import type { LineStep, Lines, PortStatus, SerialSettings } from "../../../schemas/protocol/stream.ts";
import { within } from "../../../system/async.ts";
import type { SerialConsole } from "../serial-console.ts";
import { type LineChange, sequenceOf } from "./line-sequence.ts";
import { DO, DONT, encode, escapeData, type TelnetEvent, TelnetParser, WILL, WONT } from "./telnet.ts";

const [BINARY, SUPPRESS_GO_AHEAD, COM_PORT] = [0, 3, 44];
const [SIGNATURE, BAUD, DATA_SIZE, PARITY, STOP_SIZE, CONTROL] = [0, 1, 2, 3, 4, 5];
const [MODEM_STATE, SUSPEND, RESUME, LINE_MASK, MODEM_MASK, PURGE] = [7, 8, 9, 10, 11, 12];
/** A reply's number is its command's plus this. */
const REPLY = 100;

/** Each setting's values, by their codes. Zero asks for the current one. */
const FRAMING: Record<number, { key: keyof SerialSettings; values: unknown[] }> = {
  [DATA_SIZE]: { key: "data_bits", values: [...Array(5), 5, 6, 7, 8] },
  [PARITY]: { key: "parity", values: [undefined, "none", "odd", "even"] },
  [STOP_SIZE]: { key: "stop_bits", values: [undefined, 1, 2] },
  [CONTROL]: { key: "flow_control", values: [undefined, "none", "xonxoff", "rtscts"] },
};
/** From this code of CONTROL on, each line has three: ask, on, off. Inbound flow control follows them. */
const FIRST_LINE_CODE = 4;
const LINES = ["break", "dtr", "rts"] as const;
const ASK_INBOUND_FLOW = 13;
const SIGNAL_BITS = { cts: 0x10, dsr: 0x20, dcd: 0x80 };

/** Changes of the lines are gathered until they pause for `quietMs`, or have gone on for `longestMs`. */
const GATHER = { quietMs: 300, longestMs: 2000 };
const SIGNALS_EVERY_MS = 500;
/** Well above what the board's output can leave unread, so a client that only writes is not held up by that. */
const MAX_UNREAD_BYTES = 4 * limits.streamWindowBytes;
/** So much is read from a client ahead of the console, which lets it negotiate while the console opens. */
const READ_AHEAD_BYTES = 4096;
/** pyserial waits 3 s for each reply, and on a slow link a console takes longer than that to open. */
const EARLY_REPLY_MS = 2000;

function encodeBaud(baud: unknown): Buffer {
  const bytes = Buffer.alloc(4);
  bytes.writeUInt32BE(baud as number);
  return bytes;
}

/** Serves a console to one client as an RFC 2217 port. */
export class ComPort {
  readonly #tcp: Socket;
  readonly #serial: SerialConsole;
  readonly #onFault: (message: string) => void;
  readonly #parser = new TelnetParser();
  /** The WILL and DO messages that have been sent, each with its option. */
  readonly #agreed = new Set<string>();
  /** Those of them that this side sent unprompted, until the client has answered. */
  readonly #asked = new Set<string>();
  #changes: LineChange[] = [];
  #gathering: NodeJS.Timeout | undefined;
  #polling: NodeJS.Timeout | undefined;
  #modemState: number | undefined;
  #modemMask = 0xff;
  #suspended = false;
  #unsentBytes = 0;
  #hostHasAnswered = false;

  constructor(tcp: Socket, serial: SerialConsole, onFault: (message: string) => void) {
    this.#tcp = tcp;
    this.#serial = serial;
    this.#onFault = onFault;
    for (const verb of [DO, WILL]) this.#negotiate(verb, BINARY);
    for (const key of this.#agreed) this.#asked.add(key);
    tcp.on("data", (chunk: Buffer) => {
      for (const event of this.#parser.parse(chunk)) this.#handle(event);
      this.#unsentBytes += chunk.length;
      this.#applyBackpressure();
      if (serial.writableEnded) return;
      serial.write("", () => {
        this.#unsentBytes -= chunk.length;
        this.#applyBackpressure();
      });
    });
    serial.on("data", (data: Buffer) => !tcp.writable || tcp.write(escapeData(data)) || serial.pause());
    tcp.on("drain", () => {
      if (!this.#suspended) serial.resume();
      this.#applyBackpressure();
    });
  }

  /** Sends the line changes that are still gathered, since a client often resets the board just before it leaves. */
  finish(): void {
    clearTimeout(this.#polling);
    this.#sendChanges(false);
  }

  /** Reads no more from the client until what it has sent is on its way, nor while it leaves its replies unread. */
  #applyBackpressure(): void {
    if (this.#unsentBytes > READ_AHEAD_BYTES || this.#tcp.writableLength > MAX_UNREAD_BYTES) this.#tcp.pause();
    else this.#tcp.resume();
  }

  #handle(event: TelnetEvent): void {
    if (event.type === "option") this.#negotiate(event.verb, event.option);
    else if (event.type === "data") {
      this.#sendChanges(true);
      this.#serial.write(event.data);
    } else if (event.body[0] === COM_PORT && event.body.length >= 2) {
      this.#command(event.body[1] as number, event.body.subarray(2)).catch((error: unknown) => this.#fault(error));
    }
  }

  /** Only a change is answered, or two parties would confirm each other for ever. */
  #negotiate(verb: number, option: number): void {
    const [yes, no] = verb === DO || verb === DONT ? [WILL, WONT] : [DO, DONT];
    const key = `${yes} ${option}`;
    const say = (answer: number): void => void this.#tcp.write(encode({ type: "option", verb: answer, option }));
    const isAnswer = this.#asked.delete(key);
    if (verb === DONT || verb === WONT) {
      if (this.#agreed.delete(key) && !isAnswer) say(no);
    } else if (![BINARY, SUPPRESS_GO_AHEAD, COM_PORT].includes(option)) say(no);
    else if (!this.#agreed.has(key)) {
      this.#agreed.add(key);
      say(yes);
      if (option === COM_PORT) this.#polling ??= setTimeout(() => this.#poll(), 0);
    }
  }

  async #command(command: number, value: Buffer): Promise<void> {
    const code = value[0] ?? 0;
    const line = command === CONTROL ? LINES[Math.floor((code - FIRST_LINE_CODE) / 3)] : undefined;
    const position = (code - FIRST_LINE_CODE) % 3;
    if (line && position > 0) return this.#gather(line, position === 1, value);
    this.#sendChanges(true);
    const framing = FRAMING[command];
    if (line) {
      this.#reply(command, Buffer.of(code + ((await this.#serial.status()).lines[line] ? 1 : 2)));
    } else if (framing) {
      const base = command === CONTROL && code >= ASK_INBOUND_FLOW ? ASK_INBOUND_FLOW : 0;
      const codeOf = (setting: unknown): Buffer => Buffer.of(base + framing.values.indexOf(setting));
      await this.#set(command, framing.key, framing.values[code - base], codeOf);
    } else if (command === BAUD && value.length === 4) {
      await this.#set(command, "baud", value.readUInt32BE() || undefined, encodeBaud);
    } else await this.#otherCommand(command, value);
  }

  async #otherCommand(command: number, value: Buffer): Promise<void> {
    if (command === SIGNATURE && value.length === 0) this.#reply(command, Buffer.from("Muster"));
    if (command === MODEM_STATE) this.#sendSignals(await this.#serial.status(), true);
    if (command === MODEM_MASK) this.#modemMask = value[0] ?? 0;
    if (command === SUSPEND || command === RESUME) {
      this.#suspended = command === SUSPEND;
      if (this.#suspended) this.#serial.pause();
      else this.#serial.resume();
    }
    // Output from before a purge arrives ahead of the reply, and the client throws it away itself.
    if (command === PURGE) await this.#serial.status();
    if ([LINE_MASK, MODEM_MASK, PURGE].includes(command)) this.#reply(command, value);
  }

  /**
   * Replies with the value in force, from which a client sees that its own was refused. If the console is slow to open,
   * the reply goes ahead of the host's, and a refusal ends the connection. A purge is never answered early, so
   * pyserial's `open`, which ends with one, returns only once the host has made every change.
   */
  async #set(
    command: number,
    key: keyof SerialSettings,
    value: unknown,
    encodeValue: (value: unknown) => Buffer,
  ): Promise<void> {
    const change = this.#serial.configure(value === undefined ? {} : { [key]: value });
    const early = value !== undefined && !this.#hostHasAnswered && !(await within(EARLY_REPLY_MS, change));
    if (early) this.#reply(command, encodeValue(value));
    const status = await change.catch((error: unknown) => {
      if (early)
        this.#serial.destroy(new Problem(`A client was dropped, since its ${key} was refused. ${messageOf(error)}`));
      this.#fault(error);
      return this.#serial.status();
    });
    this.#hostHasAnswered = true;
    if (!early) this.#reply(command, encodeValue(status.settings[key]));
  }

  /** The reply goes at once: the client waits for it before its next change, and the network must not set the pace. */
  #gather(line: keyof Lines, on: boolean, value: Buffer): void {
    const at = performance.now();
    this.#reply(CONTROL, value);
    const full = this.#changes.length >= limits.lineSteps || at - (this.#changes[0]?.at ?? at) > GATHER.longestMs;
    if (full) this.#sendChanges(true);
    this.#changes.push({ line, on, at });
    clearTimeout(this.#gathering);
    this.#gathering = setTimeout(() => this.#sendChanges(true), GATHER.quietMs);
  }

  /** With `keepPause`, whatever comes next follows the last change no sooner than it did here. */
  #sendChanges(keepPause: boolean): void {
    const last = this.#changes.at(-1);
    if (!last) return;
    const steps = sequenceOf(
      this.#changes,
      keepPause ? Math.min(performance.now(), last.at + GATHER.quietMs) : last.at,
    );
    this.#changes = [];
    clearTimeout(this.#gathering);
    this.#setLines(steps).catch((error: unknown) => this.#fault(error));
  }

  /** The changes have been acknowledged, so only the end of its connection can tell a client that they failed. */
  async #setLines(steps: LineStep[]): Promise<void> {
    try {
      await this.#serial.setLines(...steps);
    } catch (error) {
      this.#fault(error);
      // A pty or an absent port has no lines, and pyserial must still work there.
      if ((await this.#serial.status()).signals)
        this.#serial.destroy(new Problem("A client was dropped, since its change of the modem lines failed."));
    }
  }

  #poll(): void {
    this.#serial.status().then(
      (status) => {
        this.#sendSignals(status, false);
        this.#polling = setTimeout(() => this.#poll(), SIGNALS_EVERY_MS).unref();
      },
      (error: unknown) => this.#fault(error),
    );
  }

  #sendSignals({ signals }: PortStatus, asked: boolean): void {
    const state = Object.entries(SIGNAL_BITS).reduce(
      (bits, [name, bit]) => (signals?.[name as keyof typeof SIGNAL_BITS] ? bits | bit : bits),
      0,
    );
    // The low four bits say which of the high four have changed.
    const changed = (state ^ (this.#modemState ?? state)) >> 4;
    if (asked || state !== this.#modemState) this.#reply(MODEM_STATE, Buffer.of((state | changed) & this.#modemMask));
    this.#modemState = state;
  }

  #reply(command: number, value: Buffer): void {
    const body = Buffer.concat([Buffer.of(COM_PORT, command + REPLY), value]);
    if (this.#tcp.writable) this.#tcp.write(encode({ type: "subnegotiation", body }));
  }

  /** A console that has failed, or is closing, refuses every command and ends the connection by itself. */
  #fault(error: unknown): void {
    const refused = error instanceof Problem && this.#serial.writableEnded;
    if (!this.#serial.destroyed && !refused) this.#onFault(messageOf(error));
  }
}
