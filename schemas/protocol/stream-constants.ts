// Apart from stream.ts, so that the dashboard can use these without loading zod.
import type { LineStep } from "./stream.ts";

/** The WebSocket endpoint for consoles and forwarded ports. docs/protocol.md describes the messages. */
export const STREAM_PATH = "/stream";
/** The server pings this often, so that silence means a dead connection. */
export const STREAM_PING_MS = 10_000;
/** A frame of output starts with when the host read it: milliseconds since 1970, as a big-endian double. */
export const STAMP_BYTES = 8;
/** What each message of input counts for in the window, beside its length. */
export const MESSAGE_COST = 64;
/** The code with which a WebSocket closes if no close frame arrived. */
export const NO_CLOSE_FRAME = 1006;

/** Resets a board whose adapter drives its reset from RTS, as on ESP32 boards. */
export const RESET_PULSE: LineStep[] = [{ dtr: false, rts: true, hold_ms: 100 }, { rts: false }];
/** An ESP32 leaves reset while DTR holds its boot pin low. */
export const ESP32_BOOTLOADER: LineStep[] = [
  { dtr: false, rts: true, hold_ms: 100 },
  { dtr: true, rts: false, hold_ms: 50 },
  { dtr: false },
];
export const BREAK_PULSE: LineStep[] = [{ break: true, hold_ms: 250 }, { break: false }];
