import { readdir } from "node:fs/promises";
import { join } from "node:path";
import type { Logger } from "pino";
import { leftoverGroups } from "./process-group.ts";
import { endGroup } from "./program.ts";
import { Workspace } from "./workspace.ts";

/** Ends the programs that an earlier agent left running, and resolves with the folders that it left. */
export async function endLeftovers(attemptsDir: string, log: Logger): Promise<Workspace[]> {
  const names = await readdir(attemptsDir).catch(() => []);
  const workspaces = names.map((name) => new Workspace(join(attemptsDir, name)));
  const groups = workspaces.flatMap(({ journal, workDir }) => {
    const { group, result } = journal.load().entries;
    // An attempt that reached its result has ended its groups. A daemon that it started is meant to stay.
    return result ? [] : leftoverGroups(workDir, group);
  });
  if (groups.length > 0) log.warn(`Ending what the last agent left running: process groups ${groups.join(", ")}.`);
  await Promise.all(groups.map(endGroup));
  return workspaces;
}
