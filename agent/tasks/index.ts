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
import type { HostStatus } from "../status/host-status.ts";
import { StreamDialer } from "../streams/stream-dialer.ts";
import { Workspace } from "../workspace/workspace.ts";
import type { SavedAttempt } from "./attempt.ts";
import { endLeftovers } from "./crash-cleanup.ts";
import { DeviceWorker } from "./device-worker.ts";
import { HostFaults } from "./host-faults.ts";
import { InputCache } from "./input-cache.ts";
import { PendingPromises } from "./pending-promises.ts";
import { StateDisk } from "./state-disk.ts";
import type { WorkContext } from "./work-context.ts";
import { WorkGate } from "./work-gate.ts";

const DEFAULT_CACHE_MIB = 16_384;
/** How long a stopping agent tries to report. It allows for an action that has to be killed. */
const FINAL_REPORT_MS = 5000;

export interface WorkOptions {
  store: IdentityStore;
  devices: Devices;
  status: HostStatus;
  configFile: string | undefined;
  dataDir?: string | undefined;
  log: Logger;
}

export interface Work {
  gate: WorkGate;
  /** Resolves once no attempt is running or uploading. Close the gate first. */
  idle(): Promise<void>;
  /** Called for each heartbeat that the server accepts, once it has this host's devices. */
  synced(link: ConnectedServer): void;
  /** Ends every action and cleans up after it. A result that cannot be delivered soon stays on disk. */
  stop(): Promise<void>;
}

/** Ends whatever an earlier agent left running, then serves tasks on every device that has actions. */
export async function startWork({ store, devices, status, configFile, dataDir, log }: WorkOptions): Promise<Work> {
  const stateDir = realpathSync(store.stateDir);
  const attemptsDir = join(stateDir, "attempts");
  const [stopping, exiting] = [new AbortController(), new AbortController()];
  setMaxListeners(0, stopping.signal, exiting.signal);
  const serverLink = new ServerLink();
  const configDir = configFile ? dirname(resolve(configFile)) : stateDir;
  const sandboxes = new Sandboxes({ stateDir, dataDir, configDir, configFile, config: devices.config, log });
  const leftovers = await endLeftovers(attemptsDir, sandboxes, log);
  await sandboxes.recordWhetherMaskWorks();
  const cache = new InputCache(
    join(stateDir, "cache"),
    () => (devices.config().cache_mib ?? DEFAULT_CACHE_MIB) * 2 ** 20,
  );
  const newWorkspace = (): Workspace => new Workspace(join(attemptsDir, randomBytes(8).toString("hex")));
  const makeRoom = (): Promise<void> => cache.makeRoom();
  const disk = new StateDisk({ stateDir, status, log, stopping: stopping.signal, newWorkspace, makeRoom });
  const work: WorkContext = {
    serverLink,
    streamDialer: new StreamDialer(serverLink, store, log),
    store,
    cache,
    disk,
    gate: new WorkGate(),
    hostFaults: new HostFaults(disk, status),
    urgentTransfers: new PendingPromises(),
    log,
    sandboxes,
    configDir,
    stopping: stopping.signal,
    exiting: exiting.signal,
    newWorkspace,
    discard(workspace) {
      const warn = (error: unknown): void => log.warn(`A working folder could not be removed. ${messageOf(error)}`);
      void work.background.track(workspace.remove().catch(warn));
    },
    background: new PendingPromises(),
  };

  const unfinished: SavedAttempt[] = [];
  for (const workspace of leftovers) {
    const { ticket: info } = workspace.journal.entries;
    if (info) unfinished.push({ workspace, info });
    else work.discard(workspace);
  }

  const workers = new Map<string, DeviceWorker>();
  function workerOf(deviceId: string): DeviceWorker {
    const own = (): SavedAttempt[] => unfinished.filter(({ info }) => info.device_id === deviceId);
    const worker = workers.get(deviceId) ?? new DeviceWorker(work, deviceId, () => devices.get(deviceId), own());
    workers.set(deviceId, worker);
    return worker;
  }
  // A new board's health check starts before the server hears of the board, and so before it is offered a task.
  const stopListening = devices.onChange(() => {
    for (const [deviceId, device] of devices.byId()) workers.get(deviceId)?.checkHealthIfDue(device);
  });

  return {
    gate: work.gate,
    idle: () => work.background.untilEmpty(),
    synced(link) {
      work.serverLink.attach(link);
      for (const { info } of unfinished) workerOf(info.device_id).start(undefined);
      unfinished.length = 0;
      for (const [deviceId, device] of devices.byId()) {
        if (device.actions.byName.size > 0 || device.actions.health) workerOf(deviceId).start(device);
      }
    },
    async stop() {
      stopListening();
      stopping.abort();
      const stopped = Promise.all([...workers.values()].map((worker) => worker.stopped())).then(() =>
        work.background.untilEmpty(),
      );
      if (work.serverLink.online) await within(FINAL_REPORT_MS, stopped);
      exiting.abort();
      await stopped;
      await sandboxes.stop();
    },
  };
}
