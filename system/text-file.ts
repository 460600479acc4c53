import { open } from "node:fs/promises";
import { legacyHookDecode } from "@exodus/bytes/encoding-lite.js";
import { messageOf, Problem } from "../schemas/errors.ts";

const CHUNK_BYTES = 64 * 1024;

/** It may be a pipe, or have no end. A stream would take a command several milliseconds to load and start. */
async function readAtMost(path: string, bytes: number): Promise<Buffer> {
  const file = await open(path);
  try {
    const chunks: Buffer[] = [];
    for (let left = bytes; left > 0; ) {
      const { buffer, bytesRead } = await file.read(Buffer.allocUnsafe(Math.min(left, CHUNK_BYTES)));
      if (bytesRead === 0) break;
      chunks.push(buffer.subarray(0, bytesRead));
      left -= bytesRead;
    }
    return Buffer.concat(chunks);
  } finally {
    await file.close();
  }
}

/** Reads a file that a person wrote: UTF-8, or UTF-16 with a byte order mark. `what` names it in errors. */
export async function readTextFile(path: string, what: string, maxBytes: number): Promise<string> {
  const bytes = await readAtMost(path, maxBytes + 1).catch((cause: unknown) => {
    throw new Problem(`Cannot read ${what} ${path} (${messageOf(cause)}). Check the path and its permissions.`, {
      cause,
    });
  });
  if (bytes.length > maxBytes) {
    throw new Problem(`${path} is over ${maxBytes} bytes, the limit for ${what}. Check that it is the right file.`);
  }
  return legacyHookDecode(bytes);
}
