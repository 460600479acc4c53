import { readdir, rm } from "node:fs/promises";
import { join } from "node:path";
import { json } from "node:stream/consumers";
import { readIdentity, writeIdentity } from "../../agent/identity/file.ts";
import { openIdentity } from "../../agent/identity/open.ts";
import { pinServer } from "../../agent/upgrade/pinned-server.ts";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { formatJoinString, type JoinDetails, parseJoinString } from "../../schemas/protocol/join-string.ts";
import { ignoring, isSystemError } from "../../system/bugs.ts";
import { lockFolder } from "../../system/folder-lock.ts";
import { Installation } from "../../system/releases/installation.ts";
import { packageFolder } from "../../system/version.ts";
import { readLines } from "../line-file.ts";
import { createLogger } from "../logger.ts";
import { escapeControls, print, printToStderr } from "../terminal.ts";
import { parseTokenLine } from "../tokens/token-file.ts";
import { runAsOwnerOf } from "./as-owner.ts";

export const JOIN_FILE = "muster-join.txt";

/** Windows hides a name's extension, so people add a second. */
const JOIN_FILE_NAMES = /^muster-join(\.txt){0,2}$/i;
/** The string itself, a spreadsheet's cell, or the whole command that `muster token create` prints. */
const JOIN_LINE = /^(?:.*--join[ =]+|[,;\s]*)(?:["'\p{Pi}](muster.*)["'\p{Pf}]|(muster.*?))[,;\s]{0,64}$/u;
const INSTALL_LINE = /\bMUSTER_JOIN=(\S+)\s+sh\s+-c\s/;
const MAX_LINE_LENGTH = 4096;

interface JoinFile {
  server?: Omit<JoinDetails, "token">;
  token?: string;
}

/** Reads a file that holds one join string, or one token. An error never quotes it. */
export async function readJoinFile(path: string): Promise<JoinFile> {
  const lines = (await readLines(path, "the join file")).filter(({ text }) => /[^\s,;"]/.test(text));
  const [line] = lines;
  if (!line || lines.length > 1 || line.text.length > MAX_LINE_LENGTH) {
    const fault = lines.length > 1 ? `has ${lines.length} lines` : line ? "has too long a line" : "is empty";
    throw new Problem(`${path} ${fault}. Save it as plain text, with this machine's one join string on one line.`);
  }
  if (!/:\/\/|:\d+\//.test(line.text)) return { token: parseTokenLine(path, line, true).token };
  const [, quoted, bare] = JOIN_LINE.exec(INSTALL_LINE.exec(line.text)?.[1] ?? line.text) ?? [];
  try {
    const { token, ...server } = parseJoinString(quoted ?? bare ?? "");
    return { server, token };
  } catch (error) {
    throw new Problem(`${path}, line ${line.number}: ${messageOf(error)}`);
  }
}

async function joinFilesIn(folder: string): Promise<string[]> {
  const names = (await readdir(folder).catch(ignoring(isSystemError))) ?? [];
  return names.filter((name) => JOIN_FILE_NAMES.test(name)).map((name) => join(folder, name));
}

/** What the join files say, and their names for errors. */
type Taken = JoinFile & { named: string };

async function save(stateDir: string, { named, token, ...taken }: Taken): Promise<void> {
  const lock = lockFolder(stateDir, "agent", "--state-dir");
  try {
    const server = taken.server ?? (await readIdentity(stateDir))?.server;
    if (!server) throw new Problem(`${named} holds a token, but no server is known. Write the whole join string.`);
    const store = await openIdentity({ stateDir, join: formatJoinString({ ...server, token }), log: createLogger() });
    // For a host that has joined, opening carries on past a full disk. Here that would lose the token.
    await writeIdentity(stateDir, store.current);
  } finally {
    lock.release();
  }
}

/** The part of `takeJoin` that runs as the state folder's owner. */
export async function saveJoin({ stateDir }: { stateDir: string }): Promise<void> {
  await save(stateDir, (await json(process.stdin)) as Taken);
}

/**
 * Moves the join files in these folders into the state folder, with no network. One may name the server and another
 * hold the token. They are deleted only once that is on disk, so this can be cut short and run again.
 */
export async function takeJoin(folders: string[], { stateDir }: { stateDir: string }): Promise<void> {
  const paths = (await Promise.all(folders.map(joinFilesIn))).flat();
  if (paths.length === 0) return;
  const files = await Promise.all(paths.map(readJoinFile));
  const named = paths.join(" and ");
  const tokens = new Set(files.flatMap(({ token }) => token ?? []));
  const servers = files.flatMap(({ server }) => server ?? []);
  if (tokens.size > 1 || new Set(servers.map(({ fingerprint }) => fingerprint)).size > 1) {
    throw new Problem(`${named} hold different tokens, or name different servers. Delete the one that is wrong.`);
  }

  const taken = { named, server: servers.at(-1), token: [...tokens][0] };
  process.exitCode = runAsOwnerOf(stateDir, "save-join", JSON.stringify(taken));
  if (process.exitCode === undefined) await save(stateDir, taken);
  if (process.exitCode) return;
  const installation = Installation.holding(packageFolder);
  if (installation && taken.server && process.geteuid?.() === 0) await pinServer(installation, taken.server);

  for (const path of paths) {
    await rm(path).then(
      () => print(escapeControls(`Took ${path}, and deleted it.`)),
      (error: unknown) =>
        printToStderr(`Took ${path}, but cannot delete it (${messageOf(error)}). Delete it yourself.`),
    );
  }
}
