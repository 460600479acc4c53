import { rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import type { Logger } from "pino";
import { Problem } from "../../schemas/errors.ts";
import { ignoring, isSystemError } from "../../system/bugs.ts";
import type { AgentConfig } from "../config/schema.ts";
import { type AccessPolicy, accessRules, grantedPaths, hasAdb } from "./access-rules.ts";
import { BOARDS_STAY_OPEN, closedFiles } from "./board-files.ts";
import { withholdMountCapabilities } from "./capabilities.ts";
import { DeviceMask, MASK_WORKS_FILE } from "./device-mask.ts";
import { endProcesses, findProcesses, type MarkedProcess, type Search, sendSignal } from "./find-and-kill.ts";
import { landlockVersion } from "./landlock.ts";
import { agentMark, programMarksOf } from "./process-marks.ts";
import { rawDevices } from "./raw-devices.ts";
import { type Restrictions, Sandbox } from "./sandbox.ts";
import { daemonPattern } from "./shared-daemons.ts";
import type { Confinement } from "./spawn-confined.ts";

export interface SandboxesOptions extends Pick<AccessPolicy, "stateDir" | "dataDir" | "configDir"> {
  configFile?: string | undefined;
  config(): AgentConfig;
  log: Pick<Logger, "warn">;
}

/** What one attempt's programs need. */
export interface SandboxNeeds extends Pick<AccessPolicy, "programs" | "searchFolders" | "devicePaths"> {
  deviceId: string;
  /** Real paths, which no other attempt gets. */
  ownFolders: string[];
  /** Takes back the access to those folders from a daemon that outlives the sandbox. */
  revoke?(): void;
}

function describe(processes: MarkedProcess[]): string {
  const named = processes.slice(0, 3).map(({ pid, command }) => `${pid} (${command.split(" ")[0]})`);
  return named.join(", ") + (processes.length > named.length ? " and more" : "");
}

function unkillable(survivors: MarkedProcess[]): Problem {
  return new Problem(
    `Process ${describe(survivors)} cannot be killed, and may still drive the device, so only recovery actions run ` +
      "on it. End the process as root, or replug the device if the process is stuck in a driver.",
  );
}

function mayHoldPasswords({ devices, rules }: AgentConfig): boolean {
  return [...devices, ...rules].some(({ vars, power }) => vars || power);
}

/** An agent's sandboxes, each known by the workspace that it serves. */
export class Sandboxes {
  readonly #options: SandboxesOptions;
  readonly #mark: number;
  readonly #mask = new DeviceMask();
  readonly #open = new Map<object, Sandbox>();
  /** Processes that could not be killed, by id. */
  readonly #survivors = new Map<number, MarkedProcess>();
  #warnedOfOpenBoards = false;

  constructor(options: SandboxesOptions) {
    this.#options = options;
    this.#mark = agentMark(options.stateDir);
    withholdMountCapabilities();
  }

  /** The workspace's sandbox. A new one keeps the config that is in force now. */
  of(workspace: object, needs: () => SandboxNeeds): Sandbox {
    if (process.platform === "win32") throw new Problem("An agent on Windows cannot run programs. Use Linux or macOS.");
    const sandbox = this.#open.get(workspace) ?? this.#create(needs());
    this.#open.set(workspace, sandbox);
    return sandbox;
  }

  /** Whether a new sandbox confines its programs. */
  get isolates(): boolean {
    return this.#options.config().isolation !== "none";
  }

  /** Ends all that the workspace's programs have left. Rejects with a Problem if something cannot be killed. */
  async close(workspace: object): Promise<void> {
    const sandbox = this.#open.get(workspace);
    this.#open.delete(workspace);
    await sandbox?.close();
  }

  /** Throws a Problem while a process that could not be killed may still drive the device. */
  requireNoSurvivors(deviceId: string): void {
    if (this.#survivors.size === 0) return;
    const programs = programMarksOf(deviceId);
    const known = [...this.#survivors.values()].filter(({ program }) => programs.includes(program));
    if (known.length === 0) return;
    const alive = findProcesses({ ...this.#search(), programs }).filter(({ pid }) => this.#survivors.has(pid));
    for (const { pid } of alive) sendSignal(pid, "SIGKILL");
    if (alive.length > 0) throw unkillable(alive);
    for (const { pid } of known) this.#survivors.delete(pid);
  }

  /** Ends what an earlier agent with this state folder left running. Call it before any program starts. */
  async endLeftovers(): Promise<void> {
    const find = (): MarkedProcess[] => findProcesses(this.#search());
    const leftovers = find();
    if (leftovers.length === 0) return;
    this.#options.log.warn(`Ending what the last agent left running: process ${describe(leftovers)}.`);
    const survivors = await endProcesses(find);
    if (survivors.length > 0) this.#noteSurvivors(survivors);
  }

  /** Leaves word for doctor, which has other rights than the agent and so cannot try it. */
  async recordWhetherMaskWorks(): Promise<void> {
    const file = join(this.#options.stateDir, MASK_WORKS_FILE);
    const recorded = this.isolates && this.#mask.works() ? writeFile(file, "") : rm(file, { force: true });
    await recorded.catch(ignoring(isSystemError));
  }

  async stop(): Promise<void> {
    // What cannot be killed has been logged.
    await Promise.allSettled([...this.#open.keys()].map((workspace) => this.close(workspace)));
    this.#mask.close();
  }

  #search(): Search {
    return { agent: this.#mark, daemons: new RegExp(daemonPattern(this.#options.config())) };
  }

  #noteSurvivors(survivors: MarkedProcess[]): Problem {
    for (const survivor of survivors) this.#survivors.set(survivor.pid, survivor);
    const problem = unkillable(survivors);
    this.#options.log.warn(problem.message);
    return problem;
  }

  #create(needs: SandboxNeeds): Sandbox {
    const config = this.#options.config();
    return new Sandbox({
      agentMark: this.#mark,
      deviceId: needs.deviceId,
      daemons: daemonPattern(config),
      confine:
        config.isolation === "none" ? undefined : (restrictions) => this.#confinement(config, needs, restrictions),
      onDaemonLeft: () => needs.revoke?.(),
      isSurvivor: (pid) => this.#survivors.has(pid),
      onSurvivors: (survivors) => this.#noteSurvivors(survivors),
    });
  }

  #confinement(config: AgentConfig, needs: SandboxNeeds, { otherBoards, listens }: Restrictions): Confinement {
    landlockVersion();
    const { sandbox, shared_daemons, share_adb = true } = config;
    const { stateDir, dataDir, configDir, configFile } = this.#options;
    const own = { stateDir, dataDir, configDir, secretConfig: mayHoldPasswords(config) ? configFile : undefined };
    const granted = grantedPaths([...(sandbox?.read ?? []), ...(sandbox?.write ?? [])], configDir);
    const raw = rawDevices().filter((path) => !granted.includes(path));
    const sharedUsb = !!otherBoards && (shared_daemons.length > 0 || (share_adb && hasAdb(needs)));
    const { denied: deniedBoards, masked } = closedFiles(otherBoards, granted, sharedUsb);
    const namespace = this.#mask.open([...raw, ...masked]);
    if (namespace === undefined && masked.length > 0 && !this.#warnedOfOpenBoards) {
      this.#warnedOfOpenBoards = true;
      this.#options.log.warn(BOARDS_STAY_OPEN);
    }
    const deniedDevices = namespace === undefined ? raw : [];
    const rules = accessRules({ sandbox, ...own, deniedDevices, deniedBoards, ...needs });
    for (const path of needs.ownFolders) rules.push({ path, access: "write" });
    return { rules, namespace, listens, anyUnixSocket: sandbox?.unix_sockets ?? false };
  }
}
