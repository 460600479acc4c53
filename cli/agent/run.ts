import { type OnlineHost, runAgent } from "../../agent/index.ts";
import { keepInspectorClosed } from "../../system/disable-debugger.ts";
import { SLOW_MS } from "../../system/slow-waits.ts";
import { createLogger } from "../logger.ts";
import { stopSignal } from "../stop-signal.ts";
import { escapeControls, print } from "../terminal.ts";
import type { AgentFlags } from "./flags.ts";

function announce({ host_id: hostId, state }: OnlineHost): void {
  const next = state === "pending" ? ` It gets no work until an operator runs: muster hosts approve ${hostId}` : "";
  print(escapeControls(`Host ${hostId} is online (${state}).${next}`));
}

export function run({ config, label, ...flags }: AgentFlags): Promise<void> {
  keepInspectorClosed();
  const log = createLogger();
  const slow = setTimeout(() => log.info("Waiting for a connection to the server."), SLOW_MS).unref();
  return runAgent({
    ...flags,
    configFile: config,
    labels: label,
    log,
    signal: stopSignal(),
    onOnline(host) {
      clearTimeout(slow);
      announce(host);
    },
  });
}
