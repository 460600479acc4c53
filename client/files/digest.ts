import { createHash } from "node:crypto";
import type { PathLike } from "node:fs";
import { type FileHandle, open } from "node:fs/promises";
import type { FileDigest } from "../../schemas/protocol/pieces.ts";

const READ_BYTES = 1024 * 1024;

export async function withFile<T>(
  path: PathLike,
  flags: number | string,
  use: (file: FileHandle) => Promise<T>,
): Promise<T> {
  const file = await open(path, flags);
  try {
    return await use(file);
  } finally {
    await file.close();
  }
}

/** Fills the buffer from a position. Returns the part that it filled, which is shorter only at the file's end. */
export async function readInto(file: FileHandle, buffer: Buffer, position: number): Promise<Buffer> {
  let filled = 0;
  while (filled < buffer.length) {
    const { bytesRead } = await file.read(buffer, filled, buffer.length - filled, position + filled);
    if (bytesRead === 0) break;
    filled += bytesRead;
  }
  return buffer.subarray(0, filled);
}

/** Node's own SHA-256 is used for files: it is over ten times as fast as one in JavaScript. */
export function digestFile(path: PathLike): Promise<FileDigest> {
  return withFile(path, "r", async (file) => {
    const hash = createHash("sha256");
    const bytes = Math.min(READ_BYTES, (await file.stat()).size + 1);
    // One buffer fills while the other is hashed.
    let [filling, hashing] = [Buffer.allocUnsafe(bytes), Buffer.allocUnsafe(bytes)];
    let chunk = await readInto(file, hashing, 0);
    let size = chunk.length;
    while (chunk.length === bytes) {
      const next = readInto(file, filling, size);
      hash.update(chunk);
      chunk = await next;
      size += chunk.length;
      [filling, hashing] = [hashing, filling];
    }
    return { sha256: hash.update(chunk).digest("hex"), size };
  });
}
