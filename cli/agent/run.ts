import { type OnlineHost, runAgent } from "../../agent/index.ts";
import { keepInspectorClosed } from "../../system/disable-debugger.ts";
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
  return runAgent({
    ...flags,
    configFile: config,
    labels: label,
    log: createLogger(),
    signal: stopSignal(),
    onOnline: announce,
  });
}
