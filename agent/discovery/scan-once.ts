import { loadConfig } from "../config/load.ts";
import type { AgentConfig } from "../config/schema.ts";
import type { KnownUsb } from "./known-usb.ts";
import { scanUsb, thisPlatform } from "./platform.ts";
import { type Resolution, resolveDevices } from "./resolve-devices.ts";
import type { UsbDevice } from "./usb-device.ts";

export interface Scan extends Resolution {
  config: AgentConfig;
  /** Every USB device, enrolled or not. */
  devices: UsbDevice[];
}

/** Scans once, as an agent would. It needs no server, writes nothing and opens no port. */
export async function scanOnce(configFile: string | undefined, known: KnownUsb[] = []): Promise<Scan> {
  const config = await loadConfig(configFile);
  const platform = thisPlatform();
  const devices = await scanUsb(platform);
  return { config, devices, ...resolveDevices({ config, devices, devRoot: platform.devRoot, known }) };
}
