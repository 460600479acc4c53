import { existsSync, mkdtempSync, realpathSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join, resolve } from "node:path";
import { Problem } from "../../schemas/errors.ts";
import { loadConfig } from "../config/load.ts";
import { grantedPaths } from "./access-rules.ts";
import { BOARDS_STAY_OPEN } from "./board-files.ts";
import { DeviceMask, MASK_WORKS_FILE } from "./device-mask.ts";
import { landlockVersion, SINCE } from "./landlock.ts";
import { Sandboxes, type SandboxesOptions } from "./sandboxes.ts";
import { denialsFor } from "./spawn-confined.ts";
import { textOf } from "./try-read.ts";

async function runTrial(options: Omit<SandboxesOptions, "stateDir" | "log">): Promise<void> {
  // A state folder of its own, so that it shares no mark with a running agent.
  const folder = realpathSync(mkdtempSync(join(tmpdir(), "muster-doctor-")));
  const sandboxes = new Sandboxes({ ...options, stateDir: folder, log: console });
  const needs = { deviceId: "", ownFolders: [folder], programs: [], searchFolders: [], devicePaths: [] };
  let output = "";
  try {
    const code = await sandboxes
      .of({}, () => needs)
      .run({
        argv: ["/bin/sh", "-c", "true"],
        env: { PATH: "/usr/bin:/bin" },
        cwd: folder,
        role: "health",
        signal: AbortSignal.timeout(30_000),
        onOutput: (_, data) => {
          output += data;
        },
      });
    if (code !== 0)
      throw new Problem(`A trial program exited with ${code}. Check /bin/sh and setsid. ${output}`.trim());
  } finally {
    await sandboxes.stop();
    rmSync(folder, { recursive: true });
  }
}

/** Goes by the agent that is running, if there is one: the service has rights that its user lacks, and lacks root's. */
function closesOtherBoards(stateDir: string): boolean {
  const pid = Number(textOf(join(stateDir, "agent.lock")));
  if (/\0(agent|up)\0/.test(textOf(`/proc/${pid}/cmdline`))) return existsSync(join(stateDir, MASK_WORKS_FILE));
  const mask = new DeviceMask();
  const works = mask.works();
  mask.close();
  return works;
}

/** Runs a program as an action would, and resolves with a description of this host's isolation. */
export async function checkIsolation(stateDir: string, configFile: string | undefined): Promise<string> {
  if (process.platform === "win32") return "An agent on Windows runs no programs.";
  const config = await loadConfig(configFile);
  if (config.isolation === "none") return "The config says `isolation: none`, so programs can read this host's secret.";
  if (!configFile && process.platform !== "linux") return "With no config, the agent runs no programs.";
  const version = landlockVersion();
  const configDir = configFile ? dirname(resolve(configFile)) : "/usr";
  await runTrial({ config: () => config, configDir });

  const { read = [], write = [], unix_sockets = false } = config.sandbox ?? {};
  const missing = [...read, ...write].filter((path) => grantedPaths([path], configDir).length === 0);
  const notes = [
    `Programs are isolated with Landlock, version ${version}.`,
    version < SINCE.scopes && "Before Linux 6.12, they can signal this user's other processes.",
    denialsFor(version, unix_sockets).unixSockets &&
      "They get no Unix sockets, since this kernel cannot keep them from this user's service manager.",
    !closesOtherBoards(stateDir) && BOARDS_STAY_OPEN,
    missing.length > 0 && `The config grants paths that do not exist: ${missing.join(", ")}.`,
  ];
  return notes.filter(Boolean).join(" ");
}
