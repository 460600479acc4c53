import { copyFile, readFile, stat, truncate } from "node:fs/promises";
import { ignoring, isSyntaxError, isSystemError, reportUnless } from "../../system/bugs.ts";

const MAX_LOG_BYTES = 8 * 1024 * 1024;

/** Moves a log that has outgrown its limit to `PATH.1`. mongod appends, so it carries on at the new end. */
export async function trimLog(path: string): Promise<void> {
  try {
    if ((await stat(path)).size <= MAX_LOG_BYTES) return;
    await copyFile(path, `${path}.1`).finally(() => truncate(path));
  } catch (error) {
    // A log that is missing, or cannot be copied on a full disk, is no reason to stop the database.
    reportUnless(error, isSystemError);
  }
}

/** The first error that mongod logged past byte `from`; later ones are mostly its consequences. */
export async function firstError(path: string, from: number): Promise<string | undefined> {
  const log = (await readFile(path).catch(ignoring(isSystemError))) ?? Buffer.alloc(0);
  for (const line of log.subarray(from).toString().split("\n").filter(Boolean)) {
    try {
      const { s: severity, msg, attr } = JSON.parse(line);
      if (severity !== "E" && severity !== "F") continue;
      const detail = attr?.message?.msg ?? attr?.error?.errmsg ?? attr?.error ?? attr?.reason;
      return typeof detail === "string" ? `${msg}: ${detail}` : msg;
    } catch (error) {
      reportUnless(error, isSyntaxError);
      // What comes before mongod's own logging, such as a complaint from the loader, is plain text.
      return line;
    }
  }
  return undefined;
}
