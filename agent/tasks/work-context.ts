import type { Logger } from "pino";
import type { Device } from "../devices/device.ts";
import type { DeviceLock } from "../devices/device-lock.ts";
import type { Sandboxes } from "../process/sandboxes.ts";
import type { StreamDialer } from "../streams/stream-dialer.ts";
import type { Workspace } from "../workspace/workspace.ts";
import type { TransferParts } from "./transfers.ts";

/** What all the work on a host shares. */
export interface WorkContext extends TransferParts {
  log: Logger;
  sandboxes: Sandboxes;
  configDir: string;
  switchboard: StreamDialer;
  /** For work inside a reservation: aborts when that ends. */
  enclosing?: AbortSignal;
  /** Aborts when the agent is told to stop: actions are ended, and cleanup and reports go on. */
  stopping: AbortSignal;
  /** Aborts a little later: what the server does not have by then stays on disk. */
  leaving: AbortSignal;
  /** A folder's worth of paths. Nothing is on disk until it is created. */
  newWorkspace(): Workspace;
  discard(workspace: Workspace): void;
  /** Keeps a stopping agent from leaving before this has settled. It must not reject. */
  inBackground(work: Promise<unknown>): void;
}

/** The use of a device for a while. */
export interface DeviceGrant {
  device: Device;
  hold: DeviceLock;
  /** Why the device failed a health check that ended while the borrower waited. */
  unwell?: string | undefined;
  giveBack(): Promise<void>;
}

/** Where an attempt gets its device from. */
export type DeviceProvider = (signal: AbortSignal) => Promise<DeviceGrant>;
