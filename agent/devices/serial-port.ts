import { promisify } from "node:util";
import { SerialPort } from "serialport";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { DEFAULT_UART, type Uart } from "../config/schema.ts";
import { accessFault } from "../discovery/port-access.ts";

const UV_READABLE = 1;
const UV_WRITABLE = 2;

/** `serialport` keeps a destroyed stream's port open and locked, and does not destroy a stream whose port has gone. */
class ClosingPort extends SerialPort {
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

/** Opens and locks a port. The stream emits `close` once, when it is destroyed or its device goes away. */
export async function openSerialPort(path: string, uart: Uart): Promise<SerialPort> {
  const port = new ClosingPort({
    path,
    baudRate: uart.baud ?? DEFAULT_UART.baud,
    dataBits: uart.data_bits ?? DEFAULT_UART.data_bits,
    parity: uart.parity ?? DEFAULT_UART.parity,
    stopBits: uart.stop_bits ?? DEFAULT_UART.stop_bits,
    rtscts: uart.flow_control === "rtscts",
    xon: uart.flow_control === "xonxoff",
    xoff: uart.flow_control === "xonxoff",
    autoOpen: false,
  });
  try {
    await promisify(port.open).call(port);
  } catch (cause) {
    const otherwise = `Cannot open ${path} (${messageOf(cause)}). Check that it is a serial port that nothing else has open.`;
    throw new Problem(accessFault(path) ?? otherwise, { cause });
  }
  pollBothWays(port);
  return port;
}
