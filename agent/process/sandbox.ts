import { closeSync } from "node:fs";
import { unlessAborted, within } from "../../system/async.ts";
import { isAbortOf, reportBug } from "../../system/bugs.ts";
import type { OtherBoards } from "./board-files.ts";
import { requireExecutable } from "./executable.ts";
import { endProcesses, findProcesses, type MarkedProcess, type Search, untilNone } from "./find-and-kill.ts";
import { type LeaseDeadline, LeaseGuard } from "./lease-watchdog.ts";
import type { ListenObserver } from "./listen-observer.ts";
import { OutputPipe } from "./pipes.ts";
import { programMark, type Role } from "./process-marks.ts";
import { type Command, KILLED, Shell } from "./shell.ts";
import type { Confinement } from "./spawn-confined.ts";

/** How long output may trail a program's exit, as it does through a `tee` in the background. */
const TRAILING_MS = 250;

/** What an action is kept from, and its hooks are not. */
export interface Restrictions {
  otherBoards?: OtherBoards | undefined;
  listens?: ListenObserver | undefined;
}

export interface Program extends Command, Restrictions {
  role: Role;
  signal: AbortSignal;
  /** A lease that the program, and all that it starts, must not outlive. */
  lease?: LeaseDeadline | undefined;
  onOutput(stream: "stdout" | "stderr", data: Buffer): void;
}

export interface SandboxOptions {
  agentMark: number;
  deviceId: string;
  /** From `daemonPattern`. */
  daemons: string;
  /** Undefined for `isolation: none`. The sandbox closes the namespace's descriptor. */
  confine: ((restrictions: Restrictions) => Confinement) | undefined;
  /** Called at the close if a shared daemon stays behind, and so keeps this sandbox's access. */
  onDaemonLeft(): void;
  /** Whether this unkillable process has already failed an earlier attempt. It must not fail a recovery action too. */
  isSurvivor(pid: number): boolean;
  /** Called with processes that cannot be killed. It returns the error with which the attempt fails. */
  onSurvivors(survivors: MarkedProcess[]): Error;
}

/** The programs of one attempt or health check, and every process that they start. It runs one program at a time. */
export class Sandbox {
  readonly #options: SandboxOptions;
  readonly #stdout = new OutputPipe((data) => this.#onOutput?.("stdout", data));
  readonly #stderr = new OutputPipe((data) => this.#onOutput?.("stderr", data));
  /** The marks of the programs that may still have processes. */
  readonly #running = new Set<number>();
  /** The marks of the programs that may have left a shared daemon. */
  readonly #started = new Set<number>();
  #onOutput: Program["onOutput"] | undefined;
  /** Programs share a shell, and so a Landlock domain, unless one has restrictions. */
  readonly #shells = new Map<"common" | "restricted", Shell>();
  #guard: LeaseGuard | undefined;

  constructor(options: SandboxOptions) {
    this.#options = options;
  }

  /**
   * Resolves with the program's exit code, or rejects with the signal's reason if that stopped it. Either way nothing
   * is left of it, but for shared daemons, and the helpers of a `before` that exited: those stay until `close`.
   */
  async run(program: Program): Promise<number> {
    const { role, signal, lease } = program;
    const { agentMark, deviceId, daemons } = this.#options;
    const mark = programMark(deviceId, role);
    requireExecutable(program.argv[0] ?? "", program.env.PATH, program.cwd);
    const shell = await this.#liveShell(program);
    if (lease) {
      this.#guard ??= await LeaseGuard.start(lease, agentMark, daemons);
      this.#guard.watch(mark);
      lease.checkTime();
    }
    signal.throwIfAborted();
    this.#onOutput = program.onOutput;
    this.#running.add(mark);
    this.#started.add(mark);
    const { exit } = await shell.run(program, { agent: agentMark, program: mark });
    const code = await unlessAborted(exit, signal).catch((error: unknown) => {
      if (!isAbortOf(signal)(error)) throw error;
    });
    try {
      if (code === undefined || code === KILLED) await this.#stop(mark, shell, exit);
      else if (role !== "before") await this.#end([mark], TRAILING_MS);
    } finally {
      this.#stdout.flush();
      this.#stderr.flush();
    }
    // If the lease guard killed the program, the cause is the lease and not the program.
    lease?.checkTime();
    if (code === undefined || code === KILLED) signal.throwIfAborted();
    return code as number;
  }

  /** Ends every process but the shared daemons. Rejects if one cannot be killed. */
  async close(): Promise<void> {
    try {
      await this.#end([...this.#running]);
      if (this.#options.confine && this.#started.size > 0) {
        const everything = { ...this.#search([...this.#started]), daemons: undefined };
        if (findProcesses(everything).length > 0) this.#options.onDaemonLeft();
      }
    } finally {
      this.#guard?.stop();
      this.#stdout.close();
      this.#stderr.close();
      // A shell holds no device, and starts nothing once it is sent SIGKILL, so the result need not wait for its end.
      for (const shell of this.#shells.values()) shell.close().catch(reportBug);
    }
  }

  async #liveShell({ otherBoards, listens }: Restrictions): Promise<Shell> {
    const { confine } = this.#options;
    const kind = confine && (otherBoards || listens) ? "restricted" : "common";
    const earlier = this.#shells.get(kind);
    if (kind === "common" && earlier && (await earlier.isAlive())) return earlier;
    await earlier?.close();
    this.#shells.delete(kind);
    const confinement = confine?.({ otherBoards, listens });
    try {
      const shell = await Shell.start(this.#stdout.writer, this.#stderr.writer, confinement);
      this.#shells.set(kind, shell);
      return shell;
    } finally {
      if (confinement?.namespace !== undefined) closeSync(confinement.namespace);
    }
  }

  /** Leaves the shell ready for another program, or else dead: it would wait for ever on one that cannot be killed. */
  async #stop(mark: number, shell: Shell, exit: Promise<number>): Promise<void> {
    try {
      await this.#end([mark]);
      if (!(await within(1000, exit))) await shell.close();
    } catch (error) {
      await shell.close();
      throw error;
    }
  }

  #search(programs: number[]): Search {
    const { agentMark: agent, daemons, confine } = this.#options;
    const shells = [...this.#shells.values()].map(({ pid }) => pid);
    return { agent, programs, daemons: new RegExp(daemons), shells, sameUser: !!confine };
  }

  async #end(programs: number[], graceMs = 0): Promise<void> {
    if (programs.length === 0) return;
    const { isSurvivor, onSurvivors } = this.#options;
    const search = this.#search(programs);
    // Most programs leave nothing at all, and then nothing of theirs can appear later.
    if (findProcesses({ ...search, daemons: undefined }).length === 0) {
      for (const mark of programs) for (const marks of [this.#running, this.#started]) marks.delete(mark);
      return;
    }
    const find = (): MarkedProcess[] => findProcesses(search).filter(({ pid }) => !isSurvivor(pid));
    const survivors = (await untilNone(find, graceMs)).length > 0 ? await endProcesses(find) : [];
    for (const mark of programs) this.#running.delete(mark);
    if (survivors.length > 0) throw onSurvivors(survivors);
  }
}
