import type { Duplex } from "node:stream";
import type { Lines, PortStatus, SerialSettings } from "../../schemas/protocol/stream.ts";
import { DEFAULT_UART, type Uart } from "../config/schema.ts";
import type { Tty } from "./tty.ts";

export type Levels = Pick<Lines, "dtr" | "rts">;

/** The modem lines and settings of a real port. A change that fails rejects. */
export interface PortControls {
  /** When the opening raised DTR, on the monotonic clock. */
  raisedAt: number;
  hasLines: boolean;
  setLines(levels: Levels): Promise<void>;
  setBreak(on: boolean): Promise<void>;
  /** Resolves with false if the port must be opened again for this change. */
  configure(settings: SerialSettings): Promise<boolean>;
  signals(): Promise<PortStatus["signals"]>;
  drain(): Promise<void>;
  /** A descriptor that keeps the port open after the stream has closed. Only on Linux. */
  keepOpen?(): Tty;
}

/** An open port. A simulated one has no controls. */
export type PortStream = Duplex & { controls?: PortControls };

export interface OpenOptions {
  /** Used instead of opening the port again, if it is still that port. The callee closes it otherwise. */
  held?: Tty | undefined;
  /** Keeps what the board has already sent. Otherwise that is discarded, since it may be an earlier holder's. */
  keepOutput?: boolean;
}

export function settingsOf(uart: Uart | undefined): SerialSettings {
  const { baud, data_bits, parity, stop_bits, flow_control } = { ...DEFAULT_UART, ...uart };
  return { baud, data_bits, parity, stop_bits, flow_control } as SerialSettings;
}

/** The levels at which the lines rest. */
export function levelsOf(uart: Uart | undefined): Levels {
  return { dtr: uart?.dtr ?? true, rts: uart?.rts ?? true };
}
