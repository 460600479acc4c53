import { MusterError } from "../../schemas/errors.ts";
import { settled } from "../bugs.ts";
import { type Packed, pack, unpack } from "../compression.ts";

/*
 * The body of each request and reply is a run of frames: one of JSON, and then any pieces. A frame starts with a byte
 * that is 1 if it is deflated, and three bytes of length.
 */
export const FRAME_HEAD_BYTES = 4;
const LARGEST_FRAME_BYTES = 256 * 1024;
const WRITE_AFTER_MS = 100;

export function malformed(): MusterError {
  return new MusterError("invalid_request", "The body is not a run of whole frames within their limits.");
}

export function encodeFrames(frames: Packed[]): Buffer {
  return Buffer.concat(
    frames.flatMap(({ data, deflated }) => {
      const head = Buffer.allocUnsafe(FRAME_HEAD_BYTES);
      head.writeUInt32BE((deflated ? 2 ** 24 : 0) + data.length);
      return [head, data];
    }),
  );
}

export async function encodeBody(head: object, pieces: Packed[] = []): Promise<Buffer> {
  return encodeFrames([await pack(Buffer.from(JSON.stringify(head))), ...pieces]);
}

async function* readFrames(chunks: AsyncIterable<Buffer>, mostBytes: number): AsyncGenerator<Packed> {
  let held: Buffer[] = [];
  let heldBytes = 0;
  let wanted = FRAME_HEAD_BYTES;
  let total = 0;
  for await (const chunk of chunks) {
    held.push(chunk);
    heldBytes += chunk.length;
    total += chunk.length;
    if (total > mostBytes) throw malformed();
    if (heldBytes < wanted) continue;
    let rest = held.length === 1 ? chunk : Buffer.concat(held);
    for (wanted = FRAME_HEAD_BYTES; rest.length >= wanted; wanted = FRAME_HEAD_BYTES) {
      wanted += rest.readUIntBE(1, 3);
      if (rest.readUInt8() > 1 || wanted > LARGEST_FRAME_BYTES) throw malformed();
      if (rest.length < wanted) break;
      yield { data: rest.subarray(FRAME_HEAD_BYTES, wanted), deflated: rest.readUInt8() === 1 };
      rest = rest.subarray(wanted);
    }
    [held, heldBytes] = [rest.length > 0 ? [rest] : [], rest.length];
  }
  if (heldBytes > 0) throw malformed();
}

/** Reads the JSON's text, and leaves the pieces to be read as they arrive. */
export async function decodeBody(
  chunks: AsyncIterable<Buffer>,
  mostBytes: number,
): Promise<{ head: Buffer; pieces: AsyncIterable<Packed> }> {
  const frames = readFrames(chunks, mostBytes);
  const first = await frames.next();
  const head = first.done ? undefined : unpack(first.value, LARGEST_FRAME_BYTES);
  if (!head) throw malformed();
  return { head, pieces: frames };
}

/** Writes items together, but each soon after it arrives, so that all are kept even if the rest never comes. */
export async function writeAsTheyCome<Item>(
  items: AsyncIterable<Item>,
  write: (batch: Item[]) => Promise<void>,
): Promise<void> {
  const waiting: Item[] = [];
  let timer: NodeJS.Timeout | undefined;
  let written = Promise.resolve();
  function flush(): void {
    clearTimeout(timer);
    timer = undefined;
    written = written.then(() => (waiting.length > 0 ? write(waiting.splice(0)) : undefined));
    void settled(written);
  }
  try {
    for await (const item of items) {
      waiting.push(item);
      timer ??= setTimeout(flush, WRITE_AFTER_MS);
    }
  } finally {
    flush();
    await written;
  }
}
