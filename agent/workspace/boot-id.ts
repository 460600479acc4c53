import { processIds, textOf } from "../process/files.ts";

/** A process group, and what tells its leader from a later process with the same number. */
export interface GroupRecord {
  id: number;
  stamp?: string | undefined;
}

let bootId: string | undefined;

/** Differs after each restart of the machine, where the system tells. */
export function thisBoot(): string {
  bootId ??= textOf("/proc/sys/kernel/random/boot_id").trim();
  return bootId;
}

/** The live members of the groups that Muster 0.1.0, which set no marks, started for an attempt. */
export function unmarkedLeftovers(workDir: string, recorded: GroupRecord): { pid: number }[] {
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
