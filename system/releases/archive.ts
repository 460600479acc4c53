// An archive is compressed with Brotli. Its first line is an index in JSON, and the files follow in that order.
import { createHash } from "node:crypto";
import { existsSync } from "node:fs";
import { mkdir, open, readFile, rm } from "node:fs/promises";
import { dirname, join } from "node:path";
import { Readable } from "node:stream";
import { brotliDecompressSync } from "node:zlib";
import pLimit from "p-limit";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { ignoring, isLibraryError, isSystemError } from "../bugs.ts";
import { writeDurably } from "../durable-file.ts";
import { tryIgnoring } from "../try.ts";
import { COMMAND, type Installation } from "./installation.ts";

/** Several times today's size, compressed or not. */
const MAX_ARCHIVE_BYTES = 128 * 2 ** 20;
const FILES_AT_ONCE = 16;

interface Index {
  version: string;
  files: [path: string, size: number][];
}

export async function readArchive(source: AsyncIterable<Buffer>): Promise<Buffer> {
  const chunks: Buffer[] = [];
  let bytes = 0;
  for await (const chunk of source) {
    bytes += chunk.length;
    if (bytes > MAX_ARCHIVE_BYTES) throw new Problem("The download is too large to be Muster. Nothing was installed.");
    chunks.push(chunk);
  }
  return Buffer.concat(chunks);
}

/** Nothing is parsed until the digest has matched. */
function filesOf(archive: Buffer, sha256: string): { version: string; files: Map<string, Buffer> } {
  const isDamage = (error: unknown): boolean => isLibraryError(error) || error instanceof RangeError;
  const content = tryIgnoring(isDamage, () => brotliDecompressSync(archive, { maxOutputLength: MAX_ARCHIVE_BYTES }));
  if (!content || createHash("sha256").update(content).digest("hex") !== sha256) {
    throw new Problem("The download was cut short or altered: its digest is wrong. Nothing was installed. Try again.");
  }
  let offset = content.indexOf("\n") + 1;
  const index = JSON.parse(content.toString("utf8", 0, offset)) as Index;
  const version = `${index.version}+${sha256.slice(0, 12)}`;
  const files = new Map<string, Buffer>();
  for (const [path, size] of index.files) {
    files.set(path, content.subarray(offset, offset + size));
    offset += size;
  }
  // With these, the copy knows its version, and can be a server that hands itself out.
  files.set("dist/release/release.json", Buffer.from(JSON.stringify({ version, sha256 })));
  files.set("dist/release/archive.br", archive);
  return { version, files };
}

async function writeUnlessSame(path: string, content: Buffer, mode: number): Promise<void> {
  if ((await readFile(path).catch(ignoring(isSystemError)))?.equals(content)) return;
  await mkdir(dirname(path), { recursive: true });
  await writeDurably(path, Readable.from([content]), mode);
}

/**
 * Verifies an archive, puts its files on disk for good, and returns its version. No link is changed, so what a kill
 * leaves is never run. A release that is there already is repaired.
 */
export async function unpack(archive: Buffer, sha256: string, installation: Installation): Promise<string> {
  const { version, files } = filesOf(archive, sha256);
  const folder = installation.folderOf(version);
  const isNew = !existsSync(folder);
  const limit = pLimit(FILES_AT_ONCE);
  // The agent's user must be able to read it, whatever the caller's umask.
  process.umask(0o022);
  const writes = [...files].map(([path, content]) =>
    limit(writeUnlessSame, join(folder, path), content, path === COMMAND ? 0o755 : 0o644),
  );
  const failed = (await Promise.allSettled(writes)).find((outcome) => outcome.status === "rejected");
  if (!failed) {
    await syncFolders(folder, [...files.keys()]);
    return version;
  }
  if (isNew) await rm(folder, { recursive: true, force: true }).catch(ignoring(isSystemError));
  const cause = (failed.reason as NodeJS.ErrnoException).code ?? messageOf(failed.reason);
  throw new Problem(`Cannot write to ${installation.home} (${cause}). Free some space, or make it writable.`);
}

/** A folder that holds only other folders has not been synced with any file. */
async function syncFolders(root: string, paths: string[]): Promise<void> {
  const folders = new Set([dirname(root)]);
  for (const path of paths) for (let at = path; at !== "."; at = dirname(at)) folders.add(join(root, dirname(at)));
  for (const path of folders) {
    const folder = await open(path, "r");
    await folder.sync().finally(() => folder.close());
  }
}
