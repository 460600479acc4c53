import { randomBytes } from "node:crypto";
import { chmod, readFile } from "node:fs/promises";
import { join } from "node:path";
import { writeDurably } from "../../system/durable-file.ts";

const PASSWORD = /^[0-9a-f]{64}$/;

/**
 * mongod's --keyFile, whose text is the password of its built-in user. No user is stored with the data, so the file can
 * be lost or replaced between runs, and there is no moment at which mongod is open while a first user is made.
 */
export function passwordPath(folder: string): string {
  return join(folder, "password");
}

/** Undefined if there is none, as for a mongod that an older Muster started. */
export async function readPassword(folder: string): Promise<string | undefined> {
  try {
    return PASSWORD.exec(await readFile(passwordPath(folder), "utf8"))?.[0];
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code === "ENOENT") return undefined;
    throw error;
  }
}

/** Makes the file if it is missing or damaged. No mongod may be running. */
export async function preparePassword(folder: string, known: string | undefined): Promise<string> {
  const saved = await readPassword(folder);
  const password = known ?? saved ?? randomBytes(32).toString("hex");
  if (password !== saved) await writeDurably(passwordPath(folder), password);
  // mongod refuses a file that others can read, which a copy of the folder may have become.
  else await chmod(passwordPath(folder), 0o600);
  return password;
}
