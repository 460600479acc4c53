import { chown, stat } from "node:fs/promises";
import { resolve } from "node:path";
import { loadProfile } from "../../client/profile.ts";
import { newKeyCredential } from "../../control-plane/access/keys.ts";
import type { Profile } from "../../schemas/entities/profile.ts";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { shellWord } from "../../schemas/text.ts";
import { ignoring, isProblem } from "../../system/bugs.ts";
import { writeDurably } from "../../system/durable-file.ts";
import { readTextFile } from "../../system/text-file.ts";
import { collect, withController } from "../remote/requests.ts";
import { workOutAddresses } from "../server/addresses.ts";
import type { ServerFlags } from "../server/flags.ts";
import { print, printToStderr } from "../terminal.ts";

type RecoverFlags = Pick<ServerFlags, "dataDir"> & Partial<Pick<ServerFlags, "listen" | "port">>;

const CERTIFICATE_BYTES = 64 * 1024;

async function serverUrls({ listen, port }: RecoverFlags, path: string): Promise<string[]> {
  const old =
    listen === undefined && port === undefined ? await loadProfile(path).catch(ignoring(isProblem)) : undefined;
  return old?.urls ?? [workOutAddresses(listen ?? "127.0.0.1").localUrl("mqtts", port ?? 8883)];
}

async function save(path: string, profile: Profile, ownedLike: string): Promise<void> {
  try {
    await writeDurably(path, `${JSON.stringify(profile, null, 2)}\n`);
    // Under sudo the file would be root's, and the server could not read it.
    const { uid, gid } = await stat(ownedLike);
    if (process.getuid?.() === 0) await chown(path, uid, gid);
  } catch (cause) {
    throw new Problem(`Cannot write ${path} (${messageOf(cause)}). Run this as the server's user.`, { cause });
  }
}

/** The server adopts whatever key is in admin.json: at the key's first use, or else at its own next start. */
export async function recover(flags: RecoverFlags): Promise<void> {
  const path = resolve(flags.dataDir, "admin.json");
  const caPath = resolve(flags.dataDir, "ca.pem");
  const ca = await readTextFile(caPath, "the server's CA", CERTIFICATE_BYTES);
  const profile = { urls: await serverUrls(flags, path), ca, ...newKeyCredential() };
  await save(path, profile, caPath);
  print(`The new admin key, ${profile.key_id}, is in ${path}.`);
  const [keys, { servers }] = await withController({ profile: path }, (controller) =>
    Promise.all([collect(controller.list("keys/list")), controller.request("server/info", {})]),
  ).catch((error: unknown) => {
    printToStderr("The server takes it up at its next start. Then revoke the lost key: see `muster keys list`.");
    printToStderr("If the server is running, repeat this command with its --port and --listen.");
    throw error;
  });
  const earlier = keys.filter((key) => key.created_by === "server" && !key.revoked_at && key.key_id !== profile.key_id);
  if (earlier.length === 0) return;
  const ids = earlier.map(({ key_id }) => key_id).join(" ");
  const several = servers.length > 1;
  if (several) print(`The servers have made these admin keys: ${ids}. Each other server's admin.json has one in use.`);
  const which = several ? "The rest" : "The keys that were in admin.json before";
  print(`${which} stay valid, in every copy of the file, until you revoke them:`);
  print(`  muster keys revoke ${several ? "KEY..." : ids} --profile ${shellWord(path)}`);
}
