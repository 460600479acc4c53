import { opendir, realpath, stat } from "node:fs/promises";
import { dirname, sep } from "node:path";
import { messageOf } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { transferName } from "../../system/file-names.ts";

/** The limit on all paths together, so that a `result` with the largest `output` still fits in a packet. */
const PATH_BYTES = 512 * 1024;
const MOST_NOTICES = 20;
const NAME_SHOWN = 200;

export interface Output {
  /** Its path under `out/`, as the server gets it. */
  path: string;
  /** Its path on disk, as bytes, since a file name need not be valid UTF-8. */
  source: Buffer;
  size: number;
}

export interface OutputListing {
  outputs: Output[];
  /** Names the first file that holds data and cannot be kept. */
  failure?: string | undefined;
}

const quoted = (path: string): string =>
  JSON.stringify(path.length > NAME_SHOWN ? `${path.slice(0, NAME_SHOWN)}…` : path);

/** The files under an attempt's `out/`. A link is followed only to a file in the attempt's own folder. */
export async function listOutputs(outDir: string, writeNotice: (text: string) => void): Promise<OutputListing> {
  const ownFolder = Buffer.from(dirname(outDir) + sep);
  const outputs = new Map<string, Output>();
  let failure: string | undefined;
  let pathBytes = 0;
  let notices = 0;
  let full = false;

  function note(text: string): void {
    if (++notices <= MOST_NOTICES) writeNotice(text);
  }

  function fail(path: string, reason: string): void {
    const message = `The output ${quoted(path)} cannot be kept: ${reason}.`;
    failure ??= message;
    note(message);
  }

  /** Undefined for a link that leads nowhere, or out of the attempt's folder. */
  async function follow(link: Buffer): Promise<Buffer | undefined> {
    const target = await realpath(link, "buffer").catch((error: NodeJS.ErrnoException) => {
      if (!/^E(NOENT|LOOP|NOTDIR|ACCES)$/.test(error.code ?? "")) throw error;
    });
    return target && ownFolder.equals(target.subarray(0, ownFolder.length)) ? target : undefined;
  }

  async function add(path: string, source: Buffer | undefined): Promise<void> {
    const file = source && (await stat(source));
    if (!source || !file?.isFile())
      return note(`The output ${quoted(path)} is left out: it is a special file, or a link to no file of the task's.`);
    pathBytes += Buffer.byteLength(JSON.stringify(path));
    full = outputs.size === limits.outputFiles || pathBytes > PATH_BYTES;
    if (full) fail(path, `a task can have ${outputs.size} such files. Put them in an archive`);
    else if (file.size > limits.fileBytes) fail(path, `it is over the limit of ${limits.fileBytes} bytes. Split it`);
    else if (outputs.has(path)) fail(path, "another file has that name, once both are written as text. Rename one");
    else outputs.set(path, { path, source, size: file.size });
  }

  async function walk(folder: Buffer, prefix: string): Promise<void> {
    // Latin-1 keeps every byte of a name.
    for await (const entry of await opendir(folder, { encoding: "latin1" })) {
      const name = Buffer.from(entry.name, "latin1");
      const [path, source] = [prefix + transferName(name), Buffer.concat([folder, Buffer.from(sep), name])];
      try {
        if (path.length > limits.pathLength) fail(path, `its path is over ${limits.pathLength} characters. Shorten it`);
        else if (entry.isDirectory()) await walk(source, `${path}/`);
        else await add(path, entry.isSymbolicLink() ? await follow(source) : source);
      } catch (error) {
        fail(path, messageOf(error));
      }
      if (full) return;
    }
  }

  try {
    const root = await follow(Buffer.from(outDir));
    if (root) await walk(root, "");
    else note("The output folder is left out: it was removed, or replaced by a link.");
  } catch (error) {
    fail("out", messageOf(error));
  }
  if (notices > MOST_NOTICES) writeNotice(`${notices - MOST_NOTICES} more outputs are left out.`);
  return { outputs: [...outputs.values()].sort((a, b) => (a.path < b.path ? -1 : 1)), failure };
}
