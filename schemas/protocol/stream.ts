import { z } from "zod";
import type { ErrorCode } from "../errors.ts";
import { id, identifier, printable } from "../fields.ts";
import { limits } from "../limits.ts";

const consoleRequest = z.object({
  type: z.literal("console"),
  port: printable(1, 64).optional(),
  /** The same on every connection of one viewer, so that no input is applied twice. */
  viewer: id,
  /** The first byte of output that is wanted. Without it: whatever comes next. */
  offset: z.int().min(0).optional(),
});
const streamRequest = z.discriminatedUnion("type", [
  consoleRequest,
  z.object({ type: z.literal("forward") }),
  /** Only a name: the address is in the host's config. */
  z.object({ type: z.literal("service"), name: identifier }),
]);

/** The first message: a holder's, or that of a host that was told to dial. A server that passes one on sets `hopped`. */
export const streamHello = z.union([
  z.object({ key_id: id, secret: z.string(), task_id: id, open: streamRequest, hopped: z.boolean().optional() }),
  z.object({ ticket: z.string(), hopped: z.boolean().optional() }),
]);

export const serialSettings = z.strictObject({
  baud: z.int().min(50).max(50_000_000),
  data_bits: z.literal([5, 6, 7, 8]),
  parity: z.enum(["none", "even", "odd"]),
  stop_bits: z.literal([1, 2]),
  flow_control: z.enum(["none", "rtscts", "xonxoff"]),
});

const lines = z.strictObject({ dtr: z.boolean(), rts: z.boolean(), break: z.boolean() });
const lineStep = lines.partial().extend({ hold_ms: z.number().min(0).max(limits.lineHoldMs).optional() });

/** What a viewer sends as text. Each is carried out in its place among the bytes of input. */
export const consoleCommand = z.discriminatedUnion("type", [
  z.object({ type: z.literal("configure"), settings: serialSettings.partial() }),
  z.object({ type: z.literal("lines"), steps: z.array(lineStep).max(limits.lineSteps) }),
  z.object({ type: z.literal("status") }),
]);

/** Asks where the last action began. It is answered at once, ahead of waiting input, and `done` does not count it. */
export const markRequest = z.object({ type: z.literal("mark"), id: z.int() });

export type MarkRequest = z.infer<typeof markRequest>;
export type StreamRequest = z.infer<typeof streamRequest>;
export type ConsoleRequest = z.infer<typeof consoleRequest>;
export type StreamHello = z.infer<typeof streamHello>;
export type SerialSettings = z.infer<typeof serialSettings>;
export type Lines = z.infer<typeof lines>;
/** The lines that it names change together, and the next step follows after `hold_ms`. */
export type LineStep = z.infer<typeof lineStep>;
export type ConsoleCommand = z.infer<typeof consoleCommand>;

export interface PortStatus {
  settings: SerialSettings;
  lines: Lines;
  /** Absent while the port is away, and if it has no such lines. */
  signals?: { cts: boolean; dsr: boolean; dcd: boolean } | undefined;
}

export interface PortState {
  /** `lent`: an action has the port. `away`: it cannot be opened, as when the board is off. */
  state: "open" | "lent" | "away";
  message: string;
}

/** Where in a port's output the reservation's last action began. A search for a pattern starts there. */
export interface Mark {
  /** 0 if no action has run. */
  offset: number;
  action?: string;
  /** The action had the port, so the output from while it ran is missing. */
  took_port?: boolean;
}

/** What a holder gets as text. */
export type StreamMessage =
  /**
   * The first message. Output follows from `offset`, and the host has `received` this many messages of the viewer.
   * A console's output before the offset `live` is older than this connection. No message holds both kinds.
   * Only a host that sets `marks` may be asked for one.
   */
  | { type: "ready"; offset: number; received: number; live?: number; marks?: boolean }
  /** The answer to the request with this `id`. The output before its offset may still be on its way. */
  | ({ type: "mark"; id: number } & Mark)
  /** So many of the viewer's messages have been carried out. The rest is about the last of them. */
  | { type: "done"; count: number; status?: PortStatus | undefined; error?: string | undefined }
  /** So many bytes of output are missing at this place. */
  | { type: "gap"; bytes: number }
  | ({ type: "port" } & PortState)
  /** On a forwarded port, in either direction: the sender has no more to send. */
  | { type: "eof" }
  /** The last message. Only after `unavailable` is it worth connecting again. */
  | { type: "end"; code: ErrorCode; message: string };
