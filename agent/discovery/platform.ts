import { existsSync } from "node:fs";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { SysfsSource } from "./sysfs-source.ts";
import type { UsbDevice, UsbSource } from "./usb-device.ts";
import { PortableSource } from "./usb-library-source.ts";

/** Where this machine's hardware is found. */
export interface Platform {
  usb: UsbSource;
  /** /dev, or what replaces it in tests. */
  devRoot: string;
  /** Whether `usb` can report hot-plug here. On Linux it listens to udevd, which containers lack. */
  hasUsbEvents: boolean;
}

export function thisPlatform(env: NodeJS.ProcessEnv = process.env): Platform {
  const devRoot = env.MUSTER_DEV_ROOT || "/dev";
  const sysfsRoot = env.MUSTER_SYSFS_ROOT || (process.platform === "linux" ? "/sys" : undefined);
  if (sysfsRoot === undefined) return { usb: new PortableSource(), devRoot, hasUsbEvents: true };
  return {
    usb: new SysfsSource(sysfsRoot, devRoot),
    devRoot,
    hasUsbEvents: sysfsRoot === "/sys" && existsSync("/sys/bus/usb") && existsSync("/run/udev/control"),
  };
}

export function scanUsb({ usb }: Platform): Promise<UsbDevice[]> {
  return usb.scan().catch((cause: unknown) => {
    throw new Problem(`Cannot see what is plugged in (${messageOf(cause)}).`, { cause });
  });
}

/** Calls the listener at each plug and unplug. Resolves with a function that stops it. */
export async function listenToUsbEvents(listener: () => void): Promise<() => Promise<void>> {
  // The package's WebUSB API turns a failure to listen into an uncaught exception. Its native emitter rejects.
  const { Emitter } = await import("usb/index.js");
  const emitter = new Emitter();
  const stop = async (): Promise<void> => {
    await emitter.removeAttach();
    await emitter.removeDetach();
  };
  try {
    await emitter.addAttach(listener);
    await emitter.addDetach(listener);
  } catch (error) {
    await stop();
    throw error;
  }
  return stop;
}
