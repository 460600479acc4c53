import { lstatSync } from "node:fs";
import { lstat, opendir } from "node:fs/promises";
import { dirname, join } from "node:path";
import { messageOf } from "../../schemas/errors.ts";
import { limits } from "../../schemas/limits.ts";
import { relativePath } from "../../schemas/task.ts";

/** With this much in paths, a `result` with the largest `output` still fits in a packet. */
const PATH_BYTES = 512 * 1024;
const MOST_REMARKS = 20;

function isRealFolder(path: string): boolean {
  try {
    return lstatSync(path).isDirectory();
  } catch {
    return false;
  }
}

/** The paths of the regular files under a folder, never through a link. Whatever is left out gets a remark. */
export async function listOutputs(outDir: string, remark: (text: string) => void): Promise<string[]> {
  const paths: string[] = [];
  let pathBytes = 0;
  let leftOut = 0;
  function leaveOut(path: string, reason: string): void {
    if (++leftOut <= MOST_REMARKS) remark(`The output ${JSON.stringify(path)} is left out: ${reason}.`);
  }

  /** Resolves with whether there is room for more. */
  async function walk(folder: string): Promise<boolean> {
    for await (const { name } of await opendir(join(outDir, folder))) {
      const path = folder ? `${folder}/${name}` : name;
      try {
        const [fault] = relativePath.safeParse(path).error?.issues ?? [];
        if (fault) throw new Error(`its name is refused (${fault.message})`);
        const file = await lstat(join(outDir, path));
        if (file.isDirectory()) {
          if (await walk(path)) continue;
          return false;
        }
        if (!file.isFile()) throw new Error("it is a link or a special file");
        if (file.size > limits.fileBytes) throw new Error(`it is over ${limits.fileBytes} bytes`);
        pathBytes += Buffer.byteLength(JSON.stringify(path));
        if (paths.length === limits.outputFiles || pathBytes > PATH_BYTES) return false;
        paths.push(path);
      } catch (error) {
        leaveOut(path, messageOf(error));
      }
    }
    return true;
  }

  try {
    if (![dirname(outDir), outDir].every(isRealFolder)) throw new Error("it was removed, or replaced by a link");
    if (!(await walk(""))) remark(`Only ${paths.length} output files are kept. Put the rest in an archive.`);
  } catch (error) {
    leaveOut("folder", messageOf(error));
  }
  if (leftOut > MOST_REMARKS) remark(`${leftOut - MOST_REMARKS} more outputs are left out.`);
  return paths.sort();
}
