import { createHash } from "node:crypto";
import { statSync } from "node:fs";
import { Problem } from "../../schemas/errors.ts";
import { allocate, cFunction, checked, WORD_BYTES } from "../../system/libc.ts";
import { textOf } from "./try-read.ts";

export const RLIMIT_LOCKS = 10;
/** Carries the mark, as "PROGRAM AGENT", on systems other than Linux. */
export const MARK_VARIABLE = "MUSTER_MARK";

const BITS = WORD_BYTES === 8 ? 48 : 30;
/** `server` is an action that serves a port. Another action may run beside it, and must not end its processes. */
const ROLES = ["before", "action", "after", "health", "server"] as const;

export type Role = (typeof ROLES)[number];

/**
 * Says which program a process comes from. It is kept in the process's limit on file locks, which Linux has not
 * enforced since 2.4, and which is inherited whatever becomes of a process's parent, session and environment. Unlike a
 * cgroup it needs no privilege, and unlike a subreaper it outlasts the agent.
 */
export interface ProcessMark {
  /** The hard limit: the same for every agent that uses one state folder. */
  agent: number;
  /** The soft limit: a device and a role. */
  program: number;
}

function hashOf(text: string): number {
  return createHash("sha256").update(text).digest().readUIntLE(0, 6) % 2 ** BITS;
}

/** Higher than any program's, as a hard limit must be. */
export function agentMark(stateDir: string): number {
  return 2 ** BITS + hashOf(`${stateDir} ${statSync(stateDir).ino}`);
}

export function programMark(deviceId: string, role: Role): number {
  const hash = hashOf(deviceId);
  return hash - (hash % ROLES.length) + ROLES.indexOf(role);
}

export function programMarksOf(deviceId: string): number[] {
  return ROLES.map((role) => programMark(deviceId, role));
}

const prlimit = (): ReturnType<typeof cFunction> => cFunction("int prlimit64(int, int, void *, void *)");
const limits = allocate(16);

export function setMark(pid: number, { agent, program }: ProcessMark): void {
  limits.writeBigUInt64LE(BigInt(program), 0);
  limits.writeBigUInt64LE(BigInt(agent), 8);
  try {
    checked("prlimit", prlimit()(pid, RLIMIT_LOCKS, limits, null));
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== "EPERM") throw error;
    throw new Problem(
      "The agent tracks programs by their limit on file locks, and may not set it. Start the agent with no such limit " +
        "(`ulimit -Hx` should say unlimited), and not from an action.",
    );
  }
}

/** Many times faster than `markOfAny`, but cannot read other users' processes. */
export function markOfOwn(pid: number): ProcessMark | undefined {
  if (prlimit()(pid, RLIMIT_LOCKS, null, limits) !== 0) return undefined;
  return { program: Number(limits.readBigUInt64LE(0)), agent: Number(limits.readBigUInt64LE(8)) };
}

export function markOfAny(pid: number): ProcessMark | undefined {
  const [, program, agent] = /^Max file locks +(\d+) +(\d+)/m.exec(textOf(`/proc/${pid}/limits`)) ?? [];
  return agent ? { program: Number(program), agent: Number(agent) } : undefined;
}
