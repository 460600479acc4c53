import { existsSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { dirname, join, resolve } from "node:path";
import { z } from "zod";
import { fingerprintOf } from "../../client/transport/pinning.ts";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { describeFaults, id, labels, name, opaque, secret } from "../../schemas/fields.ts";
import { writeDurably } from "../../system/durable-file.ts";
import { readTextFile } from "../../system/text-file.ts";
import { defaultStateDir } from "../../system/user-folders.ts";

const FORMAT = 1;
const MAX_BYTES = 1024 * 1024;
const digest = z.string().regex(/^[0-9a-f]{64}$/);

const server = z
  .object({
    urls: z.array(z.url({ protocol: /^(mqtts|wss|https)$/ })).min(1),
    fingerprint: digest,
    /** Saved once the server is pinned. Until then, nothing has been sent to it. */
    ca: z.string().optional(),
    /** The CAs that this one has replaced. They are never trusted again, but a join string may still name one. */
    former_fingerprints: z.array(digest).optional(),
    /** The addresses that the servers have announced since the join. */
    learnt_urls: z.array(z.url({ protocol: /^(mqtts|wss)$/ })).optional(),
  })
  .refine(({ ca, fingerprint }) => !ca || fingerprintOf(ca) === fingerprint, "the CA does not fit its fingerprint");

const identity = z.object({
  host_id: id.optional(),
  instance_id: opaque(8, 128),
  secret,
  /** While this is here a rotation is unconfirmed, and the server may hold either secret. */
  next_secret: secret.optional(),
  /** Kept only until the server has answered for it. */
  token: opaque(1, 256).optional(),
  /** Recognises a join string that stays in a service's settings after it has done its work. */
  used_token_sha256: digest.optional(),
  name: name.optional(),
  labels: labels.optional(),
  hardware: z.record(z.string(), z.string()),
  server,
});

/** What a reset leaves. The secret is made at the next start, so each copy of a disk image gets its own. */
const blank = z.strictObject({ reset: z.literal(true), server });

export type KnownServer = z.infer<typeof server>;
export type Identity = z.infer<typeof identity>;
export type BlankIdentity = z.infer<typeof blank>;

export const identityPath = (stateDir: string): string => join(stateDir, "identity.json");
export const devicesPath = (stateDir: string): string => join(stateDir, "devices.json");

/** For error messages. Without its folder, the bare command could reset another agent on the same machine. */
export function resetCommand(stateDir: string): string {
  const folder = resolve(stateDir);
  return `\`muster agent reset\`${folder === defaultStateDir ? "" : ` with --state-dir ${folder}`}`;
}

function lostIdentity(path: string, fault: string): Problem {
  return new Problem(
    `The identity file ${path} ${fault}. Restore it from a backup, or run ${resetCommand(dirname(path))} ` +
      "and join again. Joining with a recovery token keeps this host's id and its devices' ids.",
  );
}

function parse(path: string, text: string): Identity | BlankIdentity {
  const damaged = (how: string): Problem => lostIdentity(path, `is damaged (${how})`);
  let content: Record<string, unknown>;
  try {
    content = { ...JSON.parse(text) };
  } catch {
    // The parser's own message quotes the text, which holds the secret.
    throw damaged(text.trim() ? "it is not JSON" : "it is empty");
  }
  const { format, ...fields } = content;
  if (typeof format === "number" && format > FORMAT) {
    throw new Problem(`${path} has format ${format}, and this agent reads format ${FORMAT}. Upgrade Muster.`);
  }
  if (format !== FORMAT) throw damaged("it names no known format");
  const parsed = ("reset" in fields ? blank : identity).safeParse(fields);
  if (!parsed.success) throw damaged(describeFaults(parsed.error));
  return parsed.data;
}

/** Undefined only for a folder that no agent has used. An identity that is damaged or has vanished is a Problem. */
export async function readIdentity(stateDir: string): Promise<Identity | BlankIdentity | undefined> {
  const path = identityPath(stateDir);
  try {
    return parse(path, await readTextFile(path, "the identity file", MAX_BYTES));
  } catch (error) {
    if (((error as Error).cause as NodeJS.ErrnoException | undefined)?.code !== "ENOENT") throw error;
  }
  if (!existsSync(devicesPath(stateDir))) return undefined;
  throw lostIdentity(path, "is missing, though devices.json shows that an agent has run here");
}

function cannotSave(path: string): (cause: unknown) => never {
  return (cause) => {
    throw new Problem(`Cannot save ${path} (${messageOf(cause)}). Free some space, or make the folder writable.`, {
      cause,
    });
  };
}

export async function writeIdentity(stateDir: string, content: Identity | BlankIdentity): Promise<void> {
  const path = identityPath(stateDir);
  await writeDurably(path, `${JSON.stringify({ format: FORMAT, ...content }, null, 2)}\n`).catch(cannotSave(path));
}

/** Copies a file, whatever it holds, to a new name beside it. Returns that name, or undefined if there is no file. */
export async function backUp(path: string): Promise<string | undefined> {
  if (!existsSync(path)) return undefined;
  let number = 1;
  while (existsSync(`${path}.backup-${number}`)) number++;
  const backup = `${path}.backup-${number}`;
  await readFile(path, "utf8")
    .then((content) => writeDurably(backup, content))
    .catch(cannotSave(backup));
  return backup;
}
