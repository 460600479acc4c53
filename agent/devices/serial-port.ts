import { promisify } from "node:util";
import { SerialPort } from "serialport";
import { messageOf, Problem } from "../../schemas/errors.ts";
import type { Uart } from "../config/schema.ts";
import { accessFault } from "./access.ts";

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

/** Opens and locks a port. The stream emits `close` once, when it is destroyed or its device goes away. */
export async function openSerialPort(path: string, uart: Uart): Promise<SerialPort> {
  const port = new ClosingPort({
    path,
    baudRate: uart.baud ?? 115_200,
    dataBits: uart.data_bits ?? 8,
    parity: uart.parity ?? "none",
    stopBits: uart.stop_bits ?? 1,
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
  return port;
}
