import { once } from "node:events";
import { createLogger } from "../logger.ts";
import { stopSignal } from "../stop-signal.ts";
import type { ServerFlags } from "./flags.ts";
import { withServer } from "./start.ts";

export function serve(flags: ServerFlags): Promise<void> {
  const signal = stopSignal();
  return withServer(flags, { log: createLogger(), signal }, async () => {
    if (!signal.aborted) await once(signal, "abort");
  });
}
