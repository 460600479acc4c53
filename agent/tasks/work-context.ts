import type { Logger } from "pino";
import type { ActionContext, ActionHandler } from "../actions/action-context.ts";
import type { Action, DeviceActions } from "../config/device-actions.ts";
import type { ServerLink } from "../connection/server-link.ts";
import type { Device } from "../devices/device.ts";
import type { DeviceLock } from "../devices/device-lock.ts";
import type { IdentityStore } from "../identity/store.ts";
import type { Sandboxes } from "../process/sandboxes.ts";
import type { StreamDialer } from "../streams/stream-dialer.ts";
import type { AttemptInfo } from "../workspace/journal.ts";
import type { Workspace } from "../workspace/workspace.ts";
import type { HostFaults } from "./host-faults.ts";
import type { InputCache } from "./input-cache.ts";
import type { PendingPromises } from "./pending-promises.ts";
import type { StateDisk } from "./state-disk.ts";
import type { WorkGate } from "./work-gate.ts";

/** What all the work on a host shares. */
export interface WorkContext {
  serverLink: ServerLink;
  store: IdentityStore;
  cache: InputCache;
  disk: StateDisk;
  gate: WorkGate;
  hostFaults: HostFaults;
  /** Transfers of logs and files. A cancelled task uploads its outputs only while there are none. */
  urgentTransfers: PendingPromises;
  log: Logger;
  sandboxes: Sandboxes;
  configDir: string;
  streamDialer: StreamDialer;
  /** Aborts when the agent is told to stop: actions are ended, and cleanup and reports go on. */
  stopping: AbortSignal;
  /** Aborts a little later: what the server does not have by then stays on disk. */
  exiting: AbortSignal;
  /** Nothing is on disk until its `create` is called. */
  newWorkspace(): Workspace;
  discard(workspace: Workspace): void;
  /** A stopping agent waits for these. They must not reject. */
  background: PendingPromises;
}

/** The exclusive use of a device, until `release`. */
export interface DeviceGrant {
  device: Device;
  lock: DeviceLock;
  /** The actions and hooks that apply. A config reload does not change them. */
  actions: DeviceActions;
  /** Why the device failed a health check that was running when the grant was asked for. */
  healthFault?: string | undefined;
  release(): Promise<void>;
}

/** Where an attempt runs: directly on a device's worker, or inside a reservation. */
export interface AttemptScope {
  acquire(signal: AbortSignal): Promise<DeviceGrant>;
  handlerFor(action: Action, context: ActionContext, info: AttemptInfo): Promise<ActionHandler>;
  /** Aborts when the scope ends, which cancels the attempt. */
  ended?: AbortSignal;
}

/** For a run inside a reservation: the hooks go around the whole reservation instead. */
export function withoutHooks(actions: DeviceActions): DeviceActions {
  return { ...actions, before: undefined, after: undefined, health: undefined };
}
