import { promisify } from "node:util";
import { LinuxBinding, LinuxPortBinding } from "@serialport/bindings-cpp";
import { SerialPort } from "serialport";
import { messageOf, Problem } from "../../schemas/errors.ts";
import type { SerialSettings } from "../../schemas/protocol/stream.ts";
import type { Uart } from "../config/schema.ts";
import { accessFault } from "../discovery/port-access.ts";
import { levelsOf, type OpenOptions, type PortControls, settingsOf } from "./port-controls.ts";
import { TTY_SUPPORTED, Tty } from "./tty.ts";

const UV_READABLE = 1;
const UV_WRITABLE = 2;

type Binding = NonNullable<SerialPort["port"]>;

/** `serialport` keeps a destroyed stream's port open and locked, and does not destroy a stream whose port has gone. */
class ClosingPort extends SerialPort {
  controls!: PortControls;

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    if (this.port?.isOpen) this.port.close().then(() => done(error), done);
    else done(error);
  }

  override _disconnected(): void {
    this.destroy();
  }

  override _read(size: number): void {
    if (!this.destroyed) super._read(size);
  }
}

/**
 * `serialport` polls only for what was asked for last. So a write that has to wait would stop the reading, and a board
 * that answers what it is sent would then never take the rest.
 */
function pollBothWays({ port }: SerialPort): void {
  if (!port || !("poller" in port)) return;
  const { poller } = port;
  const poll = poller.poll.bind(poller);
  const awaited = (event: string, flag: number): number => (poller.listenerCount(event) > 0 ? flag : 0);
  poller.poll = (flag = 0) => poll(flag | awaited("readable", UV_READABLE) | awaited("writable", UV_WRITABLE));
}

async function openStream(path: string, settings: SerialSettings, binding = SerialPort.binding): Promise<ClosingPort> {
  const options = {
    path,
    binding,
    baudRate: settings.baud,
    dataBits: settings.data_bits,
    parity: settings.parity,
    stopBits: settings.stop_bits,
    rtscts: settings.flow_control === "rtscts",
    xon: settings.flow_control === "xonxoff",
    xoff: settings.flow_control === "xonxoff",
    autoOpen: false,
  };
  const port = new ClosingPort(options);
  await promisify(port.open).call(port);
  pollBothWays(port);
  return port;
}

/** Resolves with whether the port has modem lines. */
async function setUp(tty: Tty, uart: Uart): Promise<boolean> {
  const [lines, wanted] = [await tty.lines(), levelsOf(uart)];
  await tty.configure(settingsOf(uart));
  if (!lines) return false;
  if (lines.dtr !== wanted.dtr || lines.rts !== wanted.rts) await tty.setLines(wanted);
  if (wanted.dtr && !lines.dtr) tty.raisedAt = performance.now();
  return true;
}

/** `serialport` only reads and writes the descriptor, and closes it. */
async function openOnLinux(path: string, uart: Uart, { held, keepOutput }: OpenOptions): Promise<ClosingPort> {
  const kept = held?.isAt(path) ? held : await held?.close();
  const tty = kept ?? (await Tty.open(path));
  try {
    tty.lock();
    if (!keepOutput) tty.discardBuffers();
    const hasLines = await setUp(tty, uart);
    const open = async (options: object): Promise<LinuxPortBinding> =>
      new LinuxPortBinding(tty.fd, options as LinuxPortBinding["openOptions"]);
    const port = await openStream(path, settingsOf(uart), { ...LinuxBinding, open });
    // Once it has closed, the descriptor's number may be another file's.
    const live = (): Tty => {
      if (port.destroyed) throw new Problem("The port has closed.");
      return tty;
    };
    port.controls = {
      raisedAt: tty.raisedAt,
      hasLines,
      setLines: async (levels) => live().setLines(levels),
      setBreak: async (on) => live().setBreak(on),
      configure: async (settings) => (await live().configure(settings)) ?? true,
      signals: async () => live().lines(),
      drain: () => (port.port as Binding).drain(),
      keepOpen: () => live().duplicate(),
    };
    return port;
  } catch (error) {
    await tty.close();
    throw error;
  }
}

async function openElsewhere(path: string, uart: Uart): Promise<ClosingPort> {
  const opened = settingsOf(uart);
  const port = await openStream(path, opened);
  const binding = port.port as Binding;
  let state = { dtr: true, rts: true, brk: false };
  async function set(change: Partial<typeof state>): Promise<void> {
    await binding.set({ ...state, ...change });
    state = { ...state, ...change };
  }
  port.controls = {
    raisedAt: performance.now(),
    hasLines: true,
    setLines: set,
    setBreak: (brk) => set({ brk }),
    async configure(settings) {
      if (JSON.stringify({ ...settings, baud: opened.baud }) !== JSON.stringify(opened)) return false;
      await binding.update({ baudRate: settings.baud });
      return true;
    },
    signals: () => binding.get(),
    drain: () => binding.drain(),
  };
  const levels = levelsOf(uart);
  if (levels.dtr && levels.rts) return port;
  await set(levels).catch((error: unknown) => {
    port.destroy();
    throw error;
  });
  return port;
}

/** Opens and locks a port. The stream emits `close` once, when it is destroyed or its device goes away. */
export async function openSerialPort(path: string, uart: Uart, options: OpenOptions): Promise<ClosingPort> {
  try {
    return await (TTY_SUPPORTED ? openOnLinux(path, uart, options) : openElsewhere(path, uart));
  } catch (cause) {
    if (cause instanceof Problem) throw cause;
    const otherwise = `Cannot open ${path} (${messageOf(cause)}). Check that it is a serial port that nothing else has open.`;
    throw new Problem(accessFault(path) ?? otherwise, { cause });
  }
}
