import { statSync } from "node:fs";
import { type OnlineHost, runAgent } from "../../agent/index.ts";
import type { Upgradable } from "../../agent/upgrade/follower.ts";
import { keepInspectorClosed } from "../../system/disable-debugger.ts";
import { Installation } from "../../system/releases/installation.ts";
import { SLOW_MS } from "../../system/slow-waits.ts";
import { packageFolder, version } from "../../system/version.ts";
import { createLogger } from "../logger.ts";
import { stopSignal } from "../stop-signal.ts";
import { escapeControls, print } from "../terminal.ts";
import type { AgentFlags } from "./flags.ts";
import { isService } from "./service-files.ts";
import { stopWithSupervisor, supervise, upgraderStarter } from "./supervise.ts";

function announce({ host_id: hostId, state }: OnlineHost): void {
  const next = state === "pending" ? ` It gets no work until an operator runs: muster hosts approve ${hostId}` : "";
  print(escapeControls(`Host ${hostId} is online (${state}).${next}`));
}

function runHere({ config, label, ...flags }: AgentFlags, signal: AbortSignal, upgradable?: Upgradable): Promise<void> {
  const log = createLogger();
  const slow = setTimeout(() => log.info("Waiting for a connection to the server."), SLOW_MS).unref();
  return runAgent({
    ...flags,
    configFile: config,
    labels: label,
    log,
    signal,
    upgradable,
    onOnline(host) {
      clearTimeout(slow);
      announce(host);
    },
  });
}

/** An agent that is run by hand leaves alone an installation that is the service's, or another user's. */
function isOwn(installation: Installation): boolean {
  return statSync(installation.home).uid === process.getuid?.() && !isService(installation);
}

/** An agent that another release replaces ends. If nothing supervises it, this process then runs that release. */
export async function run(flags: AgentFlags): Promise<void> {
  keepInspectorClosed();
  const signal = stopSignal();
  const installation = Installation.holding(packageFolder);
  const supervisor = process.env.MUSTER_SUPERVISOR;
  if (!installation || (!supervisor && !isOwn(installation))) return runHere(flags, signal);

  if (supervisor === "muster") stopWithSupervisor();
  // For the service, a path unit starts it as root.
  const startUpgrader = supervisor === "systemd" ? () => {} : upgraderStarter(installation, flags, signal);
  if (supervisor || (installation.active === version && !installation.versionAt("rejected"))) {
    const replaced = new AbortController();
    const onReplaced = (): void => replaced.abort();
    await runHere(flags, AbortSignal.any([signal, replaced.signal]), { installation, startUpgrader, onReplaced });
  }
  if (!supervisor) process.exitCode = await supervise(installation, startUpgrader, signal);
}
