import { randomUUID } from "node:crypto";
import { chmod, open, rename, rm, writeFile } from "node:fs/promises";
import { dirname } from "node:path";
import { ignoring, isSystemError } from "./bugs.ts";

/**
 * Replaces a file all at once, private by default. Once this resolves, the new content survives a power cut.
 * write-file-atomic is no use here: it takes a short write on a full disk for success, and syncs no folder.
 */
export async function writeDurably(path: string, content: string | AsyncIterable<Buffer>, mode = 0o600): Promise<void> {
  const draft = `${path}.${randomUUID()}`;
  try {
    await writeFile(draft, content, { mode, flush: true });
    // A service's umask must not hide a file that another user needs.
    if (mode & 0o077) await chmod(draft, mode);
    await rename(draft, path);
  } catch (error) {
    await rm(draft, { force: true }).catch(ignoring(isSystemError));
    throw error;
  }
  // The rename lasts only once its folder is synced. Windows cannot open a folder, and journals the rename itself.
  if (process.platform === "win32") return;
  const folder = await open(dirname(path), "r");
  try {
    await folder.sync();
  } finally {
    await folder.close();
  }
}
