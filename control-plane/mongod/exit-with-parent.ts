import { type ChildProcess, spawn } from "node:child_process";
import { closeSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { openLocked } from "../../system/file-lock.ts";

// The shell becomes the program, and leaves a watcher on a pipe that closes when this process ends, however it ends.
// The watcher signals its own process group, so no process id is ever remembered, or reused.
const WATCH_AND_RUN =
  '{ trap "" TERM; read -r _; kill -TERM 0; kill -CONT 0; } <&3 >/dev/null 2>&1 4<&- & exec "$@" 3<&-';

export interface Tethered {
  child: ChildProcess;
  /** Resolves with the exit code, or the name of the signal that ended the program. */
  ended: Promise<number | string>;
}

export interface TetherOptions {
  /** From `withLock`. The program inherits it, so it stays held for as long as the program lives. */
  lock: number;
  output: number | "pipe";
  env?: NodeJS.ProcessEnv;
}

/** Runs a program that gets SIGTERM if this process dies, and that a terminal's Ctrl-C does not reach. */
export function spawnTethered(command: string[], { lock, output, env }: TetherOptions): Tethered {
  const child = spawn("/bin/sh", ["-c", WATCH_AND_RUN, "muster", ...command], {
    detached: true,
    stdio: ["ignore", output, output, "pipe", lock],
    env: { ...process.env, ...env },
  });
  const ended = new Promise<number | string>((resolve) => {
    child.once("error", (error) => resolve(error.message));
    child.once("exit", () => child.stdio[3]?.destroy());
    child.once("close", (code, signal) => resolve(signal ?? code ?? 0));
  });
  return { child, ended };
}

/**
 * Runs `work` with a lock on `path`. While another process has the lock, `whileHeld` is called again and again with
 * the time spent so far, and may throw to give up.
 */
export async function withLock<T>(
  path: string,
  whileHeld: (waitedMs: number) => void | Promise<void>,
  work: (lock: number) => Promise<T>,
): Promise<T> {
  const began = performance.now();
  let lock = openLocked(path);
  while (lock === undefined) {
    await whileHeld(performance.now() - began);
    await sleep(50);
    lock = openLocked(path);
  }
  try {
    return await work(lock);
  } finally {
    closeSync(lock);
  }
}
