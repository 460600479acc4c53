import { join } from "node:path";
import type { Logger } from "pino";
import { entriesOf } from "../process/files.ts";
import { endProcesses } from "../process/processes.ts";
import type { Sandboxes } from "../process/sandboxes.ts";
import { unmarkedLeftovers } from "../workspace/boot-id.ts";
import { Workspace } from "../workspace/workspace.ts";

/** Ends the programs that an earlier agent left running, and resolves with the folders that it left. */
export async function endLeftovers(attemptsDir: string, sandboxes: Sandboxes, log: Logger): Promise<Workspace[]> {
  await sandboxes.endLeftovers();
  const workspaces = entriesOf(attemptsDir).map(({ name }) => new Workspace(join(attemptsDir, name)));
  for (const { journal } of workspaces) journal.load();
  const survivors = await endProcesses(() =>
    workspaces.flatMap(({ journal: { entries }, workDir }) =>
      entries.group && !entries.result ? unmarkedLeftovers(workDir, entries.group) : [],
    ),
  );
  for (const { pid } of survivors)
    log.warn(`Process ${pid}, which the last agent left, cannot be killed. End it as root.`);
  return workspaces;
}
