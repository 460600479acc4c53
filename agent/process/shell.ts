import { spawn } from "node:child_process";
import { once } from "node:events";
import { closeSync, openSync } from "node:fs";
import { Socket } from "node:net";
import { createInterface } from "node:readline";
import { CannotStart, findExecutable } from "./executable.ts";
import { cannotIsolate } from "./landlock.ts";
import type { Child } from "./native-spawn.ts";
import { createPipe } from "./pipes.ts";
import { MARK_VARIABLE, type ProcessMark, setMark } from "./process-marks.ts";
import { type Confinement, spawnConfined } from "./spawn-confined.ts";

const LINUX = process.platform === "linux";
const ARGV = ["/bin/sh", "-s", "muster-sandbox"];
/** A trap, unlike an ignored signal, is not inherited. Without `setsid`, job control gives each program a group. */
const PREAMBLE = `trap : HUP INT QUIT TERM USR1 USR2; ${LINUX ? "" : "set -m;"}`;
/** The exit code of a program that SIGKILL ended. */
export const KILLED = 137;

export interface Command {
  argv: string[];
  env: Record<string, string>;
  cwd: string;
}

function quote(word: string): string {
  return `'${word.replaceAll("'", "'\\''")}'`;
}

let setsid: string | undefined;

/** A session for each program keeps its `kill 0` from the shell, and from an earlier program's helper. */
function newSession(): string[] {
  if (!LINUX) return [];
  setsid ??= findExecutable("setsid", `/usr/bin:/bin:${process.env.PATH}`);
  if (!setsid) throw new CannotStart("The host has no setsid, which programs need. Install util-linux.");
  return [setsid, "--"];
}

async function spawnPlain(stdio: number[]): Promise<Child> {
  const child = spawn(ARGV[0] as string, ARGV.slice(1), { stdio, detached: true, env: {} });
  await once(child, "spawn");
  const exited = once(child, "exit");
  return {
    pid: child.pid as number,
    kill() {
      child.kill("SIGKILL");
      return exited;
    },
  };
}

/**
 * A `sh` that starts one attempt's programs, one at a time. They inherit its confinement, so they share one Landlock
 * domain, and `after` can signal what `before` started. It reads commands on 0 and answers on 1. Programs' output goes
 * to 3 and 4. If the agent dies, it exits after the program that it is running.
 */
export class Shell {
  readonly pid: number;
  readonly #child: Child;
  readonly #commands: Socket;
  readonly #answers: Socket;
  readonly #lines: AsyncIterator<string, undefined>;
  #closed: Promise<unknown> | undefined;

  static async start(stdout: number, stderr: number, confinement: Confinement | undefined): Promise<Shell> {
    const [commands, answers, nowhere] = [createPipe(), createPipe(), openSync("/dev/null", "w")];
    const stdio = [commands.reader, answers.writer, nowhere, stdout, stderr];
    let shell: Shell;
    try {
      const child = await (confinement ? spawnConfined(ARGV, stdio, confinement) : spawnPlain(stdio));
      shell = new Shell(child, commands.writer, answers.reader);
    } catch (error) {
      for (const descriptor of [commands.writer, answers.reader]) closeSync(descriptor);
      throw error;
    } finally {
      for (const descriptor of stdio.slice(0, 3)) closeSync(descriptor);
    }
    // No rule lets a program write in /proc, though file permissions would allow this.
    const answer = await shell.#ask(`${PREAMBLE} true > /proc/self/comm && echo free || echo confined`);
    if (answer === "confined" || (answer === "free" && !confinement)) return shell;
    await shell.close();
    throw answer
      ? cannotIsolate("The kernel refused landlock_restrict_self. Allow it in the unit or the container")
      : new CannotStart("The host's /bin/sh ended as it started. Check that it works, and that memory is not short.");
  }

  private constructor(child: Child, commands: number, answers: number) {
    this.pid = child.pid;
    this.#child = child;
    this.#commands = new Socket({ fd: commands, readable: false, writable: true });
    this.#answers = new Socket({ fd: answers, readable: true, writable: false });
    // A write fails if the shell has died, which the end of its answers tells as well.
    this.#commands.on("error", () => this.#commands.destroy());
    this.#lines = createInterface(this.#answers)[Symbol.asyncIterator]();
  }

  /** Whether it answers. The guard, or a program, may have killed it. */
  async isAlive(): Promise<boolean> {
    return !this.#closed && (await this.#ask("echo")) !== undefined;
  }

  /** Resolves once the program's process exists. `exit` gives its exit code, which is 128 + n for signal n. */
  async run({ argv, env, cwd }: Command, mark: ProcessMark): Promise<{ exit: Promise<number> }> {
    if (LINUX) setMark(this.pid, mark);
    const variables = LINUX ? env : { ...env, [MARK_VARIABLE]: `${mark.program} ${mark.agent}` };
    // Not arguments of `env`, which other users could see in /proc.
    const exports = Object.entries(variables).map(([name, value]) => quote(`${name}=${value}`));
    const steps = [
      "echo started",
      "exec < /dev/null >&3 2>&4 3>&- 4>&-",
      `cd ${quote(cwd)}`,
      "unset OLDPWD",
      `export ${exports.join(" ")}`,
      `exec ${[...newSession(), ...argv].map(quote).join(" ")}`,
    ];
    await this.#ask(`(${steps.join(" && ")}); echo $?`);
    return { exit: this.#lines.next().then(({ value }) => Number(value ?? KILLED)) };
  }

  /** Leaves its programs running. */
  close(): Promise<unknown> {
    this.#commands.destroy();
    // The answers end by themselves, which settles whatever waits for one.
    this.#closed ??= this.#child.kill();
    this.#answers.unref();
    return this.#closed;
  }

  async #ask(line: string): Promise<string | undefined> {
    this.#commands.write(`${line}\n`);
    return (await this.#lines.next()).value;
  }
}
