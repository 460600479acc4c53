import type { LogPart } from "../../schemas/entities/task.ts";
import { isRetryable } from "../../schemas/errors.ts";
import { never, pause } from "../../system/async.ts";
import { call } from "./api.ts";

const WAIT_MS = 10_000;
const RETRY_MS = 1000;
const LINE_LENGTH = 2000;
export const KEPT_LINES = 2000;

// biome-ignore lint/suspicious/noControlCharactersInRegex: a terminal's colour, cursor and title sequences
const TERMINAL_SEQUENCE = /\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)/g;

const PIECE = new RegExp(`([^\\n]{0,${LINE_LENGTH}})(\\n?)`, "gu");

export interface Chunk {
  stream: LogPart["stream"];
  console?: string | undefined;
  bytes: Uint8Array<ArrayBuffer>;
}

/** A task's log, a reply at a time. Following goes on through a restart of the server, until the task ends. */
export async function* readLog(task_id: string, following: boolean, signal?: AbortSignal): AsyncGenerator<Chunk[]> {
  let cursor: string | undefined;
  while (!signal?.aborted) {
    try {
      const page = await call("tasks/logs", { task_id, cursor, wait_ms: following ? WAIT_MS : 0 }, signal);
      yield page.parts.map(({ stream, console, data }) => ({ stream, console, bytes: fromBase64(data) }));
      if (page.done || (!following && !page.more)) return;
      cursor = page.cursor;
    } catch (error) {
      if (!following || !isRetryable(error)) throw error;
      await pause(RETRY_MS, never());
    }
  }
}

function fromBase64(data: string): Uint8Array<ArrayBuffer> {
  const binary = atob(data);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  return bytes;
}

export interface LogLine {
  number: number;
  stream: LogPart["stream"];
  raw: string;
}

/** What a line comes to: no colours, and of a progress bar that redraws itself only the last drawing. */
export function plainText({ raw }: LogLine): string {
  const drawings = raw.replace(TERMINAL_SEQUENCE, "").split("\r");
  return (drawings.findLast(Boolean) ?? "").replaceAll("\t", "    ");
}

/** The last lines of a log. A character or a line may be split across chunks, and streams may interleave. */
export class LogTail {
  lines: LogLine[] = [];
  #count = 0;
  readonly #streams = new Map<string, { decoder: TextDecoder; open?: LogLine }>();

  add({ stream, bytes }: Chunk): void {
    const state = this.#streams.get(stream) ?? { decoder: new TextDecoder() };
    this.#streams.set(stream, state);
    for (const [, text = "", end] of state.decoder.decode(bytes, { stream: true }).matchAll(PIECE)) {
      if (!text && !end) continue;
      const line = state.open ?? this.#newLine(stream);
      line.raw += text;
      if (line.raw.length >= LINE_LENGTH)
        line.raw = line.raw.slice(line.raw.lastIndexOf("\r", line.raw.length - 2) + 1);
      state.open = end || line.raw.length >= LINE_LENGTH ? undefined : line;
    }
    this.lines = this.lines.slice(-KEPT_LINES);
  }

  #newLine(stream: LogLine["stream"]): LogLine {
    const line = { number: ++this.#count, stream, raw: "" };
    this.lines.push(line);
    return line;
  }
}
