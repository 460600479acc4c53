import { existsSync, realpathSync } from "node:fs";
import { delimiter, join } from "node:path";
import { shellWord } from "../schemas/text.ts";

/** How to run this very program from a fresh shell: `muster` if that leads here, otherwise by its whole path. */
export function musterCommand(): string {
  const script = realpathSync(process.argv[1] as string);
  // npm adds node_modules/.bin to the PATH of its scripts alone.
  const folders = (process.env.PATH ?? "").split(delimiter).filter((folder) => !folder.includes("node_modules"));
  const found = folders.map((folder) => join(folder, "muster")).find((path) => existsSync(path));
  return found && realpathSync(found) === script ? "muster" : `${shellWord(process.execPath)} ${shellWord(script)}`;
}
