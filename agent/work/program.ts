import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { closeSync } from "node:fs";
import { Socket } from "node:net";
import { constants } from "node:os";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { Guard } from "./guard.ts";
import type { Lease } from "./lease.ts";
import type { PipeSupply } from "./pipes.ts";
import { killGroup, signalGroup, untilGone } from "./process-group.ts";
import { unlessAborted, within } from "./waiting.ts";

/** From SIGTERM to SIGKILL. */
const GRACE_MS = 3000;
/** How long output may trail a program's exit, as it does through a `tee` in the background. */
const TRAILING_MS = 250;

export class CannotStart extends Problem {
  override name = "CannotStart";
}

export interface Program {
  argv: string[];
  env: Record<string, string>;
  cwd: string;
  pipes: PipeSupply;
  signal: AbortSignal;
  /** A lease that the program must not outlive. */
  boundTo?: Lease | undefined;
  onStart(group: number): void;
  onOutput(stream: "stdout" | "stderr", data: Buffer): void;
}

export async function endGroup(group: number): Promise<void> {
  if (!signalGroup(group, "SIGTERM")) return;
  // A stopped process would not see the signal.
  signalGroup(group, "SIGCONT");
  await untilGone(group, GRACE_MS);
  await killGroup(group);
}

function cannotStart(program: string, error: unknown): CannotStart {
  const missing = (error as NodeJS.ErrnoException).code === "ENOENT";
  return new CannotStart(
    missing
      ? `The host cannot find the program ${program}. Install it on the agent's PATH, or give its full path.`
      : `The host cannot start ${program} (${messageOf(error)}). Check that it is a program that the agent may run.`,
  );
}

async function supervise(child: ChildProcess, drained: Promise<unknown>, signal: AbortSignal): Promise<number> {
  try {
    const [code, killedBy] = (await unlessAborted(once(child, "exit"), signal)) as [number | null, NodeJS.Signals];
    await within(TRAILING_MS, drained);
    return code ?? 128 + (constants.signals[killedBy] ?? 0);
  } finally {
    await endGroup(child.pid as number);
    // A daemon that left the group may keep the pipes open for ever.
    await within(TRAILING_MS, drained);
  }
}

/**
 * Runs a program in a process group of its own, and resolves with its exit code, which is 128 + n for signal n.
 * Rejects with the signal's reason if that stopped it. Either way, nothing is left of the group.
 */
export async function runProgram(program: Program): Promise<number> {
  const { argv, env, cwd, signal, boundTo, onStart, onOutput } = program;
  const [file = "", ...args] = argv;
  if (process.platform === "win32") throw new Problem("An agent on Windows cannot run programs. Use Linux or macOS.");
  const pipes = await program.pipes.takePair();
  const readers = pipes.map(({ reader }, index) =>
    new Socket({ fd: reader, readable: true, writable: false })
      .on("data", (data: Buffer) => onOutput(index === 0 ? "stdout" : "stderr", data))
      .on("error", () => {}),
  );
  const drained = Promise.all(readers.map((reader) => new Promise((resolve) => reader.once("close", resolve))));
  const writers = pipes.map(({ writer }) => writer);
  const closeWriters = (): void => {
    for (const writer of writers.splice(0)) closeSync(writer);
  };
  let guard: Guard | undefined;
  let code: number;
  try {
    guard = boundTo && (await Guard.start(boundTo));
    boundTo?.checkTime();
    signal.throwIfAborted();
    let child: ChildProcess;
    try {
      child = spawn(file, args, { cwd, env, detached: true, stdio: ["ignore", ...writers] });
      if (child.pid === undefined) await once(child, "spawn");
    } catch (error) {
      throw cannotStart(file, error);
    }
    guard?.watch(child.pid as number);
    onStart(child.pid as number);
    closeWriters();
    code = await supervise(child, drained, signal);
  } finally {
    guard?.dismiss();
    closeWriters();
    for (const reader of readers) reader.destroy();
  }
  if (code === 128 + constants.signals.SIGKILL) signal.throwIfAborted();
  return code;
}
