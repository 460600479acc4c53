import { existsSync } from "node:fs";
import { mkdir, rm, symlink } from "node:fs/promises";
import { dirname, join, resolve } from "node:path";
import { readIdentity } from "../../agent/identity/file.ts";
import { requireSameServer, underPinnedCa } from "../../agent/identity/open.ts";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { formatJoinString, type JoinDetails, parseJoinString } from "../../schemas/protocol/join-string.ts";
import { writeDurably } from "../../system/durable-file.ts";
import { COMMAND, Installation } from "../../system/releases/installation.ts";
import { packageFolder } from "../../system/version.ts";
import { UsageProblem } from "../exit-codes.ts";
import { print, printToStderr } from "../terminal.ts";
import type { InstallFlags } from "./flags.ts";
import { awaitJoin, requireSystemWideMuster, runTool, startService } from "./install-service.ts";
import { JOIN_FILE, readJoinFile } from "./join-file.ts";
import { STATE_DIR, systemFiles, UNIT, UNITS, UPGRADE_TRIGGER } from "./service-files.ts";
import { PROXY_PATH, proxyFileContent } from "./service-proxy.ts";

const CONFIG_PATH = "/etc/muster/agent.yaml";
const JOIN_PATH = `/etc/muster/${JOIN_FILE}`;
const FIRST_CONFIG = `# This host's devices and actions. The agent reloads this file when it is saved.
actions: []
# With this, \`muster hosts upgrade\` can replace the agent, and so the server chooses code that runs here as root.
# remote_upgrade: true
`;

async function joinGiven({ join: text, joinFile }: InstallFlags): Promise<JoinDetails | undefined> {
  if (text && joinFile) throw new UsageProblem("Give --join (or MUSTER_JOIN) or --join-file, not both.");
  if (!joinFile) return text ? parseJoinString(text) : undefined;
  const { server, token } = await readJoinFile(joinFile);
  if (server) return { ...server, token };
  throw new Problem(`${joinFile} holds a token alone. Give the whole join string, which also names the server.`);
}

async function writeAndReport(path: string, content: string, mode: number): Promise<void> {
  await mkdir(dirname(path), { recursive: true });
  await writeDurably(path, content, mode);
  print(`Wrote ${path}`);
}

async function writeFiles(root: string, files: Record<string, string>, joining?: JoinDetails): Promise<void> {
  // The agent's user must be able to read its config, whatever the caller's umask.
  process.umask(0o022);
  for (const [path, content] of Object.entries(files)) await writeAndReport(join(root, path), content, 0o644);
  if (!existsSync(join(root, CONFIG_PATH))) await writeAndReport(join(root, CONFIG_PATH), FIRST_CONFIG, 0o644);
  const proxy = proxyFileContent();
  if (proxy) await writeAndReport(join(root, PROXY_PATH), proxy, 0o600);
  if (joining) await writeAndReport(join(root, JOIN_PATH), `${formatJoinString(joining)}\n`, 0o600);
  for (const unit of [UNIT, UPGRADE_TRIGGER]) {
    const link = join(root, UNITS, "multi-user.target.wants", unit);
    await mkdir(dirname(link), { recursive: true });
    await rm(link, { force: true });
    if (join(UNITS, unit) in files) await symlink(join(UNITS, unit), link);
  }
}

export function install(flags: InstallFlags): Promise<void> {
  return installService(flags, () => {});
}

/**
 * Sets the agent up as a systemd service. Safe to repeat: the config and the identity are kept. `beforeWriting` is
 * called once nothing is left that could refuse the install.
 */
export async function installService(flags: InstallFlags, beforeWriting: () => unknown): Promise<void> {
  // An image has a Muster of its own.
  const installation = flags.root === undefined ? Installation.holding(packageFolder) : undefined;
  const files = await systemFiles(flags, installation);
  const joining = await joinGiven(flags);
  if (flags.print) {
    for (const [path, content] of Object.entries(files)) print(`# ${path}\n${content}`);
    return;
  }

  const root = resolve(flags.root ?? "/");
  const thisMachine = root === "/";
  if (process.platform !== "linux") throw new Problem("This installs a systemd service, so it needs Linux.");
  if (thisMachine && process.getuid?.() !== 0) throw new Problem("Run this as root, or add --print to see its files.");
  if (!existsSync(root)) throw new Problem(`There is no folder ${root}. Give --root the image's mounted file system.`);
  if (thisMachine) await requireSystemWideMuster(installation && join(packageFolder, COMMAND));
  const stateDir = join(root, STATE_DIR);
  const saved = await readIdentity(stateDir);
  const identity = saved && "secret" in saved ? saved : undefined;
  if (identity && joining) requireSameServer(stateDir, identity, await underPinnedCa(joining, identity.server));

  beforeWriting();
  await writeFiles(root, files, joining).catch((cause: unknown) => {
    throw new Problem(`Cannot install the agent (${messageOf(cause)}). Free some space, or run this as root.`);
  });
  await runTool("systemd-sysusers", [...(thisMachine ? [] : [`--root=${root}`]), "muster-agent.conf"]);

  if (!thisMachine || !existsSync("/run/systemd/system")) {
    print("The agent starts when this system next boots with systemd.");
    if (identity) printToStderr(`This disk has an identity. Before you copy it, delete ${stateDir}.`);
    if (joining?.token)
      printToStderr("The token admits one machine. For an image to copy, use a join string with none.");
    return;
  }
  const willJoin = saved !== undefined || existsSync(JOIN_PATH);
  await startService(installation !== undefined);
  print(
    willJoin ? await awaitJoin(STATE_DIR, JOIN_PATH) : "The agent waits for a join string. Add --join to give one.",
  );
}
