import { lstat, mkdir, rm, stat } from "node:fs/promises";
import { connect } from "node:net";
import { dirname, join } from "node:path";
import { Problem } from "../../schemas/errors.ts";

// Socket paths end near 104 bytes, mongod splits its addresses at commas, and the driver decodes "%" more than once.
const USABLE_PATH = /^[\w./-]{1,100}$/;

/**
 * Where the mongod for `folder` listens: in that folder if its path allows, else in a private one under /tmp.
 * The answer is the same at every start.
 */
export async function prepareSocket(folder: string): Promise<string> {
  const beside = join(folder, "mongod.sock");
  if (USABLE_PATH.test(beside)) return beside;

  const user = process.getuid?.();
  const { dev, ino } = await stat(folder, { bigint: true });
  const shortFolder = `/tmp/muster-${user}-${dev}-${ino}`;
  await mkdir(shortFolder, { recursive: true, mode: 0o700 });
  const found = await lstat(shortFolder);
  if (!found.isDirectory() || found.uid !== user || (found.mode & 0o077) !== 0) {
    throw new Problem(
      `MongoDB's socket belongs in ${shortFolder}, but that folder is not private to this user. ` +
        "Remove it, or choose a --data-dir with a short, plain path.",
    );
  }
  return join(shortFolder, "mongod.sock");
}

export async function removeSocket(folder: string, socket: string): Promise<void> {
  await rm(dirname(socket) === folder ? socket : dirname(socket), { recursive: true, force: true });
}

export function uriOf(socket: string, password: string | undefined): string {
  const address = encodeURIComponent(socket);
  return password ? `mongodb://__system:${password}@${address}/?authSource=local` : `mongodb://${address}`;
}

export function isListening(socket: string): Promise<boolean> {
  return new Promise((resolve) => {
    const probe = connect(socket, () => {
      probe.destroy();
      resolve(true);
    }).on("error", () => resolve(false));
  });
}
