import { once } from "node:events";
import { connect, type Socket } from "node:net";
import { isDeepStrictEqual } from "node:util";
import pLimit from "p-limit";
import { messageOf, Problem } from "../../schemas/errors.ts";
import type { SerialSettings } from "../../schemas/protocol/stream.ts";
import { Sleeper, unlessAborted, within, withTimeLimit } from "../../system/async.ts";
import { ignoring, isAbortOf, isLibraryError, isProblem, reportBug, reportUnless } from "../../system/bugs.ts";
import { type PortUrl, parsePortUrl } from "../config/port-url.ts";
import type { Uart } from "../config/schema.ts";
import { type Levels, levelsOf, type OpenOptions, type PortStream, settingsOf } from "./port-controls.ts";
import { Pty } from "./pty.ts";
import { Rfc2217Client } from "./rfc2217-client.ts";
import { openSerialPort } from "./serial-port.ts";

const CONNECT_MS = 5000;
const CLOSE_MS = 2000;
/** A device in use may be booting, and its first output is wanted. */
const RETRY_MS = { inUse: 200, idle: 2000 };
/** After this much silence the kernel probes once a second, and gives up after ten. */
const KEEPALIVE_MS = 3000;
const BAUD_CHECK_MS = 100;

interface Connection {
  socket: Socket;
  /** A `socket://` port has none. */
  client: Rfc2217Client | undefined;
}

/**
 * A port on a terminal server, as a local pty. One connection is kept all the time: it tells whether the port is there,
 * and each new one opens the server's port, which resets many boards.
 */
export class RemotePort {
  /** Why it is not connected, if it is not. It counts as connected while it is lent. */
  fault: string | undefined = "it is being connected";
  /** The config's settings. */
  uart: Uart;
  readonly #url: PortUrl;
  readonly #pty: Pty;
  readonly #onChange: () => void;
  readonly #mutex = pLimit(1);
  readonly #retry = new Sleeper();
  #settings: SerialSettings;
  #levels: Levels;
  #connection: Connection | undefined;
  #loop: { stop: AbortController; ended: Promise<void> } | undefined;
  #users = 0;
  #baudCheck: NodeJS.Timeout | undefined;

  /** `onChange` is called when `fault` changes. */
  static async start(url: string, uart: Uart, onChange: () => void): Promise<RemotePort> {
    return new RemotePort(parsePortUrl(url) as PortUrl, uart, await Pty.open(settingsOf(uart)), onChange);
  }

  private constructor(url: PortUrl, uart: Uart, pty: Pty, onChange: () => void) {
    this.#url = url;
    this.uart = uart;
    this.#settings = settingsOf(uart);
    this.#levels = levelsOf(uart);
    this.#pty = pty;
    this.#onChange = onChange;
    this.#forwardInput().catch(reportBug);
    void this.#startLoop();
  }

  get path(): string {
    return this.#pty.path;
  }

  /** The board's output reaches the pty only until the function that this returns is called. */
  use(): () => void {
    if (this.#users++ === 0) {
      this.#pty.reset();
      this.#baudCheck = setInterval(() => this.#followBaud().catch(reportBug), BAUD_CHECK_MS).unref();
      this.#retry.wake();
    }
    return () => {
      if (--this.#users > 0) return;
      clearInterval(this.#baudCheck);
      this.#rest(levelsOf(this.uart));
    };
  }

  /** Opens the pty, with controls that act on the terminal server's port. */
  async open(uart: Uart, options: OpenOptions): Promise<PortStream> {
    if (!options.keepOutput) this.#pty.reset();
    const stream = await openSerialPort(this.path, uart, options);
    const local = stream.controls;
    const configure = (settings: SerialSettings): Promise<boolean> =>
      this.#mutex(async () => {
        if (this.#url.rfc2217) await this.#client().configure(settings);
        else if (!isDeepStrictEqual(settings, settingsOf(this.uart))) this.#client();
        this.#settings = settings;
        return local.configure(settings);
      });
    stream.controls = {
      ...local,
      hasLines: this.#url.rfc2217,
      configure,
      setLines: (levels) => this.#setLines(levels),
      setBreak: async (on) => this.#client().setLine("break", on),
      signals: async () => this.#connection?.client?.signals,
    };
    await configure(settingsOf(uart)).catch((error: unknown) => {
      stream.destroy();
      throw new Problem(`The port cannot be set up: ${messageOf(error)}.`, { cause: error });
    });
    this.#rest(levelsOf(uart));
    return stream;
  }

  /** Disconnects, so that a program can connect. The function that it gives resolves after a try at reconnecting. */
  async lend(): Promise<() => Promise<void>> {
    await this.#stopLoop();
    return () => this.#startLoop();
  }

  async stop(): Promise<void> {
    clearInterval(this.#baudCheck);
    await this.#stopLoop();
    await this.#mutex(() => this.#pty.close());
  }

  #client(): Rfc2217Client {
    if (!this.#url.rfc2217) throw new Problem("socket:// carries only data; use rfc2217://");
    if (!this.#connection?.client) throw new Problem("the terminal server is not connected");
    return this.#connection.client;
  }

  /** Both requests leave before either is answered, since an ESP32's reset circuit needs them close together. */
  async #setLines(levels: Levels): Promise<void> {
    const changed = (["dtr", "rts"] as const).filter((line) => levels[line] !== this.#levels[line]);
    await Promise.all(changed.map(async (line) => this.#client().setLine(line, levels[line])));
    this.#levels = levels;
  }

  #rest(levels: Levels): void {
    if (!isDeepStrictEqual(levels, this.#levels)) this.#connection?.client?.rest(levels);
    this.#levels = levels;
  }

  /** Passes on a rate that a program has given the pty. A pty keeps no parity or character size, and has no lines. */
  #followBaud(): Promise<void> {
    return this.#mutex(async () => {
      const client = this.#connection?.client;
      const baud = client && (await this.#pty.tty.mode()).baud;
      if (!baud || baud === this.#settings.baud) return;
      this.#settings = { ...this.#settings, baud };
      await client.configure(this.#settings).catch(ignoring(isProblem));
    });
  }

  async #forwardInput(): Promise<void> {
    for await (const data of this.#pty.input()) {
      await this.#followBaud();
      const { socket, client } = this.#connection ?? {};
      if (socket?.writable) await new Promise((resolve) => socket.write(client?.frame(data) ?? data, resolve));
    }
  }

  #startLoop(): Promise<void> {
    if (this.#loop) return Promise.resolve();
    const stop = new AbortController();
    return new Promise((tried) => {
      this.#loop = { stop, ended: this.#keepConnected(stop.signal, tried) };
    });
  }

  async #stopLoop(): Promise<void> {
    this.#loop?.stop.abort();
    this.#retry.wake();
    await this.#loop?.ended;
    this.#loop = undefined;
  }

  async #keepConnected(signal: AbortSignal, tried: () => void): Promise<void> {
    while (!signal.aborted) {
      const { host, port } = this.#url;
      const socket = connect({ host, port, noDelay: true, keepAlive: true, keepAliveInitialDelay: KEEPALIVE_MS });
      const closed = new Promise((resolve) =>
        socket.on("error", ignoring(isLibraryError, isProblem)).once("close", resolve),
      );
      try {
        this.#connection = { socket, client: await this.#handshake(socket, signal) };
        this.#setFault(undefined);
        tried();
        await unlessAborted(closed, signal);
        throw socket.errored ?? new Problem("the terminal server closed the connection");
      } catch (error) {
        reportUnless(error, isLibraryError, isProblem, isAbortOf(signal));
        this.#connection = undefined;
        if (!signal.aborted) this.#setFault((error as NodeJS.ErrnoException).code ?? messageOf(error));
      }
      // A server takes one client at a time, so the next must wait until it has let this one go.
      if (signal.aborted && !socket.connecting) {
        socket.end();
        await within(CLOSE_MS, closed);
      }
      socket.destroy();
      tried();
      if (!signal.aborted) await this.#retry.sleep(performance.now() + RETRY_MS[this.#users > 0 ? "inUse" : "idle"]);
    }
  }

  async #handshake(socket: Socket, stop: AbortSignal): Promise<Rfc2217Client | undefined> {
    const tooLong = (): Error => new Problem("the terminal server does not answer");
    await withTimeLimit(CONNECT_MS, tooLong, stop, (signal) => unlessAborted(once(socket, "connect"), signal));
    const onData = (data: Buffer): void => (this.#users > 0 ? this.#pty.output(data) : undefined);
    if (!this.#url.rfc2217) return void socket.on("data", onData);
    const client = new Rfc2217Client(socket, onData);
    // A console's or a program's own rate follows, from the pty. If the server refuses that, the port is still there.
    this.#settings = settingsOf(this.uart);
    this.#levels = levelsOf(this.uart);
    await unlessAborted(client.begin(this.#settings, this.#levels), stop);
    return client;
  }

  #setFault(fault: string | undefined): void {
    if (fault === this.fault) return;
    this.fault = fault;
    this.#onChange();
  }
}
