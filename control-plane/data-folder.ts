import assert from "node:assert";
import { existsSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import pLimit from "p-limit";
import { z } from "zod";
import { type Profile, profileFrom } from "../schemas/entities/profile.ts";
import { messageOf, Problem } from "../schemas/errors.ts";
import { ignoring, isProblem, isSystemError } from "../system/bugs.ts";
import { writeDurably } from "../system/durable-file.ts";
import { type Authority, newAuthorityPem, parseAuthorities } from "./access/certificate-authority.ts";
import { type KeyCredential, newKeyCredential } from "./access/keys.ts";

const FORMAT_VERSION = 1;
const RESTORE = "Restore it from a backup.";

/** This file is in the folder for as long as a restore into it has not finished. */
export const RESTORE_MARK = "restore-unfinished";

const versioned = z.object({ format: z.int() });

/** What a server keeps beside its database. */
export interface DataFolder {
  /** As in ca-key.pem: one, or during a rotation the old one and then the new. */
  authorities: Authority[];
  /** Also brings ca.pem and admin.json into line. */
  saveAuthorities(authorities: Authority[]): Promise<void>;
  admin: KeyCredential;
  /** The credential in admin.json as it is now, if that can be read. */
  localAdmin(): Promise<KeyCredential | undefined>;
  /** Writes the first admin's profile, once the addresses are known. Its key lasts across restarts. */
  saveAdminProfile(urls: string[]): Promise<void>;
}

async function load<Value>(path: string, parse: (text: string) => Value, advice: string): Promise<Value> {
  const text = await readFile(path, "utf8").catch((cause: unknown) => {
    throw new Problem(`Cannot read ${path} (${messageOf(cause)}). ${advice}`, { cause });
  });
  try {
    return parse(text);
  } catch {
    // The parser's message could quote a secret.
    throw new Problem(`${path} is damaged. ${advice}`);
  }
}

/** Writes only what differs, so that a server whose disk is full can still start. */
export async function saveFile(path: string, content: string, mode?: number): Promise<void> {
  if ((await readFile(path, "utf8").catch(ignoring(isSystemError))) === content) return;
  await writeDurably(path, content, mode).catch((cause: unknown) => {
    throw new Problem(`Cannot write ${path} (${messageOf(cause)}). Free some space, or make the folder writable.`, {
      cause,
    });
  });
}

function asJson(value: unknown): string {
  return `${JSON.stringify(value, null, 2)}\n`;
}

/** The format is read first and alone, since another may differ in everything else. */
async function refuseOtherFormat(path: string): Promise<void> {
  const { format } = await load(path, (text) => versioned.parse(JSON.parse(text)), RESTORE);
  if (format === FORMAT_VERSION) return;
  throw new Problem(`${path} is in format ${format}, and this Muster reads ${FORMAT_VERSION}. Upgrade Muster.`);
}

export function refuseUnfinishedRestore(folder: string): void {
  if (!existsSync(join(folder, RESTORE_MARK))) return;
  throw new Problem(`A restore into ${folder} did not finish. Run the same \`muster restore\` again.`);
}

/** Outside clients need both CAs during a rotation. The newest comes first, since a profile pins only its first. */
async function publish(path: string, authorities: Authority[]): Promise<void> {
  const published = (await readFile(path, "utf8").catch(ignoring(isSystemError))) ?? "";
  const certificates = await Promise.all(authorities.toReversed().map((each) => each.publicCertificate(published)));
  await saveFile(path, certificates.join(""), 0o644);
}

/** Opens the folder, and fills it at the first start. A CA that has gone missing is never replaced silently. */
export async function openDataFolder(folder: string, { publishCa = true } = {}): Promise<DataFolder> {
  refuseUnfinishedRestore(folder);
  const serverPath = join(folder, "server.json");
  const authorityPath = join(folder, "ca-key.pem");
  const certificatePath = join(folder, "ca.pem");
  const adminPath = join(folder, "admin.json");
  if (![serverPath, authorityPath, certificatePath, adminPath].some(existsSync)) {
    await saveFile(authorityPath, await newAuthorityPem());
  }
  if (!existsSync(serverPath) && existsSync(authorityPath)) {
    await saveFile(serverPath, asJson({ format: FORMAT_VERSION }));
  }

  if (existsSync(serverPath)) await refuseOtherFormat(serverPath);
  const authorities = await load(authorityPath, parseAuthorities, `Every host trusts that CA. ${RESTORE}`);
  if (publishCa) await publish(certificatePath, authorities);

  const readAdmin = (): Promise<Profile> =>
    load(adminPath, (text) => profileFrom(JSON.parse(text), assert.fail), "Delete it, and a new admin key is made.");
  const { key_id, secret } = existsSync(adminPath) ? await readAdmin() : newKeyCredential();
  const mutex = pLimit(1);
  let adminUrls: string[] | undefined;

  async function saveAdmin(inForce: Authority[]): Promise<void> {
    if (!adminUrls) return;
    // `muster keys recover` may have put another key there since the start.
    const admin = (await readAdmin().catch(ignoring(isProblem))) ?? { key_id, secret };
    const ca = (inForce.at(-1) as Authority).certificate;
    await saveFile(
      adminPath,
      asJson({ urls: adminUrls, ca, key_id: admin.key_id, secret: admin.secret } satisfies Profile),
    );
  }

  const opened: DataFolder = {
    authorities,
    admin: { key_id, secret },
    localAdmin: () => readAdmin().catch(ignoring(isProblem)),
    saveAuthorities: (inForce) =>
      mutex(async () => {
        await saveFile(authorityPath, inForce.map((each) => each.toPem()).join(""));
        await publish(certificatePath, inForce);
        await saveAdmin(inForce);
        opened.authorities = inForce;
      }),
    saveAdminProfile(urls) {
      adminUrls = urls;
      return mutex(() => saveAdmin(opened.authorities));
    },
  };
  return opened;
}
