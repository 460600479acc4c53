import type { Logger } from "pino";
import { createActor, toPromise } from "xstate";
import { backoffMs } from "../../client/transport/backoff.ts";
import type { HostState } from "../../schemas/entities/fleet.ts";
import { onAbort } from "../../system/async.ts";
import type { IdentityStore } from "../identity/store.ts";
import type { DeviceReporter } from "./device-reporter.ts";
import { Dialer, type Link } from "./dialer.ts";
import { explainEnd, explainSetback } from "./failures.ts";
import { joinServer } from "./join.ts";
import { type ConnectionInput, connectionMachine } from "./machine.ts";
import { Session } from "./session.ts";

/** How many different warnings one outage remembers having given. */
const REMEMBERED_SETBACKS = 32;

export interface OnlineHost {
  host_id: string;
  state: HostState;
}

export interface ConnectionParts {
  store: IdentityStore;
  roster: DeviceReporter;
  log: Logger;
  onOnline?: (host: OnlineHost) => void;
  /** Called for each heartbeat that the server accepts, once it has this host's devices. */
  onSynced(link: Link): void;
}

function effectsOf({ store, roster, log, onOnline, onSynced }: ConnectionParts): ConnectionInput {
  const dialer = new Dialer(store);
  const setbacks = new Set<string>();
  let announcedState: HostState | undefined;

  return {
    backoffMs,
    needsJoin: () => !store.current.host_id || store.current.token !== undefined,
    join: (signal) => joinServer(store, dialer, log, signal),
    connect: (signal) => dialer.asHost(signal),
    serve(link, report) {
      const session = new Session({
        link,
        roster,
        store,
        log,
        onServers: (servers) => dialer.learn(servers),
        onLost: (error) => report({ type: "lost", error }),
        onSynced(state) {
          report({ type: "synced" });
          onSynced(link);
          if (setbacks.size > 0) log.info(`Connected to ${link.url}.`);
          setbacks.clear();
          if (state !== announcedState) onOnline?.({ host_id: store.current.host_id as string, state });
          announcedState = state;
        },
      });
      return () => session.stop();
    },
    reportSetback(error) {
      const message = explainSetback(error, store);
      if (setbacks.has(message)) return;
      if (setbacks.size >= REMEMBERED_SETBACKS) setbacks.clear();
      setbacks.add(message);
      log.warn(`${message} The agent keeps trying.`);
    },
  };
}

/** Joins if need be, then keeps the host connected. Resolves once aborted; rejects when retrying cannot help. */
export async function stayConnected(parts: ConnectionParts, signal: AbortSignal): Promise<void> {
  if (signal.aborted) return;
  const actor = createActor(connectionMachine, { input: effectsOf(parts) });
  const stopListening = onAbort(signal, () => actor.stop());
  const ended = toPromise(actor).finally(stopListening);
  actor.start();
  // A machine that was stopped has no output.
  const output = await ended;
  if (output) throw explainEnd(output.error, parts.store);
}
