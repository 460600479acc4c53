import { promisify } from "node:util";
import { deflateRaw, inflateRawSync } from "node:zlib";
import type { LogPart } from "../schemas/entities/task.ts";

const SHORTEST_WORTH_IT = 128;
const SAMPLES = 512;
/** Samples of random bytes make `SAMPLES² / 512` equal pairs, give or take 5%. */
const RANDOM_PAIRS = 1.25 * (SAMPLES ** 2 / 512);
const LEVEL = 3;
const deflate = promisify(deflateRaw);

/** Bytes as they are sent and stored: a raw DEFLATE stream, or as they were if that is no shorter. */
export interface Packed {
  data: Buffer;
  deflated: boolean;
}

/** Trying to compress random bytes costs fifty times as much as hashing them, so a sample decides. */
function looksRandom(data: Buffer): boolean {
  if (data.length < SAMPLES) return false;
  const counts = new Uint16Array(256);
  let pairs = 0;
  for (let sample = 0; sample < SAMPLES; sample++) {
    const byte = data[Math.floor((sample * data.length) / SAMPLES)] as number;
    pairs += (counts[byte] as number)++;
  }
  return pairs < RANDOM_PAIRS;
}

export async function pack(data: Buffer): Promise<Packed> {
  if (data.length < SHORTEST_WORTH_IT || looksRandom(data)) return { data, deflated: false };
  const smaller = await deflate(data, { level: LEVEL, chunkSize: data.length });
  return smaller.length < data.length ? { data: smaller, deflated: true } : { data, deflated: false };
}

/** Undefined if the data is damaged, or would be longer than `mostBytes`. */
export function unpack({ data, deflated }: Packed, mostBytes: number): Buffer | undefined {
  if (!deflated) return data.length <= mostBytes ? data : undefined;
  try {
    return inflateRawSync(data, { maxOutputLength: Math.max(1, mostBytes) });
  } catch (error) {
    if (/^(Z_|ERR_BUFFER_TOO_LARGE)/.test(`${(error as NodeJS.ErrnoException).code}`)) return undefined;
    throw error;
  }
}

export async function packLogPart(
  { stream, console }: Pick<LogPart, "stream" | "console">,
  bytes: Buffer,
): Promise<LogPart> {
  const { data, deflated } = await pack(bytes);
  return {
    stream,
    ...(console && { console }),
    data: data.toString("base64"),
    ...(deflated && { encoding: "deflate" }),
  };
}
