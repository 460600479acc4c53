import { loadConfig } from "../config/load.ts";
import type { AgentConfig } from "../config/schema.ts";
import type { KnownUsb } from "./known.ts";
import { type Layout, layOut } from "./layout.ts";
import { scanUsb, thisPlatform } from "./platform.ts";
import type { UsbDevice } from "./usb-device.ts";

export interface Survey extends Layout {
  config: AgentConfig;
  /** Every USB device, enrolled or not. */
  devices: UsbDevice[];
}

/** One look at what an agent would find. It needs no server, writes nothing and opens no port. */
export async function survey(configFile: string | undefined, known: KnownUsb[] = []): Promise<Survey> {
  const config = await loadConfig(configFile);
  const platform = thisPlatform();
  const devices = await scanUsb(platform);
  return { config, devices, ...layOut({ config, devices, devRoot: platform.devRoot, known }) };
}
