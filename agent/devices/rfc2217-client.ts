import { EventEmitter } from "node:events";
import type { Socket } from "node:net";
import { DO, DONT, encode, type TelnetEvent, TelnetParser, WILL, WONT } from "../../client/console/rfc2217/telnet.ts";
import { Problem } from "../../schemas/errors.ts";
import type { PortStatus, SerialSettings } from "../../schemas/protocol/stream.ts";
import { unlessAborted, withTimeLimit } from "../../system/async.ts";
import type { Levels } from "./port-controls.ts";

const [BINARY, SUPPRESS_GO_AHEAD, COM_PORT] = [0, 3, 44];
const [BAUD, DATA_SIZE, PARITY, STOP_SIZE, CONTROL, MODEM_STATE, MODEM_MASK] = [1, 2, 3, 4, 5, 7, 11];
/** A reply's number is its command's plus this. */
const REPLY = 100;
const PARITIES = { none: 1, odd: 2, even: 3 };
/** Values of CONTROL. They come in threes: ask, on, off. */
const FLOW = { none: 1, xonxoff: 2, rtscts: 3 };
const ON = { break: 5, dtr: 8, rts: 11 };
const SIGNAL_BITS = { cts: 0x10, dsr: 0x20, dcd: 0x80 };

const REPLY_MS = 5000;
const LATER_REPLY_MS = 500;
/** A server that has been silent for `askMs` is asked for its baud rate. After `deadMs` it has gone. */
const SILENCE = { askMs: 3000, deadMs: 12_000, checkEveryMs: 1000 };
/** A UART cannot talk to one whose rate is further off than this. */
const RATE_TOLERANCE = 0.05;
const BITS_PER_BYTE = 11;

const groupOf = (control: number): number => (control <= FLOW.rtscts ? 0 : Math.ceil(control / 3));

/** The client's side of RFC 2217, on one connection. It destroys the socket if the server stops answering. */
export class Rfc2217Client {
  /** As the server last reported them. */
  signals: PortStatus["signals"];
  readonly #socket: Socket;
  readonly #replies = new EventEmitter().setMaxListeners(0);
  readonly #closed = new AbortController();
  readonly #offered = new Set<string>();
  readonly #agreed: Promise<unknown>;
  #settings: Partial<SerialSettings> = {};
  #heardAt = performance.now();
  /** When the port will have sent what was written, which a question has to wait behind. */
  #drainsAt = 0;

  constructor(socket: Socket, onData: (data: Buffer) => void) {
    this.#socket = socket;
    const parser = new TelnetParser();
    socket.on("data", (chunk: Buffer) => {
      this.#heardAt = performance.now();
      for (const event of parser.parse(chunk)) {
        if (event.type === "data") onData(event.data);
        else this.#handle(event);
      }
    });
    const timer = setInterval(() => this.#checkAlive(), SILENCE.checkEveryMs).unref();
    socket.once("close", () => {
      clearInterval(timer);
      this.#closed.abort(new Problem("the terminal server closed the connection"));
    });
    this.#agreed = new Promise((resolve) => this.#replies.once("agreed", resolve));
    for (const option of [BINARY, SUPPRESS_GO_AHEAD]) for (const verb of [WILL, DO]) this.#offer(verb, option);
    this.#offer(WILL, COM_PORT);
  }

  /** Resolves once the server has agreed to RFC 2217, and has the settings. */
  async begin(settings: SerialSettings, levels: Levels): Promise<void> {
    const unanswered = "it does not speak RFC 2217; for plain TCP, use socket://";
    await this.#limited(unanswered, this.#agreed);
    await this.configure(settings);
    this.#send(MODEM_MASK, Buffer.of(SIGNAL_BITS.cts | SIGNAL_BITS.dsr | SIGNAL_BITS.dcd));
    this.rest(levels);
  }

  /** What to write to the socket for this input to the port. */
  frame(data: Buffer): Buffer {
    const takesMs = (data.length * BITS_PER_BYTE * 1000) / (this.#settings.baud ?? Infinity);
    this.#drainsAt = Math.max(this.#drainsAt, performance.now()) + takesMs;
    return encode({ type: "data", data });
  }

  /** Sends what has changed. Rejects if the server takes another value instead. */
  async configure(settings: SerialSettings): Promise<void> {
    const { baud, data_bits, parity, stop_bits, flow_control } = settings;
    const rate = Buffer.alloc(4);
    rate.writeUInt32BE(baud);
    const commands: [keyof SerialSettings, number, Buffer][] = [
      ["baud", BAUD, rate],
      ["data_bits", DATA_SIZE, Buffer.of(data_bits)],
      ["parity", PARITY, Buffer.of(PARITIES[parity])],
      ["stop_bits", STOP_SIZE, Buffer.of(stop_bits)],
      ["flow_control", CONTROL, Buffer.of(FLOW[flow_control])],
    ];
    for (const [key, command, value] of commands) {
      if (this.#settings[key] === settings[key]) continue;
      delete this.#settings[key];
      const taken = await this.#ask(command, value, key);
      const near =
        command === BAUD && taken.length === 4 && Math.abs(taken.readUInt32BE() / baud - 1) <= RATE_TOLERANCE;
      if (!near && !taken.equals(value)) throw new Problem(`the terminal server refuses ${key} ${settings[key]}`);
      Object.assign(this.#settings, { [key]: settings[key] });
    }
  }

  async setLine(line: keyof typeof ON, on: boolean): Promise<void> {
    const value = Buffer.of(ON[line] + (on ? 0 : 1));
    if (!(await this.#ask(CONTROL, value, line)).equals(value))
      throw new Problem(`the terminal server refuses ${line}`);
  }

  /** Asks for these levels and waits for no answer, since a port that has no lines gives none. */
  rest(levels: Levels): void {
    for (const line of ["dtr", "rts"] as const) this.#send(CONTROL, Buffer.of(ON[line] + (levels[line] ? 0 : 1)));
  }

  #handle(event: Exclude<TelnetEvent, { type: "data" }>): void {
    if (event.type === "option") {
      const { verb, option } = event;
      if (verb === DO && option === COM_PORT) this.#replies.emit("agreed");
      if (verb !== DO && verb !== WILL) return;
      const known = [BINARY, SUPPRESS_GO_AHEAD, COM_PORT].includes(option);
      this.#offer(verb === DO ? (known ? WILL : WONT) : known ? DO : DONT, option);
      return;
    }
    const [option, command = 0, first] = event.body;
    if (option !== COM_PORT || first === undefined) return;
    if (command === REPLY + MODEM_STATE) {
      const has = (bit: number): boolean => (first & bit) !== 0;
      this.signals = { cts: has(SIGNAL_BITS.cts), dsr: has(SIGNAL_BITS.dsr), dcd: has(SIGNAL_BITS.dcd) };
    } else this.#replies.emit(topicOf(command - REPLY, first), event.body.subarray(2));
  }

  /** Each is said once, or two parties would confirm each other for ever. */
  #offer(verb: number, option: number): void {
    if (this.#offered.has(`${verb} ${option}`)) return;
    this.#offered.add(`${verb} ${option}`);
    this.#socket.write(encode({ type: "option", verb, option }));
  }

  #send(command: number, value: Buffer): void {
    const body = Buffer.concat([Buffer.of(COM_PORT, command), value]);
    if (this.#socket.writable) this.#socket.write(encode({ type: "subnegotiation", body }));
  }

  /** Resolves with the last reply: one with another value may be to an earlier command, so more get a moment. */
  async #ask(command: number, value: Buffer, what: string): Promise<Buffer> {
    const topic = topicOf(command, value[0] as number);
    let resolve: (reply: Buffer) => void;
    const promise = new Promise<Buffer>((settle) => (resolve = settle));
    let timer: NodeJS.Timeout | undefined;
    function onReply(reply: Buffer): void {
      clearTimeout(timer);
      if (reply.equals(value)) resolve(reply);
      else timer = setTimeout(resolve, LATER_REPLY_MS, reply);
    }
    this.#replies.on(topic, onReply);
    this.#send(command, value);
    try {
      return await this.#limited(`the terminal server did not confirm ${what}`, promise);
    } finally {
      this.#replies.off(topic, onReply);
    }
  }

  #limited<T>(fault: string, reply: Promise<T>): Promise<T> {
    const waitMs = REPLY_MS + Math.max(0, this.#drainsAt - performance.now());
    return withTimeLimit(
      waitMs,
      () => new Problem(fault),
      this.#closed.signal,
      (signal) => unlessAborted(reply, signal),
    );
  }

  #checkAlive(): void {
    const silentMs = performance.now() - Math.max(this.#heardAt, this.#drainsAt);
    if (silentMs > SILENCE.deadMs) this.#socket.destroy(new Problem("the terminal server stopped answering"));
    else if (silentMs > SILENCE.askMs) this.#send(BAUD, Buffer.alloc(4));
  }
}

function topicOf(command: number, firstByte: number): string {
  return command === CONTROL ? `${command} ${groupOf(firstByte)}` : `${command}`;
}
