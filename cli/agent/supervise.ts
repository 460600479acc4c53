// For an agent in the foreground, this does what systemd does for the service.
import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { onAbort, within } from "../../system/async.ts";
import { ignoring, isSystemError } from "../../system/bugs.ts";
import { COMMAND, type Installation } from "../../system/releases/installation.ts";
import { FAILURE_EXIT_CODE } from "../exit-codes.ts";
import type { AgentFlags } from "./flags.ts";

const POLL_MS = 1000;
/** A release that is being rolled back has no work to report. */
const STOP_MS = 10_000;
const POLLS_BEFORE_RESTART = 5;

/** Returns a function that starts the upgrader, unless the one that it last started is still running. */
export function upgraderStarter(installation: Installation, flags: AgentFlags, signal: AbortSignal): () => void {
  const config = flags.config ? ["--config", flags.config] : [];
  const args = ["agent", "upgrade", "--requested", "--state-dir", flags.stateDir, ...config];
  let running: ChildProcess | undefined;
  onAbort(signal, () => running?.kill());
  return () => {
    if (running || signal.aborted) return;
    const command = join(installation.pathOf("current"), COMMAND);
    running = spawn(process.execPath, [command, ...args], { stdio: ["ignore", "inherit", "inherit"] });
    running.on("error", ignoring(isSystemError)).on("close", () => (running = undefined));
    running.unref();
  };
}

/** In an agent that `supervise` started: a supervisor that is killed takes it along. */
export function stopWithSupervisor(): void {
  const stop = (): boolean => process.kill(process.pid, "SIGTERM");
  if (process.connected) process.once("disconnect", stop).channel?.unref();
  else stop();
}

/** Runs the installation's active release, through any number of upgrades. Resolves with the agent's exit code. */
export async function supervise(
  installation: Installation,
  startUpgrader: () => void,
  signal: AbortSignal,
): Promise<number> {
  // The install line ends in `agent setup`.
  const args = process.argv.slice(2).filter((word, index) => index !== 1 || word !== "setup");
  const env = { ...process.env, MUSTER_SUPERVISOR: "muster" };
  while (!signal.aborted) {
    const version = installation.active as string;
    const command = join(installation.folderOf(version), COMMAND);
    const agent = spawn(process.execPath, [command, ...args], { env, stdio: ["inherit", "inherit", "inherit", "ipc"] });
    const exited = once(agent, "exit");
    const stop = (): NodeJS.Timeout => {
      agent.kill();
      return setTimeout(() => agent.kill("SIGKILL"), STOP_MS).unref();
    };
    let proven = false;
    const stopListening = onAbort(signal, () => (proven ? agent.kill() : stop()));
    let rejected = false;
    do {
      proven ||= installation.versionAt("current") === version;
      if (!proven && !rejected && installation.active !== version) rejected = Boolean(stop());
      if (installation.versionAt("trial") || installation.versionAt("rejected")) startUpgrader();
    } while (!(await within(POLL_MS, exited)));
    stopListening();
    const [code] = (await exited) as [number | null];
    const onTrial = (): boolean => !signal.aborted && installation.versionAt("trial") === version;
    if (!onTrial() && installation.active === version) return code ?? FAILURE_EXIT_CODE;
    for (let polls = 0; polls < POLLS_BEFORE_RESTART && onTrial(); polls++) await sleep(POLL_MS);
  }
  return 0;
}
