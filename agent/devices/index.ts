import type { Logger } from "pino";
import { notifyAll } from "../../system/bugs.ts";
import { ConfigSource } from "../config/config-source.ts";
import type { AgentConfig } from "../config/schema.ts";
import type { DeviceReporter } from "../connection/device-reporter.ts";
import { cacheWriter, readCache } from "../discovery/device-cache.ts";
import { type Platform, thisPlatform } from "../discovery/platform.ts";
import { HostStatus } from "../status/host-status.ts";
import type { Device } from "./device.ts";
import { DeviceEnrollment } from "./enrollment.ts";
import { Inventory } from "./inventory.ts";
import { simulatedBoards } from "./simulated-board.ts";
import { watch } from "./watch.ts";

export interface DeviceOptions {
  stateDir: string;
  configFile?: string | undefined;
  /** Adds the boards sim-1 and sim-2. */
  simulated: boolean;
  log: Logger;
  status?: HostStatus;
  platform?: Platform;
}

/** This host's devices, for the connection to report and for tasks to use. */
export interface Devices extends DeviceReporter {
  /** Undefined if the device is not this host's, or the config no longer has it. */
  get(deviceId: string): Device | undefined;
  /** Every enrolled device, with its id. */
  byId(): [string, Device][];
  config(): AgentConfig;
  /** Scans the hardware now. */
  rescan(): Promise<void>;
}

/** Finds this host's devices and follows them until stopped. Rejects with a Problem if it has no good config. */
export async function startDevices(options: DeviceOptions): Promise<Devices> {
  const { stateDir, configFile, simulated, log, status = new HostStatus(), platform = thisPlatform() } = options;
  const withSimulated = (config: AgentConfig): AgentConfig =>
    simulated ? { ...config, devices: [...config.devices, ...simulatedBoards] } : config;
  const source = new ConfigSource({ stateDir, configFile, status, log });
  const config = withSimulated(await source.load());
  const cached = await readCache(stateDir);
  const writeCache = cacheWriter(stateDir, cached, log);

  const listeners = new Set<() => void>();
  let notifyScheduled = false;
  /** One scan can change many devices. Listeners are called once. */
  function changed(): void {
    if (notifyScheduled) return;
    notifyScheduled = true;
    setImmediate(() => {
      notifyScheduled = false;
      notifyAll([save, ...listeners]);
    });
  }
  async function save(): Promise<void> {
    if (enrollment.synced) await writeCache({ device_ids: Object.fromEntries(enrollment.ids), usb: inventory.known });
  }
  function byId(): [string, Device][] {
    return [...inventory.devices].flatMap(([localRef, device]): [string, Device][] => {
      const deviceId = enrollment.synced && enrollment.ids.get(localRef);
      return deviceId ? [[deviceId, device]] : [];
    });
  }

  const inventory = new Inventory(platform, config, cached.usb, log, changed);
  const enrollment = new DeviceEnrollment(inventory, cached.usb, log, changed);
  function onReload(reloaded: AgentConfig): void {
    inventory.config = withSimulated(reloaded);
    changed();
  }
  const stopWatching = watch({ inventory, platform, log, source, onReload });
  status.onChange(changed);

  return {
    async enroll(connection) {
      await enrollment.enroll(connection);
      await save();
    },
    statuses: () =>
      [...(enrollment.synced ? enrollment.ids : [])].map(([localRef, device_id]) => ({
        device_id,
        ...(inventory.devices.get(localRef)?.status ?? { status: "removed" }),
      })),
    configStatus: () => status.current,
    onChange(listener) {
      listeners.add(listener);
      return () => listeners.delete(listener);
    },
    get: (deviceId) =>
      enrollment.synced ? inventory.devices.get(enrollment.localRefs.get(deviceId) ?? "") : undefined,
    byId,
    config: () => inventory.config,
    rescan: () => inventory.rescan(),
    async stop() {
      listeners.clear();
      enrollment.stop();
      await stopWatching();
      await Promise.all([inventory.stop(), source.stop()]);
      await save();
    },
  };
}
