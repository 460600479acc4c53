import { existsSync } from "node:fs";
import { mkdir, readFile, rm, symlink } from "node:fs/promises";
import { createRequire } from "node:module";
import { dirname, join, resolve } from "node:path";
import { readIdentity } from "../../agent/identity/file.ts";
import { requireSameServer, validNameAndLabels } from "../../agent/identity/open.ts";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { formatJoinString, type JoinDetails, parseJoinString } from "../../schemas/protocol/join-string.ts";
import { writeDurably } from "../../system/durable-file.ts";
import { UsageProblem } from "../exit-codes.ts";
import { print, printToStderr } from "../terminal.ts";
import type { InstallFlags } from "./flags.ts";
import { awaitJoin, requireSystemWideMuster, runTool, startService, UNIT } from "./install-service.ts";
import { JOIN_FILE, readJoinFile } from "./join-file.ts";
import { PROXY_PATH, proxyFileContent } from "./service-proxy.ts";

const UNIT_PATH = `/etc/systemd/system/${UNIT}`;
const BOOT_LINK = `/etc/systemd/system/multi-user.target.wants/${UNIT}`;
const CONFIG_PATH = "/etc/muster/agent.yaml";
const JOIN_PATH = `/etc/muster/${JOIN_FILE}`;
const STATE_DIR = "/var/lib/muster-agent";
const FIRST_CONFIG = "# This host's devices and actions. The agent reloads this file when it is saved.\nactions: []\n";

function readDeployFile(path: string): Promise<string> {
  const packageFolder = dirname(createRequire(import.meta.url).resolve("muster/package.json"));
  return readFile(join(packageFolder, "deploy", path), "utf8");
}

/** One word of a unit's command line, in which systemd expands no specifier or variable. */
function unitWord(text: string): string {
  return JSON.stringify(text).replace(/[%$]/g, "$&$&");
}

/** The files that every install replaces, by path. None holds a secret. */
async function systemFiles(flags: InstallFlags): Promise<Record<string, string>> {
  const { name, labels = {} } = validNameAndLabels({ name: flags.name, labels: flags.label });
  const words = [
    ...(name ? [`--name=${name}`] : []),
    ...Object.entries(labels).map(([key, value]) => `--label=${key}=${value}`),
    ...(flags.simulated ? ["--simulated"] : []),
  ];
  const unit = await readDeployFile(`systemd/${UNIT}`);
  return {
    [UNIT_PATH]: unit.replace(/^ExecStart=.*/m, (line) => [line, ...words.map(unitWord)].join(" ")),
    "/etc/sysusers.d/muster-agent.conf": await readDeployFile("systemd/muster-agent.sysusers"),
    "/etc/udev/rules.d/70-muster.rules": await readDeployFile("udev/70-muster.rules"),
  };
}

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
  const link = join(root, BOOT_LINK);
  await mkdir(dirname(link), { recursive: true });
  await rm(link, { force: true });
  await symlink(UNIT_PATH, link);
}

/** Sets the agent up as a systemd service. Safe to repeat: the config and the identity are kept. */
export async function install(flags: InstallFlags): Promise<void> {
  const files = await systemFiles(flags);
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
  if (thisMachine) await requireSystemWideMuster();
  const stateDir = join(root, STATE_DIR);
  const saved = await readIdentity(stateDir);
  const identity = saved && "secret" in saved ? saved : undefined;
  if (identity && joining) requireSameServer(stateDir, identity, joining);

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
  await startService();
  print(
    willJoin ? await awaitJoin(STATE_DIR, JOIN_PATH) : "The agent waits for a join string. Add --join to give one.",
  );
}
