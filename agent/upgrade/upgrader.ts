import { execFile } from "node:child_process";
import { closeSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import type { Release } from "../../schemas/entities/upgrade.ts";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { pause } from "../../system/async.ts";
import { openLocked } from "../../system/file-lock.ts";
import { unpack } from "../../system/releases/archive.ts";
import { COMMAND, type Installation, type Link } from "../../system/releases/installation.ts";
import { fetchArchive, type ReleaseSource } from "./download.ts";
import { readyFile, withdrawalOf } from "./exchange.ts";

const POLL_MS = 500;
const START_MS = 120_000;

/** Whatever keeps the agent running. */
export interface Supervisor {
  isRunning(): Promise<boolean>;
  /** Has the installation's active release run in place of any other. */
  restart(): Promise<void>;
  /** Whether `restart` also starts an agent that was stopped. */
  starts: boolean;
}

export interface UpgraderOptions {
  installation: Installation;
  stateDir: string;
  supervisor: Supervisor;
  trialMs: number;
  signal: AbortSignal;
  say(line: string): void;
}

/** `postponed` leaves the trial to the agent's next start. */
export type Outcome = "upgraded" | "rolled back" | "postponed" | "cancelled";

/**
 * Changes an installation's release. It always runs from the current one, and all its state is in the links, so any
 * step can be cut short: `finish` goes on from there.
 */
export class Upgrader {
  readonly #options: UpgraderOptions;

  constructor(options: UpgraderOptions) {
    this.#options = options;
  }

  /** The other methods need this lock. */
  async exclusively<T>(work: () => Promise<T>): Promise<T> {
    const { installation, signal, say } = this.#options;
    const path = join(installation.home, "upgrade.lock");
    let lock = openLocked(path);
    if (lock === undefined) say("Waiting for an upgrade that is under way.");
    for (; lock === undefined; lock = openLocked(path)) await pause(POLL_MS, signal);
    try {
      return await work();
    } finally {
      closeSync(lock);
    }
  }

  /** Downloads and checks a release, and makes it `next`. After a failure, nothing of it is left. */
  async prepare(source: ReleaseSource, { version, sha256 }: Release): Promise<void> {
    const { installation, signal, say } = this.#options;
    installation.prune();
    say(`Downloading ${version}.`);
    try {
      if ((await unpack(await fetchArchive(source, sha256, signal), sha256, installation)) !== version) {
        throw new Problem(`The server's archive is not of version ${version}.`);
      }
      const command = [join(installation.folderOf(version), COMMAND), "--version"];
      await promisify(execFile)(process.execPath, command, { timeout: START_MS }).catch((cause: unknown) => {
        throw new Problem(`Version ${version} does not start on Node ${process.version}. ${messageOf(cause)}`);
      });
      installation.point("next", version);
    } catch (error) {
      installation.prune();
      throw error;
    }
  }

  /** Takes an upgrade that has begun to its end. Undefined if there is none. */
  async finish(): Promise<Outcome | undefined> {
    const { installation, supervisor, trialMs, say } = this.#options;
    if (installation.versionAt("next")) {
      say("Waiting for the agent's work to end.");
      if (!(await this.#agentPasses("next", Infinity))) {
        installation.unlink("next");
        return "cancelled";
      }
      const running = await supervisor.isRunning();
      installation.rename("next", "trial");
      if (!running && !supervisor.starts) return "postponed";
    }
    if (installation.versionAt("trial")) {
      say(`Starting ${installation.versionAt("trial")}.`);
      await supervisor.restart();
      const passed = await this.#agentPasses("trial", trialMs);
      if (!installation.versionAt("trial")) return undefined;
      installation.rename("trial", passed ? "current" : "rejected");
      if (passed) return "upgraded";
    }
    if (!installation.versionAt("rejected")) return undefined;
    await supervisor.restart();
    installation.unlink("rejected");
    installation.prune();
    return "rolled back";
  }

  /**
   * False once the time is up, the request is withdrawn, or the install line has removed the link. An agent that is
   * stopped has no work.
   */
  async #agentPasses(link: Link, withinMs: number): Promise<boolean> {
    const { installation, stateDir, supervisor, signal } = this.#options;
    for (const began = performance.now(); performance.now() - began < withinMs; await pause(POLL_MS, signal)) {
      const stamp = installation.stampOf(link);
      const answer = readyFile(stateDir).read();
      if (!stamp || answer === withdrawalOf(stamp)) return false;
      if (answer === stamp || (link === "next" && !(await supervisor.isRunning()))) return true;
    }
    return false;
  }
}
