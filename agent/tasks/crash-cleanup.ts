import { join } from "node:path";
import type { Logger } from "pino";
import { endProcesses } from "../process/find-and-kill.ts";
import type { Sandboxes } from "../process/sandboxes.ts";
import { entriesOf, processIds, textOf } from "../process/try-read.ts";
import { type GroupRecord, thisBoot } from "../workspace/journal.ts";
import { Workspace } from "../workspace/workspace.ts";

/** Muster 0.1.0 did not mark processes. This finds the live members of the process groups that it started. */
function unmarkedLeftovers(workDir: string, recorded: GroupRecord): { pid: number }[] {
  if (process.platform !== "linux") return [];
  const processes = processIds().flatMap((pid) => {
    const stat = textOf(`/proc/${pid}/stat`);
    const [state, , group, ...rest] = stat.slice(stat.lastIndexOf(")") + 2).split(" ");
    if (!state || "ZX".includes(state)) return [];
    const isLeader = pid === recorded.id && `${thisBoot()} ${rest[16]}` === recorded.stamp;
    const isOfAttempt = isLeader || textOf(`/proc/${pid}/environ`).split("\0").includes(`MUSTER_WORK_DIR=${workDir}`);
    return { pid, group, isOfAttempt };
  });
  const groups = new Set(processes.filter(({ isOfAttempt }) => isOfAttempt).map(({ group }) => group));
  // An action may have restarted the agent, which then has the variable too.
  groups.delete(processes.find(({ pid }) => pid === process.pid)?.group);
  return processes.filter(({ group }) => groups.has(group));
}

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
