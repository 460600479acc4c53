import { mkdirSync, mkdtempSync, renameSync, statSync } from "node:fs";
import { dirname, isAbsolute, join, resolve } from "node:path";
import { commandsOf } from "../config/power-schema.ts";
import { thisPlatform } from "../discovery/platform.ts";
import type { Part } from "../discovery/resolve-devices.ts";
import type { SandboxNeeds } from "../process/sandboxes.ts";
import { entriesOf, ifReachable } from "../process/try-read.ts";
import type { ActionContext } from "./action-context.ts";
import type { CommandTemplate } from "./build-command.ts";
import { filesOf } from "./other-boards.ts";

/** TMPDIR: beside the working folder, so that programs start in a folder with nothing of ours but `in` and `out`. */
export function tempDirOf(workDir: string): string {
  return join(dirname(workDir), "tmp");
}

/**
 * Landlock's rule is on the folder itself, so what moves to a new folder is out of the old sandbox's reach. Otherwise
 * a daemon could put a link in an output's place just as the agent opens it, and have the host's secret uploaded.
 */
function replaceFolder(workDir: string): void {
  const fresh = mkdtempSync(`${workDir}-`);
  const old = `${fresh}-old`;
  renameSync(workDir, old);
  renameSync(fresh, workDir);
  for (const { name } of entriesOf(old)) ifReachable(() => renameSync(join(old, name), join(workDir, name)));
}

/** Only paths in the config count, never a task's values: a task must not be able to widen its sandbox. */
export function needsOf(
  { device, deviceId, workspace: { workDir }, configDir }: ActionContext,
  parts: Part[],
): SandboxNeeds {
  const { byName, before, after, health } = device.actions;
  const templates: CommandTemplate[] = [...byName.values(), before ?? {}, after ?? {}, health ?? {}];
  const { power } = device.resolved.spec;
  const { on, off, status, env } = (power && commandsOf(power)) ?? {};
  templates.push(...[on, off, status].map((run) => ({ run, env })));
  const filled = (word: string): string => word.replaceAll("{config_dir}", configDir);
  const named = templates.flatMap(({ run = [] }) =>
    run.map(filled).flatMap((word, index) => {
      const isPath = index === 0 ? word.includes("/") : isAbsolute(word);
      return isPath ? resolve(configDir, word) : [];
    }),
  );
  const searchPaths = [process.env.PATH, ...templates.map(({ env }) => env?.PATH)];
  mkdirSync(tempDirOf(workDir), { recursive: true, mode: 0o700 });
  return {
    deviceId,
    ownFolders: [workDir, tempDirOf(workDir)],
    revoke: () => replaceFolder(workDir),
    programs: [...new Set(named)].filter((path) => ifReachable(() => statSync(path).isFile())),
    searchFolders: [...new Set(searchPaths.flatMap((path) => (path ? filled(path).split(":") : [])))],
    devicePaths: [thisPlatform().devRoot, ...filesOf(parts)],
  };
}
