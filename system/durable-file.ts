import { open } from "node:fs/promises";
import { dirname } from "node:path";
import writeFileAtomic from "write-file-atomic";

/** Replaces a file all at once, private by default. Once this resolves, the new content survives a power cut. */
export async function writeDurably(path: string, content: string, mode = 0o600): Promise<void> {
  await writeFileAtomic(path, content, { mode });
  // The rename lasts only once its folder is synced. Windows cannot open a folder, and journals the rename itself.
  if (process.platform === "win32") return;
  const folder = await open(dirname(path), "r");
  try {
    await folder.sync();
  } finally {
    await folder.close();
  }
}
