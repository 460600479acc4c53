import { randomBytes } from "node:crypto";
import { setMaxListeners } from "node:events";
import { realpathSync } from "node:fs";
import { dirname, join, resolve } from "node:path";
import type { Logger } from "pino";
import { messageOf } from "../../schemas/errors.ts";
import { within } from "../../system/async.ts";
import type { ConnectedServer } from "../connection/dialer.ts";
import { ServerLink } from "../connection/server-link.ts";
import type { Devices } from "../devices/index.ts";
import type { IdentityStore } from "../identity/store.ts";
import { Sandboxes } from "../process/sandboxes.ts";
import { StreamDialer } from "../streams/stream-dialer.ts";
import { Workspace } from "../workspace/workspace.ts";
import { DeviceWorker, type Unfinished } from "./device-worker.ts";
import { InputCache } from "./input-cache.ts";
import { endLeftovers } from "./leftovers.ts";
import { TrafficPriority } from "./traffic-priority.ts";
import type { WorkContext } from "./work-context.ts";

const DEFAULT_CACHE_MIB = 2048;
/** How long a stopping agent tries to report. It allows for an action that has to be killed. */
const FAREWELL_MS = 5000;

export interface WorkOptions {
  store: IdentityStore;
  devices: Devices;
  configFile: string | undefined;
  dataDir?: string | undefined;
  log: Logger;
}

export interface Work {
  /** Called for each heartbeat that the server accepts, once it has this host's devices. */
  synced(link: ConnectedServer): void;
  /** Ends every action and cleans up after it. A result that cannot be delivered soon stays on disk. */
  stop(): Promise<void>;
}

/** Ends whatever an earlier agent left running, then serves tasks on every device that has actions. */
export async function startWork({ store, devices, configFile, dataDir, log }: WorkOptions): Promise<Work> {
  const stateDir = realpathSync(store.stateDir);
  const attemptsDir = join(stateDir, "attempts");
  const [stopping, leaving] = [new AbortController(), new AbortController()];
  setMaxListeners(0, stopping.signal, leaving.signal);
  const background = new Set<Promise<unknown>>();
  const uplink = new ServerLink();
  const configDir = configFile ? dirname(resolve(configFile)) : stateDir;
  const sandboxes = new Sandboxes({ stateDir, dataDir, configDir, config: devices.config, log });
  const site: WorkContext = {
    uplink,
    switchboard: new StreamDialer(uplink, store, log),
    store,
    cache: new InputCache(join(stateDir, "cache"), () => (devices.config().cache_mib ?? DEFAULT_CACHE_MIB) * 2 ** 20),
    priority: new TrafficPriority(),
    log,
    sandboxes,
    configDir,
    stopping: stopping.signal,
    leaving: leaving.signal,
    newWorkspace: () => new Workspace(join(attemptsDir, randomBytes(8).toString("hex"))),
    discard(workspace) {
      const warn = (error: unknown): void => log.warn(`A working folder could not be removed. ${messageOf(error)}`);
      site.inBackground(workspace.remove().catch(warn));
    },
    inBackground(work) {
      background.add(work);
      void work.finally(() => background.delete(work));
    },
  };

  const unfinished: Unfinished[] = [];
  for (const workspace of await endLeftovers(attemptsDir, sandboxes, log)) {
    const { ticket } = workspace.journal.entries;
    if (ticket) unfinished.push({ workspace, ticket });
    else site.discard(workspace);
  }

  const stations = new Map<string, DeviceWorker>();
  function stationOf(deviceId: string): DeviceWorker {
    const own = (): Unfinished[] => unfinished.filter(({ ticket }) => ticket.device_id === deviceId);
    const station = stations.get(deviceId) ?? new DeviceWorker(site, deviceId, () => devices.get(deviceId), own());
    stations.set(deviceId, station);
    return station;
  }
  // A board that appears is checked before the server hears of it, and so before it is offered work.
  const stopListening = devices.onChange(() => {
    for (const [deviceId, device] of devices.byId()) stations.get(deviceId)?.notice(device);
  });

  return {
    synced(link) {
      site.uplink.attach(link);
      for (const { ticket } of unfinished) stationOf(ticket.device_id).open(undefined);
      unfinished.length = 0;
      for (const [deviceId, device] of devices.byId()) {
        if (device.repertoire.actions.size > 0 || device.repertoire.health) stationOf(deviceId).open(device);
      }
    },
    async stop() {
      stopListening();
      stopping.abort();
      const closed = Promise.all([...stations.values()].map((station) => station.closed())).then(async () => {
        while (background.size > 0) await Promise.all(background);
      });
      if (site.uplink.online) await within(FAREWELL_MS, closed);
      leaving.abort();
      await closed;
      await sandboxes.stop();
    },
  };
}
