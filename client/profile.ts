import { existsSync } from "node:fs";
import { join } from "node:path";
import { Problem } from "../schemas/errors.ts";
import { describeFaults } from "../schemas/fields.ts";
import { type Profile, profile } from "../schemas/profile.ts";
import { readTextFile } from "../system/text-file.ts";
import { defaultDataDir } from "../system/user-folders.ts";

const PROFILE_BYTES = 64 * 1024;
const ADVICE = "Copy admin.json from the server's data folder again.";

/** The admin's profile of a server on this machine. */
export function localProfilePath(dataDir = process.env.MUSTER_DATA_DIR || defaultDataDir): string {
  const path = join(dataDir, "admin.json");
  if (existsSync(path)) return path;
  throw new Problem(
    `There is no server's profile at ${path}. Start a server with \`muster up\`, ` +
      "or name a profile with --profile or MUSTER_PROFILE.",
  );
}

/** Reads a profile: from this file, else the one that MUSTER_PROFILE names, else the local server's. */
export async function loadProfile(path = process.env.MUSTER_PROFILE || localProfilePath()): Promise<Profile> {
  const text = await readTextFile(path, "the profile", PROFILE_BYTES);
  let json: unknown;
  try {
    json = JSON.parse(text);
  } catch {
    // The parser's message could quote the secret.
    throw new Problem(`The profile ${path} is not JSON. ${ADVICE}`);
  }
  const parsed = profile.safeParse(json);
  if (!parsed.success)
    throw new Problem(`The profile ${path} is not valid (${describeFaults(parsed.error)}). ${ADVICE}`);
  return parsed.data;
}
