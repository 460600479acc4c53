import type { SerialConsole } from "../../../client/index.ts";
import { messageOf } from "../../../schemas/errors.ts";
import type { PortStatus } from "../../../schemas/protocol/stream.ts";
import { BREAK_PULSE, ESP32_BOOTLOADER, RESET_PULSE } from "../../../schemas/protocol/stream-constants.ts";

/** Ctrl-], as in telnet. */
const ESCAPE = 0x1d;
const MENU =
  "q quit, s set baud rate, b break, d toggle DTR, r toggle RTS, x reset, e ESP32 bootloader, i status, Ctrl-] send it";

function describe({ settings, lines, signals }: PortStatus): string {
  const { baud, data_bits, parity, stop_bits } = settings;
  const levels = Object.entries({ dtr: lines.dtr, rts: lines.rts, ...signals });
  const framing = `${data_bits}${parity[0]?.toUpperCase()}${stop_bits}`;
  return [`${baud} baud ${framing}`, ...levels.map(([name, on]) => `${name.toUpperCase()} ${on ? "on" : "off"}`)].join(
    ", ",
  );
}

interface Terminal {
  say(text: string): void;
  /** Shows what is being typed into the menu. */
  echo(text: string): void;
  quit(): void;
}

/** Passes keys to the board, except the escape key and what follows it. */
export class Keyboard {
  readonly #serial: SerialConsole;
  readonly #terminal: Terminal;
  #inMenu = false;
  /** The digits so far, while a baud rate is being typed. */
  #digits: string | undefined;

  constructor(serial: SerialConsole, terminal: Terminal) {
    this.#serial = serial;
    this.#terminal = terminal;
  }

  press(keys: Buffer): void {
    for (let at = 0; at < keys.length; at++) {
      if (this.#digits !== undefined) this.#typeBaud(String.fromCharCode(keys[at] as number));
      else if (this.#inMenu) this.#choose(keys[at] as number);
      else {
        const found = keys.indexOf(ESCAPE, at);
        const end = found < 0 ? keys.length : found;
        if (end > at) this.#serial.write(keys.subarray(at, end));
        this.#inMenu = found >= 0;
        if (this.#inMenu) this.#terminal.say(MENU);
        at = end;
      }
    }
  }

  #choose(key: number): void {
    const serial = this.#serial;
    const toggle = (line: "dtr" | "rts") => async (): Promise<PortStatus> =>
      serial.setLines({ [line]: !(await serial.status()).lines[line] });
    const commands: Record<string, () => Promise<PortStatus>> = {
      b: () => serial.setLines(...BREAK_PULSE),
      d: toggle("dtr"),
      r: toggle("rts"),
      x: () => serial.setLines(...RESET_PULSE),
      e: () => serial.setLines(...ESP32_BOOTLOADER),
      i: () => serial.status(),
    };
    const letter = String.fromCharCode(key).toLowerCase();
    this.#inMenu = false;
    if (key === ESCAPE) serial.write(Buffer.of(ESCAPE));
    else if (letter === "q" || letter === "\x03") this.#terminal.quit();
    else if (letter === "s") {
      this.#digits = "";
      this.#terminal.echo("Baud rate: ");
    } else this.#report(commands[letter]?.());
  }

  #typeBaud(key: string): void {
    const digits = this.#digits as string;
    if (/\d/.test(key)) {
      this.#digits = digits + key;
      this.#terminal.echo(key);
    } else if (key === "\x7f" || key === "\b") {
      this.#digits = digits.slice(0, -1);
      if (digits) this.#terminal.echo("\b \b");
    } else {
      this.#digits = undefined;
      this.#terminal.echo("\r\n");
      if (digits && /[\r\n]/.test(key)) this.#report(this.#serial.configure({ baud: Number(digits) }));
    }
  }

  #report(result: Promise<PortStatus> | undefined): void {
    void result?.then(describe, messageOf).then((text) => this.#terminal.say(text));
  }
}
