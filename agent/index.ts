import { onAbort } from "../system/async.ts";
import { lockFolder } from "../system/folder-lock.ts";
import type { ConnectedServer } from "./connection/dialer.ts";
import { type OnlineHost, stayConnected } from "./connection/index.ts";
import { startDevices } from "./devices/index.ts";
import { readIdentity } from "./identity/file.ts";
import { type IdentityOptions, openIdentity } from "./identity/open.ts";
import { HostStatus } from "./status/host-status.ts";
import { startWork } from "./tasks/index.ts";
import { type Upgradable, UpgradeFollower } from "./upgrade/follower.ts";

export type { OnlineHost };

export interface AgentOptions extends IdentityOptions {
  configFile?: string;
  /** The data folder of a server on this machine, which programs must not read. */
  dataDir?: string;
  /** Adds two simulated boards. */
  simulated?: boolean;
  upgradable?: Upgradable;
  signal: AbortSignal;
  /** Called when the host is first online with its devices, and again whenever its state changes. */
  onOnline?: (host: OnlineHost) => void;
}

/** Runs a host's agent. Resolves once the signal has stopped it, and rejects with a Problem if it cannot go on. */
export async function runAgent(options: AgentOptions): Promise<void> {
  const { stateDir, configFile, simulated = false, log, signal, onOnline } = options;
  const lock = lockFolder(stateDir, "agent", "--state-dir");
  try {
    // The identity is saved first, so devices.json without identity.json always means that an identity was lost.
    const store = await openIdentity(options);
    const status = new HostStatus();
    const devices = await startDevices({ stateDir, configFile, simulated, status, log });
    try {
      const work = await startWork({ store, devices, status, configFile, dataDir: options.dataDir, log });
      const upgrades = new UpgradeFollower({ upgradable: options.upgradable, store, devices, work, status, log });
      function onSynced(server: ConnectedServer): void {
        work.synced(server);
        upgrades.synced(server);
      }
      // The connection closes after the work has stopped, so that an interrupted attempt can still be reported.
      const disconnect = new AbortController();
      const stopListening = onAbort(signal, () => void work.stop().finally(() => disconnect.abort()));
      try {
        await stayConnected({ store, devices, log, onOnline, onSynced }, disconnect.signal);
      } finally {
        stopListening();
        upgrades.stop();
        await work.stop();
      }
    } finally {
      await Promise.all([devices.stop(), store.settled()]);
    }
  } finally {
    lock.release();
  }
}

/** Whether the agent in this folder has a host id. Rejects with a Problem if its identity is damaged. */
export async function hasIdentity(stateDir: string): Promise<boolean> {
  const identity = await readIdentity(stateDir);
  return identity !== undefined && "secret" in identity && identity.host_id !== undefined;
}
