import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import type { Lease } from "./lease.ts";
import { signalGroup } from "./process-group.ts";

/**
 * Each line names a process group and the seconds that it has left. The group is killed when they run out, or when the
 * input ends because the agent has died. Its number cannot pass to another group meanwhile: a frozen agent reaps nothing.
 */
const SCRIPT = `
while read -r next seconds; do
  group=$next
  [ -z "$timer" ] || kill -s KILL "$timer"
  (sleep "$seconds"; kill -s KILL -- "-$group") &
  timer=$!
done
[ -z "$group" ] || kill -s KILL -- "-$group"
kill -s KILL 0`;

/** A small process beside the agent that kills a program before its lease ends, even if the agent is dead or frozen. */
export class Guard {
  readonly #shell: ChildProcess;
  readonly #lease: Lease;
  #group: number | undefined;

  static async start(lease: Lease): Promise<Guard> {
    const shell = spawn("/bin/sh", ["-c", SCRIPT, "muster-lease-guard"], {
      stdio: ["pipe", "ignore", "ignore"],
      detached: true,
      cwd: "/",
      env: { PATH: `/usr/bin:/bin:${process.env.PATH}` },
    });
    await once(shell, "spawn");
    shell.stdin.on("error", () => {});
    return new Guard(shell, lease);
  }

  private constructor(shell: ChildProcess, lease: Lease) {
    this.#shell = shell;
    this.#lease = lease;
  }

  watch(group: number): void {
    this.#group = group;
    this.#lease.on("renewed", this.#wind);
    this.#wind();
  }

  dismiss(): void {
    this.#lease.off("renewed", this.#wind);
    signalGroup(this.#shell.pid as number, "SIGKILL");
    this.#shell.stdin?.destroy();
    // If the guard has struck, the program's death is the lease's doing and no failure of its own.
    this.#lease.checkTime();
  }

  readonly #wind = (): void => {
    const seconds = Math.max(0, this.#lease.killAt - performance.now()) / 1000;
    this.#shell.stdin?.write(`${this.#group} ${seconds.toFixed(3)}\n`);
  };
}
