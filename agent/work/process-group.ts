import { execFileSync } from "node:child_process";
import { readdirSync, readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";

/** Set for every program, to its attempt's own folder. It is how a later agent knows what an earlier one left. */
export const MARKER = "MUSTER_WORK_DIR";
/** A killed process that is stuck in a driver for this long can still never run its own code again. */
const DYING_MS = 5000;
const LINUX = process.platform === "linux";

/** A process group, and what tells its leader from a later process with the same number. */
export interface GroupRecord {
  id: number;
  stamp?: string | undefined;
}

interface LiveProcess {
  pid: number;
  group: number;
  carries(variable: string): boolean;
}

function readProc(path: string): string {
  try {
    return readFileSync(`/proc/${path}`, "utf8");
  } catch {
    return "";
  }
}

/** The fields of /proc/PID/stat from the third, the state, on. */
function statOf(pid: number | string): string[] {
  const stat = readProc(`${pid}/stat`);
  return stat.slice(stat.lastIndexOf(")") + 2).split(" ");
}

/** Zombies are left out: in a container, nothing may ever reap them. */
function liveProcesses(): LiveProcess[] {
  if (!LINUX) {
    const listing = execFileSync("ps", ["-axEww", "-o", "pid=,pgid=,state=,command="], { maxBuffer: 2 ** 28 });
    return [...String(listing).matchAll(/^ *(\d+) +(\d+) +[^Z ].*$/gm)].map(([line, pid, group]) => ({
      pid: Number(pid),
      group: Number(group),
      carries: (variable) => `${line} `.includes(` ${variable} `),
    }));
  }
  return readdirSync("/proc").flatMap((pid) => {
    const [state, , group] = /^\d+$/.test(pid) ? statOf(pid) : [];
    if (!state || state === "Z" || state === "X") return [];
    const carries = (variable: string): boolean => readProc(`${pid}/environ`).split("\0").includes(variable);
    return { pid: Number(pid), group: Number(group), carries };
  });
}

let bootId: string | undefined;

/** Differs after each restart of the machine, where the system tells. */
export function thisBoot(): string {
  bootId ??= readProc("sys/kernel/random/boot_id").trim();
  return bootId;
}

export function recordGroup(id: number): GroupRecord {
  const startTicks = LINUX ? statOf(id)[19] : undefined;
  return { id, stamp: startTicks && `${thisBoot()} ${startTicks}` };
}

/** Whether the group had a member that could be signalled. */
export function signalGroup(id: number, signal: NodeJS.Signals | 0): boolean {
  try {
    return id > 1 && process.kill(-id, signal);
  } catch {
    return false;
  }
}

export function isAlive(id: number): boolean {
  return signalGroup(id, 0) && liveProcesses().some(({ group }) => group === id);
}

/** Resolves once the group is empty, or the time is up. */
export async function untilGone(id: number, ms: number): Promise<void> {
  const deadline = performance.now() + ms;
  for (let pauseMs = 2; isAlive(id) && performance.now() < deadline; pauseMs = Math.min(2 * pauseMs, 50)) {
    await sleep(pauseMs);
  }
}

export async function killGroup(id: number): Promise<void> {
  if (signalGroup(id, "SIGKILL")) await untilGone(id, DYING_MS);
}

/** The groups that still run for a dead agent's attempt. A number alone proves nothing, since numbers are reused. */
export function leftoverGroups(workDir: string, recorded: GroupRecord | undefined): number[] {
  if (process.platform === "win32") return [];
  const processes = liveProcesses();
  const groups = new Set(processes.filter((each) => each.carries(`${MARKER}=${workDir}`)).map(({ group }) => group));
  if (recorded?.stamp && recordGroup(recorded.id).stamp === recorded.stamp) groups.add(recorded.id);
  // An action may have restarted the agent, which then carries the marker too.
  const own = processes.find(({ pid }) => pid === process.pid)?.group;
  return [...groups].filter((group) => group !== own);
}
