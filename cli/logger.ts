import { fstatSync } from "node:fs";
import { destination, type Logger, levels, pino } from "pino";
import { prettyFactory } from "pino-pretty";
import { Problem } from "../schemas/errors.ts";
import { ignoring, isSystemError, logBugsWith } from "../system/bugs.ts";
import { escapeControls, escapeControlsInLines } from "./terminal.ts";

/** How much of the log may wait for a reader that has stalled. */
const MAX_UNREAD_BYTES = 4 << 20;

/** The pretty printer turns JSON's escapes back into the characters, so those are replaced in the values first. */
function withEscapedValues(line: string): string {
  const escaped = (key: string, value: unknown): unknown =>
    typeof value === "string" ? (key === "stack" ? escapeControlsInLines : escapeControls)(value) : value;
  return `${JSON.stringify(JSON.parse(line), escaped)}\n`;
}

function openLog(defaultLevel: string): Logger {
  const level = process.env.MUSTER_LOG_LEVEL || defaultLevel;
  if (level !== "silent" && !Object.hasOwn(levels.values, level)) {
    throw new Problem("MUSTER_LOG_LEVEL must be one of debug, info, warn, error and silent.");
  }
  const options = {
    level,
    base: undefined,
    hooks: { streamWrite: process.stderr.isTTY ? withEscapedValues : escapeControlsInLines },
  };
  const target = fstatSync(2);
  if (!process.stderr.isTTY && !(target.isFIFO() || target.isSocket())) {
    // A log that cannot be written, on a full disk say, must not stop the program.
    return pino(options, destination({ fd: 2, sync: true, maxLength: 1 << 20 }).on("error", ignoring(isSystemError)));
  }
  const { stderr } = process;
  const format = stderr.isTTY
    ? prettyFactory({ singleLine: true, translateTime: "SYS:HH:MM:ss" })
    : (line: string): string => line;
  let dropped = 0;
  function reportDropped(): void {
    const lines = dropped;
    dropped = 0;
    log.error({ lines }, "Lines of this log were dropped here, because nothing was reading it");
  }
  // The program cannot wait for its log's reader, so past the limit it counts lines until the reader has caught up.
  function write(line: string): void {
    if (dropped === 0 && stderr.writableLength < MAX_UNREAD_BYTES) stderr.write(format(line));
    else if (dropped++ === 0) stderr.once("drain", reportDropped);
  }
  const log = pino(options, { write });
  return log;
}

/**
 * Logs to standard error: JSON lines, or short readable ones on a terminal. MUSTER_LOG_LEVEL sets the level. From here
 * on, the process's bugs go to this log.
 */
export function createLogger(defaultLevel = "info"): Logger {
  const log = openLog(defaultLevel);
  // Nor must what is printed beside the log stop a program whose output goes to a full disk.
  for (const stream of [process.stdout, process.stderr]) stream.on("error", ignoring(isSystemError));
  logBugsWith(({ message, count, stack }) => log.error({ bug: true, count, stack }, message));
  return log;
}
