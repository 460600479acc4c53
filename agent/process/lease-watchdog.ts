import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { sendSignal } from "./find-and-kill.ts";
import { MARK_VARIABLE } from "./process-marks.ts";

/** Prints the ids that `findProcesses` would find. It is a shell script, since Node could take too long to start. */
const FIND_IN_PROC = `
is_daemon() { tr '\\0' ' ' < "/proc/$1/cmdline" | grep -Eq -e "$daemons"; }
find_marked() {
  for limits in $(grep -lE "^Max file locks +($programs) +$agent " /proc/[0-9]*/limits); do
    pid=\${limits#/proc/}; pid=\${pid%/limits}
    stat=$(cat "/proc/$pid/stat") || continue
    set -- \${stat##*) }
    [ "$1" = Z ] && [ "\${18}" -le 1 ] && continue
    is_daemon "$pid" || is_daemon "$4" || echo "$pid"
  done
}`;
const FIND_WITH_PS = `
find_marked() {
  ps -axEww -o pid=,command= | grep -E " ${MARK_VARIABLE}=($programs) $agent( |$)" | while read -r pid command; do
    printf '%s \\n' "$command" | grep -Eq -e "$daemons" || echo "$pid"
  done
}`;

/**
 * Each line gives the marks of some programs and the seconds that they have left. Their processes are killed when those
 * run out, or when the input ends because the agent has died.
 */
const SCRIPT = `
agent=$1 daemons=$2
${process.platform === "linux" ? FIND_IN_PROC : FIND_WITH_PS}
kill_marked() {
  rounds=0
  while found=$(find_marked); [ -n "$found" ] && [ $((rounds += 1)) -le 100 ]; do kill -s KILL $found; done
}
while read -r next seconds; do
  programs=$next
  [ -z "$timer" ] || kill -s KILL "$timer"
  (sleep "$seconds"; kill_marked) &
  timer=$!
done
[ -z "$programs" ] || kill_marked
kill -s KILL 0`;

/** What the guard needs of a lease. */
export interface LeaseDeadline {
  /** On the monotonic clock. */
  readonly killAt: number;
  on(event: "renewed", listener: () => void): unknown;
  off(event: "renewed", listener: () => void): unknown;
  checkTime(): void;
}

/** A separate process that kills programs before their lease ends, even if the agent is dead or frozen. */
export class LeaseGuard {
  readonly #shell: ChildProcess;
  readonly #lease: LeaseDeadline;
  readonly #programs = new Set<number>();

  static async start(lease: LeaseDeadline, agent: number, daemons: string): Promise<LeaseGuard> {
    const shell = spawn("/bin/sh", ["-c", SCRIPT, "muster-lease-guard", `${agent}`, daemons], {
      stdio: ["pipe", "ignore", "ignore"],
      detached: true,
      cwd: "/",
      env: { PATH: `/usr/bin:/bin:${process.env.PATH}`, LC_ALL: "C" },
    });
    await once(shell, "spawn");
    // A write fails only if someone has killed the guard. The agent still stops the programs itself.
    shell.stdin.on("error", () => shell.stdin.destroy());
    return new LeaseGuard(shell, lease);
  }

  private constructor(shell: ChildProcess, lease: LeaseDeadline) {
    this.#shell = shell;
    this.#lease = lease;
    lease.on("renewed", this.#update);
  }

  /** Call this before the program with this mark starts. */
  watch(program: number): void {
    this.#programs.add(program);
    this.#update();
  }

  stop(): void {
    this.#lease.off("renewed", this.#update);
    const { pid, exitCode, signalCode } = this.#shell;
    if (exitCode === null && signalCode === null) sendSignal(-(pid as number), "SIGKILL");
    this.#shell.stdin?.destroy();
  }

  readonly #update = (): void => {
    if (this.#programs.size === 0) return;
    const seconds = Math.max(0, this.#lease.killAt - performance.now()) / 1000;
    this.#shell.stdin?.write(`${[...this.#programs].join("|")} ${seconds.toFixed(3)}\n`);
  };
}
