import { closeSync, statSync } from "node:fs";
import { join } from "node:path";
import { loadConfig } from "../../agent/config/load.ts";
import { printableText } from "../../agent/discovery/usb-device.ts";
import { readIdentity } from "../../agent/identity/file.ts";
import { fetchRelease, type ReleaseSource } from "../../agent/upgrade/download.ts";
import { failureFile, requestFile } from "../../agent/upgrade/exchange.ts";
import { pinnedServer, pinnedSource } from "../../agent/upgrade/pinned-server.ts";
import { type Outcome, type Supervisor, Upgrader, type UpgraderOptions } from "../../agent/upgrade/upgrader.ts";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { isSystemError } from "../../system/bugs.ts";
import { openLocked } from "../../system/file-lock.ts";
import { Installation } from "../../system/releases/installation.ts";
import { packageFolder } from "../../system/version.ts";
import { Interrupted } from "../exit-codes.ts";
import { defaultStateDir } from "../options.ts";
import { stopSignal } from "../stop-signal.ts";
import { escapeControls, print } from "../terminal.ts";
import type { UpgradeFlags } from "./flags.ts";
import { runTool } from "./install-service.ts";
import { isService, STATE_DIR, UNIT } from "./service-files.ts";
import { adoptServiceProxy } from "./service-proxy.ts";

const ROLLED_BACK = "The new agent did not come online in time, so the old one runs again. The host's log says why.";

interface Context extends UpgraderOptions {
  upgrader: Upgrader;
  service: boolean;
}

const systemd: Supervisor = {
  starts: true,
  isRunning: async () => (await runTool("systemctl", ["show", "--value", "--property=SubState", UNIT])) === "running",
  // A unit that fails to start is found out by the trial.
  restart: async () => void (await runTool("systemctl", ["restart", "--no-block", UNIT])),
};

/** Such an agent follows the links by itself. */
function foreground(stateDir: string): Supervisor {
  async function isRunning(): Promise<boolean> {
    const lock = openLocked(join(stateDir, "agent.lock"));
    if (lock !== undefined) closeSync(lock);
    return lock === undefined;
  }
  return { starts: false, isRunning, restart: async () => {} };
}

async function agentsSource(stateDir: string): Promise<ReleaseSource> {
  const server = (await readIdentity(stateDir))?.server;
  if (!server)
    throw new Problem(`No agent has joined from ${stateDir}. Give its --state-dir, or run a new install line.`);
  return { ...server, urls: [...server.urls, ...(server.learnt_urls ?? [])] };
}

/** The service's user can point its files at any server, so root does not take their word. */
async function trustedSource(
  { service, installation, signal }: Context,
  claimed: ReleaseSource,
): Promise<ReleaseSource> {
  return service ? pinnedSource(installation, claimed, signal) : claimed;
}

/** Does what the server has asked of the agent, which reports the result. With no request, it moves root's pin to a new CA. */
async function serveRequest(context: Context, configFile: string | undefined): Promise<Outcome | undefined> {
  const { installation, stateDir, upgrader } = context;
  const [request, failure] = [requestFile(stateDir).read(), failureFile(installation)];
  if (!request || request.id === failure.read()?.id || request.version === installation.active) {
    if (pinnedServer(installation)) await pinnedSource(installation, await agentsSource(stateDir), context.signal);
    return undefined;
  }
  try {
    const config = await loadConfig(configFile).catch((cause: unknown) => {
      throw new Problem("The host's config cannot be loaded, so it allows no upgrade. Correct it.", { cause });
    });
    if (!config.remote_upgrade) throw new Problem("The host's config does not have `remote_upgrade: true`.");
    const claimed = { urls: [request.url], fingerprint: request.fingerprint };
    await upgrader.prepare(await trustedSource(context, claimed), request);
    // Written now, so that a rollback needs no free space.
    failure.write({ id: request.id, message: ROLLED_BACK, stamp: installation.stampOf("next") });
  } catch (error) {
    if (context.signal.aborted) throw error;
    installation.unlink("next");
    failure.write({ id: request.id, message: printableText(messageOf(error), 512) });
    throw error;
  }
  return upgrader.finish();
}

async function takeServersRelease(context: Context): Promise<Outcome | undefined> {
  const { installation, stateDir, upgrader, signal, say } = context;
  const source = await trustedSource(context, await agentsSource(stateDir));
  const release = await fetchRelease(source, signal);
  if (release.version === installation.active)
    return void say(`The agent has the server's version, ${release.version}.`);
  await upgrader.prepare(source, release);
  return upgrader.finish().finally(() => signal.aborted && installation.unlink("next"));
}

function report(outcome: Outcome | undefined, { installation, say }: Context): void {
  if (outcome === "rolled back") throw new Problem(ROLLED_BACK);
  if (outcome === "upgraded") say(`The agent is online with version ${installation.active}.`);
  if (outcome === "cancelled") say("The upgrade was called off.");
  if (outcome === "postponed") say(`The agent is not running. It tries ${installation.active} when it next starts.`);
}

export async function upgrade(flags: UpgradeFlags): Promise<void> {
  const installation = Installation.holding(packageFolder);
  if (!installation) {
    throw new Problem("The install line did not install this copy. Run the line from `muster installer --agent`.");
  }
  const service = isService(installation);
  if (service && process.getuid?.() !== 0) throw new Problem("The agent is a service, so run this as root.");
  if (service) await adoptServiceProxy();
  // The agent's user must be able to read what this writes.
  process.umask(0o022);
  const stateDir = flags.stateDir ?? (service ? STATE_DIR : defaultStateDir);
  const owner = statSync(stateDir, { throwIfNoEntry: false })?.uid;
  // That user's files would choose the server, and so the code that this user runs.
  if (!service && owner !== undefined && owner !== process.getuid?.()) {
    throw new Problem(
      `${stateDir} is another user's, and its agent is not this installation's service. ` +
        "Run this as that user, or run the line from `muster installer --agent`.",
    );
  }
  const signal = stopSignal();
  const say = (line: string): void => print(escapeControls(line));
  const supervisor = service ? systemd : foreground(stateDir);
  const options = { installation, stateDir, supervisor, trialMs: flags.trialTime, signal, say };
  const upgrader = new Upgrader(options);
  const context = { ...options, upgrader, service };
  try {
    await upgrader.exclusively(async () => {
      // With no agent there, a trial that was postponed could only fail.
      const stopped = !flags.requested && !supervisor.starts && !(await supervisor.isRunning());
      if (stopped && installation.versionAt("trial")) installation.unlink("trial");
      report(await upgrader.finish(), context);
      if (installation.upgrading) return;
      report(await (flags.requested ? serveRequest(context, flags.config) : takeServersRelease(context)), context);
    });
  } catch (cause) {
    if (signal.aborted)
      throw new Interrupted("Stopped. A new agent that has started is still rolled back if it fails.");
    if (!isSystemError(cause)) throw cause;
    throw new Problem(`Cannot upgrade (${messageOf(cause)}). Free some space, or make ${installation.home} writable.`);
  }
}
