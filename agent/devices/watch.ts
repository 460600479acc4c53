import { setTimeout as sleep } from "node:timers/promises";
import type { Logger } from "pino";
import { messageOf } from "../../schemas/errors.ts";
import { Sleeper } from "../../system/async.ts";
import type { ConfigSource } from "../config/config-source.ts";
import { fileStamp } from "../config/file-stamp.ts";
import type { AgentConfig } from "../config/schema.ts";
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

export interface WatchOptions {
  inventory: Inventory;
  platform: Platform;
  log: Logger;
  source: ConfigSource;
  onReload(config: AgentConfig): void;
}

/** Rescans when the hardware or the config changes. Returns a function that stops it. */
export function watch(options: WatchOptions): () => Promise<void> {
  const { inventory, platform, log, source, onReload } = options;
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
    return [usbEvents, platform.usb.fingerprint(), ...[source.file, ...paths].map(fileStamp)].join();
  }

  async function run(): Promise<void> {
    let seen = "";
    for (let quietPolls = 0; !stopped; quietPolls++) {
      if (fingerprint() !== seen) {
        await sleep(SETTLE_MS);
        seen = fingerprint();
        quietPolls = 0;
        const config = await source.reload();
        if (config) onReload(config);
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
