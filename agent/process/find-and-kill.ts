import { execFileSync } from "node:child_process";
import { setTimeout as sleep } from "node:timers/promises";
import { tryIgnoringCodes } from "../../system/try.ts";
import { MARK_VARIABLE, markOfAny, markOfOwn, type ProcessMark } from "./process-marks.ts";
import { processIds, textOf } from "./try-read.ts";

/** From SIGTERM to SIGKILL. */
const GRACE_MS = 3000;
/** What is still there this long after SIGKILL is stuck in a driver, or is another user's. */
const DYING_MS = 5000;
const MOST_LISTINGS = 8;

export interface MarkedProcess {
  pid: number;
  /** Its program's mark. */
  program: number;
  /** Its arguments, each followed by a space. */
  command: string;
}

export interface Search {
  agent: number;
  /** The default is all of the agent's. */
  programs?: number[];
  /** Matches the commands of shared daemons. One is left out, with the rest of a session that it leads. */
  daemons: RegExp | undefined;
  /** The shells that start the programs. They are left out, and their own children never count as daemons. */
  shells?: number[];
  /** No process can have become another user's, which allows a faster search. */
  sameUser?: boolean;
}

function isWanted(mark: ProcessMark | undefined, { agent, programs }: Search): mark is ProcessMark {
  return mark?.agent === agent && (programs?.includes(mark.program) ?? true);
}

function commandOf(pid: number): string {
  return textOf(`/proc/${pid}/cmdline`).replaceAll("\0", " ");
}

/** Undefined for a zombie, which in a container nothing may ever reap, unless other threads of it still run. */
function statusOf(pid: number): { parent: number; session: number } | undefined {
  const stat = textOf(`/proc/${pid}/stat`);
  const [state, parent, , session, ...rest] = stat.slice(stat.lastIndexOf(")") + 2).split(" ");
  const threads = Number(rest[13]);
  if (!state || ("ZX".includes(state) && threads <= 1)) return undefined;
  return { parent: Number(parent), session: Number(session) };
}

function findInProc(search: Search): MarkedProcess[] {
  const markOf = search.sameUser ? markOfOwn : markOfAny;
  const { shells = [] } = search;
  const isDaemon = (pid: number): boolean =>
    !!search.daemons?.test(commandOf(pid)) && !shells.includes(statusOf(pid)?.parent ?? 0);
  const seen = new Set([process.pid, ...shells]);
  const found: MarkedProcess[] = [];
  // A process may fork and exit between the listing and the read, so "none" needs a listing with nothing new.
  for (let listings = 0; listings < MOST_LISTINGS && found.length === 0; listings++) {
    const fresh = processIds().filter((pid) => !seen.has(pid));
    if (fresh.length === 0) break;
    for (const pid of fresh) {
      seen.add(pid);
      const mark = markOf(pid);
      if (!isWanted(mark, search)) continue;
      const status = statusOf(pid);
      if (!status || isDaemon(pid) || isDaemon(status.session)) continue;
      found.push({ pid, program: mark.program, command: commandOf(pid) });
    }
  }
  return found;
}

function findWithPs(search: Search): MarkedProcess[] {
  const listing = String(execFileSync("ps", ["-axEww", "-o", "pid=,state=,command="], { maxBuffer: 2 ** 28 }));
  const line = new RegExp(`^ *(\\d+) +[^Z ]\\S* +(.* )${MARK_VARIABLE}=(\\d+) (\\d+)`, "gm");
  return [...listing.matchAll(line)].flatMap(([, pid, command = "", program, agent]) => {
    const mark = { program: Number(program), agent: Number(agent) };
    if (!isWanted(mark, search) || search.daemons?.test(command)) return [];
    // The rest of the line is the environment.
    return { pid: Number(pid), program: mark.program, command: command.split(" ")[0] as string };
  });
}

export function findProcesses(search: Search): MarkedProcess[] {
  if (process.platform === "win32") return [];
  return process.platform === "linux" ? findInProc(search) : findWithPs(search);
}

/** A negative id names a process group. It does nothing if the target has gone, or is another user's. */
export function sendSignal(id: number, signal: NodeJS.Signals): void {
  tryIgnoringCodes(["ESRCH", "EPERM"], () => process.kill(id, signal));
}

/** Polls until nothing is found or the time is up, and resolves with the last result. */
export async function untilNone<Found>(find: () => Found[], ms: number): Promise<Found[]> {
  const deadline = performance.now() + ms;
  for (let pauseMs = 2; ; pauseMs = Math.min(2 * pauseMs, 50)) {
    const found = find();
    if (found.length === 0 || performance.now() >= deadline) return found;
    await sleep(pauseMs);
  }
}

/** Sends SIGTERM, and SIGKILL after a grace. Resolves once none is left, or with those that cannot be killed. */
export async function endProcesses<Found extends { pid: number }>(find: () => Found[]): Promise<Found[]> {
  const signalled = (...signals: NodeJS.Signals[]): Found[] => {
    const found = find();
    for (const signal of signals) for (const { pid } of found) sendSignal(pid, signal);
    return found;
  };
  // A stopped process would not see the signal. What starts during the grace is left alone: it may be a trap's cleanup.
  if (signalled("SIGTERM", "SIGCONT").length === 0) return [];
  if ((await untilNone(find, GRACE_MS)).length === 0) return [];
  return untilNone(() => signalled("SIGKILL"), DYING_MS);
}
