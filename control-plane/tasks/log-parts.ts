// The parts of a log, as they are stored and as they are sent.
import type { LogPart } from "../../schemas/entities/task.ts";
import { MusterError } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { packLogPart, unpack } from "../../system/compression.ts";

export interface StoredPart extends Pick<LogPart, "stream" | "console"> {
  data: Buffer;
}

export function mark(text: string): StoredPart {
  return { stream: "muster", data: Buffer.from(`${text}\n`) };
}

export function toWire({ data, ...source }: StoredPart): LogPart {
  return { ...source, data: data.toString("base64") };
}

/** Compressed parts may be no larger together than plain ones could. */
export function fromWire(parts: LogPart[]): StoredPart[] {
  let room = limits.packetBytes;
  return parts.map(({ stream, console, data, encoding }) => {
    const bytes = unpack({ data: Buffer.from(data, "base64"), deflated: encoding === "deflate" }, room);
    if (!bytes) throw new MusterError("invalid_request", `parts: must inflate to at most ${limits.packetBytes} bytes.`);
    room -= bytes.length;
    return { stream, ...(console && { console }), data: bytes };
  });
}

/** Neighbours from one source are joined first, since a longer text compresses better. */
export function toCompressedWire(parts: StoredPart[]): Promise<LogPart[]> {
  const runs: (Omit<StoredPart, "data"> & { chunks: Buffer[] })[] = [];
  for (const { stream, console, data } of parts) {
    const last = runs.at(-1);
    if (last?.stream === stream && last.console === console && stream !== "muster") last.chunks.push(data);
    else runs.push({ stream, console, chunks: [data] });
  }
  return Promise.all(runs.map((run) => packLogPart(run, Buffer.concat(run.chunks))));
}

/** The bytes from `from` to `to` of parts that begin at `offset`. */
export function slice(
  parts: StoredPart[],
  offset: number,
  from: number,
  to: number,
): { kept: StoredPart[]; end: number } {
  const kept: StoredPart[] = [];
  let position = offset;
  for (const { data, ...source } of parts) {
    const wanted = data.subarray(Math.max(0, from - position), Math.max(0, to - position));
    if (wanted.length > 0) kept.push({ ...source, data: wanted });
    position += data.length;
  }
  return { kept, end: position };
}

/** A newline for each stream that these parts leave in mid-line. */
export function lineEnds(parts: StoredPart[]): StoredPart[] {
  const last = new Map(parts.map((part) => [part.stream, part.data.at(-1)]));
  return [...last].flatMap(([stream, byte]) => (byte === 10 ? [] : { stream, data: Buffer.from("\n") }));
}
