import { existsSync } from "node:fs";
import { chmod, chown, realpath, stat } from "node:fs/promises";
import { join } from "node:path";
import { type Profile, profileFrom } from "../schemas/entities/profile.ts";
import { Problem } from "../schemas/errors.ts";
import { ignoring, isProblem, isSystemError } from "../system/bugs.ts";
import { writeDurably } from "../system/durable-file.ts";
import { readTextFile } from "../system/text-file.ts";
import { defaultDataDir } from "../system/user-folders.ts";
import { LiveProfile } from "./transport/live-profile.ts";

const PROFILE_BYTES = 64 * 1024;
const ADVICE = "Copy the whole of it again, from `muster keys create` or admin.json in the server's data folder.";
const LINE_PREFIX = "musterprofile_";
/** A profile or a secret, or a damaged piece of one, where a path was expected. */
const SECRET_LOOKING = /muster(profile|key)_|^\s*\{|[\w-]{64}/;

/** A profile as one word, for a variable. The secret comes first, so a copy that has lost its start lacks it. */
export function formatProfile({ secret, key_id, urls, ca }: Profile): string {
  return LINE_PREFIX + Buffer.from(JSON.stringify({ secret, key_id, urls, ca })).toString("base64url");
}

/** Takes JSON, or the one-line form, even if that was quoted or wrapped. No error quotes the text. */
function parseProfile(text: string, what: string): Profile {
  const word = text.replace(/[\s"']/g, "");
  const encoded = word.startsWith(LINE_PREFIX);
  let json: unknown;
  try {
    json = JSON.parse(encoded ? Buffer.from(word.slice(LINE_PREFIX.length), "base64url").toString() : text);
  } catch {
    throw new Problem(
      `${what} is ${encoded ? "damaged" : `not JSON, nor a line that starts with ${LINE_PREFIX}`}. ${ADVICE}`,
    );
  }
  return profileFrom(json, (fault) => {
    throw new Problem(`${what} is not valid (${fault}). ${ADVICE}`);
  });
}

/** The admin's profile of a server on this machine. */
export function localProfilePath(dataDir = process.env.MUSTER_DATA_DIR || defaultDataDir): string {
  const path = join(dataDir, "admin.json");
  if (existsSync(path)) return path;
  throw new Problem(
    `There is no server's profile at ${path}. Start a server with \`muster up\`, ` +
      "or name a profile with --profile or MUSTER_PROFILE.",
  );
}

/** Reads a profile, given by its path or in full. By default: MUSTER_PROFILE, else the local server's. */
export async function loadProfile(source = process.env.MUSTER_PROFILE || localProfilePath()): Promise<Profile> {
  if (SECRET_LOOKING.test(source) && !existsSync(source)) {
    return parseProfile(source, "The value of --profile or MUSTER_PROFILE names no file, and as a profile it");
  }
  return parseProfile(await readTextFile(source, "the profile", PROFILE_BYTES), `The profile ${source}`);
}

/** Puts a new CA in a profile's file, in the form that it has. Only a file that is this user's, and writable, is changed. */
async function saveCa(source: string, { ca, key_id }: Profile): Promise<boolean> {
  const path = await realpath(source);
  const file = await stat(path);
  if (!file.isFile()) return false;
  const text = await readTextFile(path, "the profile", PROFILE_BYTES);
  const stored = parseProfile(text, `The profile ${path}`);
  if (stored.ca === ca) return true;
  if (stored.key_id !== key_id || file.uid !== (process.getuid?.() ?? file.uid) || !(file.mode & 0o200)) return false;
  const isJson = text.trimStart().startsWith("{");
  await writeDurably(
    path,
    `${isJson ? JSON.stringify({ ...JSON.parse(text), ca }, null, 2) : formatProfile({ ...stored, ca })}\n`,
  );
  await chown(path, file.uid, file.gid);
  await chmod(path, file.mode);
  return true;
}

/** Like `loadProfile`. If the profile is in a file, that is updated when the fleet's CA is replaced. */
export async function openProfile(source = process.env.MUSTER_PROFILE || localProfilePath()): Promise<LiveProfile> {
  const save = async (updated: Profile): Promise<boolean> =>
    existsSync(source) && ((await saveCa(source, updated).catch(ignoring(isSystemError, isProblem))) ?? false);
  return new LiveProfile(await loadProfile(source), save);
}
