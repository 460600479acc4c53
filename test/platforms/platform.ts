import { execFile } from "node:child_process";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";

/** The folder of a platform that fetch.sh knows. The first call builds it. */
export async function fetchPlatform(name: string) {
  const { stdout } = await promisify(execFile)(fileURLToPath(new URL("fetch.sh", import.meta.url)), [name]);
  return stdout.trim();
}
