import { createReadStream } from "node:fs";
import { buffer } from "node:stream/consumers";
import { legacyHookDecode } from "@exodus/bytes/encoding-lite.js";
import { messageOf, Problem } from "../schemas/errors.ts";

/** Reads a file that a person wrote: UTF-8, or UTF-16 with a byte order mark. `what` names it in errors. */
export async function readTextFile(path: string, what: string, maxBytes: number): Promise<string> {
  const bytes = await buffer(createReadStream(path, { end: maxBytes })).catch((cause: unknown) => {
    throw new Problem(`Cannot read ${what} ${path} (${messageOf(cause)}). Check the path and its permissions.`, {
      cause,
    });
  });
  if (bytes.length > maxBytes) {
    throw new Problem(`${path} is over ${maxBytes} bytes, the limit for ${what}. Check that it is the right file.`);
  }
  return legacyHookDecode(bytes);
}
