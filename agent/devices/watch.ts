import { statSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import type { Logger } from "pino";
import { messageOf } from "../../schemas/errors.ts";
import { Sleeper } from "../../system/async.ts";
import { isProblem, isSystemError, reportUnless } from "../../system/bugs.ts";
import { ConfigProblem, summaryOf } from "../config/config-problem.ts";
import type { LoadedConfig } from "../config/load.ts";
import type { ConfigStatus } from "../connection/device-reporter.ts";
import { listenToUsbEvents, type Platform } from "../discovery/platform.ts";
import { underDevRoot } from "../discovery/resolve-devices.ts";
import type { Inventory } from "./inventory.ts";

const POLL_MS = 500;
/** Lets a driver bind, udev set permissions, or an editor finish writing, before the result is read. */
const SETTLE_MS = 150;
/** After a change, this many more polls also scan, since ttys and permissions can arrive late. */
const FOLLOW_UP_POLLS = 2;
/** A full scan runs this often, for what the fingerprint misses, such as a port's permissions. */
const POLLS_PER_SCAN = 20;

/** Differs when a file is written, replaced, removed or given other permissions. */
export function fileStamp(path: string | undefined): string {
  try {
    const file = path === undefined ? undefined : statSync(path, { throwIfNoEntry: false });
    return `${file?.ino}:${file?.size}:${file?.ctimeMs}`;
  } catch (error) {
    return messageOf(error);
  }
}

export interface WatchOptions {
  inventory: Inventory;
  platform: Platform;
  log: Logger;
  configFile: string | undefined;
  /** The stamp that the config had just before it was first read. */
  configStamp: string;
  readConfig(): Promise<LoadedConfig>;
  /** Gets what has changed after each reload, good or bad. */
  onReload(change: ConfigStatus): void;
}

/** Rescans when the hardware or the config changes. Returns a function that stops it. */
export function watch(options: WatchOptions): () => Promise<void> {
  const { inventory, platform, log, configFile, readConfig, onReload } = options;
  let { configStamp } = options;
  let stopped = false;
  let usbEvents = 0;
  const poll = new Sleeper();

  const listening = platform.hasUsbEvents
    ? listenToUsbEvents(() => {
        usbEvents++;
        poll.wake();
      }).catch((error) => log.warn(`USB events are unavailable (${messageOf(error)}), so devices are only polled.`))
    : undefined;

  function fingerprint(): string {
    const paths = inventory.config.devices
      .flatMap((device) => [device, ...Object.values(device.parts ?? {})])
      .flatMap(({ path }) => (path ? underDevRoot(path, platform.devRoot) : []));
    return [usbEvents, platform.usb.fingerprint(), ...[configFile, ...paths].map(fileStamp)].join();
  }

  async function reloadConfig(): Promise<void> {
    const stamp = fileStamp(configFile);
    if (configFile === undefined || stamp === configStamp) return;
    configStamp = stamp;
    try {
      const { config, digest } = await readConfig();
      if (statSync(configFile).size === 0) {
        throw new ConfigProblem(`${configFile} is empty, as if only half saved.`, "The file is empty.");
      }
      // A file that changed while it was being read is read again at the next poll.
      if (fileStamp(configFile) !== stamp) return;
      inventory.config = config;
      onReload({ config_digest: digest, config_error: undefined });
      log.info(`Reloaded ${configFile}.`);
    } catch (error) {
      reportUnless(error, isProblem, isSystemError);
      onReload({ config_error: summaryOf(error) });
      log.error(`The config was not reloaded, and the previous one stays in force. ${messageOf(error)}`);
    }
  }

  async function run(): Promise<void> {
    let seen = "";
    for (let quietPolls = 0; !stopped; quietPolls++) {
      if (fingerprint() !== seen) {
        await sleep(SETTLE_MS);
        seen = fingerprint();
        quietPolls = 0;
        await reloadConfig();
      }
      if (quietPolls <= FOLLOW_UP_POLLS || quietPolls % POLLS_PER_SCAN === 0) await inventory.rescan();
      if (stopped) return;
      await poll.sleep(performance.now() + POLL_MS);
    }
  }

  const running = run();
  return async () => {
    stopped = true;
    poll.wake();
    await running;
    await (await listening)?.();
  };
}
