import type { Logger } from "pino";
import { createActor, toPromise } from "xstate";
import { backoffMs } from "../../client/transport/backoff.ts";
import type { HostState } from "../../schemas/entities/fleet.ts";
import { onAbort } from "../../system/async.ts";
import type { IdentityStore } from "../identity/store.ts";
import type { DeviceReporter } from "./device-reporter.ts";
import { type ConnectedServer, Dialer } from "./dialer.ts";
import { explainFatal, explainRetry } from "./failures.ts";
import { HeartbeatLoop } from "./heartbeat-loop.ts";
import { joinServer } from "./join.ts";
import { type ConnectionEffects, connectionMachine } from "./machine.ts";

/** Each warning is logged once in an outage. This bounds how many are remembered. */
const REMEMBERED_WARNINGS = 32;

export interface OnlineHost {
  host_id: string;
  state: HostState;
}

export interface ConnectionOptions {
  store: IdentityStore;
  devices: DeviceReporter;
  log: Logger;
  onOnline?: (host: OnlineHost) => void;
  /** Called for each heartbeat that the server accepts, once it has this host's devices. */
  onSynced(server: ConnectedServer): void;
}

function effectsOf({ store, devices, log, onOnline, onSynced }: ConnectionOptions): ConnectionEffects {
  const dialer = new Dialer(store);
  const warnings = new Set<string>();
  let announcedState: HostState | undefined;

  return {
    backoffMs,
    needsJoin: () => !store.current.host_id || store.current.token !== undefined,
    join: (signal) => joinServer(store, dialer, log, signal),
    connect: (signal) => dialer.asHost(signal),
    serve(server, report) {
      const heartbeats = new HeartbeatLoop({
        server,
        devices,
        store,
        log,
        onServers: (servers) => dialer.learn(servers),
        onLost: (error) => report({ type: "lost", error }),
        onSynced(state) {
          report({ type: "synced" });
          onSynced(server);
          if (warnings.size > 0) log.info(`Connected to ${server.url}.`);
          warnings.clear();
          if (state !== announcedState) onOnline?.({ host_id: store.current.host_id as string, state });
          announcedState = state;
        },
      });
      return () => heartbeats.stop();
    },
    reportFailure(error) {
      const message = explainRetry(error, store);
      if (warnings.has(message)) return;
      if (warnings.size >= REMEMBERED_WARNINGS) warnings.clear();
      warnings.add(message);
      log.warn(`${message} The agent keeps trying.`);
    },
  };
}

/** Joins if need be, then keeps the host connected. Resolves once aborted; rejects when retrying cannot help. */
export async function stayConnected(options: ConnectionOptions, signal: AbortSignal): Promise<void> {
  if (signal.aborted) return;
  const actor = createActor(connectionMachine, { input: effectsOf(options) });
  const stopListening = onAbort(signal, () => actor.stop());
  const ended = toPromise(actor).finally(stopListening);
  actor.start();
  // A machine that was stopped has no output.
  const output = await ended;
  if (output) throw explainFatal(output.error, options.store);
}
