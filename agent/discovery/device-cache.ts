import { readFile } from "node:fs/promises";
import pLimit from "p-limit";
import type { Logger } from "pino";
import { z } from "zod";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { ignoring, isSyntaxError, isSystemError } from "../../system/bugs.ts";
import { writeDurably } from "../../system/durable-file.ts";
import { devicesPath } from "../identity/file.ts";
import { knownUsb } from "./known-usb.ts";

const VERSION = 1;
const deviceCache = z.object({ device_ids: z.record(z.string(), z.string()), usb: z.array(knownUsb) });

/** `device_ids` is by local reference. */
export type DeviceCache = z.infer<typeof deviceCache>;

const EMPTY: DeviceCache = { device_ids: {}, usb: [] };

/** A lost or damaged cache reads as an empty one: the server has all that matters. */
export async function readCache(stateDir: string): Promise<DeviceCache> {
  const path = devicesPath(stateDir);
  const content: { version?: unknown } | undefined = await readFile(path, "utf8")
    .then(JSON.parse)
    .catch(ignoring(isSystemError, isSyntaxError));
  if (typeof content?.version === "number" && content.version > VERSION) {
    throw new Problem(
      `${path} was written by a newer Muster. Upgrade, or delete the file: the server gives the devices their ids back.`,
    );
  }
  return deviceCache.safeParse(content).data ?? EMPTY;
}

/** Returns a function that saves the cache if it has changed, one write at a time. It never rejects. */
export function cacheWriter(stateDir: string, onDisk: DeviceCache, log: Logger): (now: DeviceCache) => Promise<void> {
  const path = devicesPath(stateDir);
  const format = (content: DeviceCache): string => `${JSON.stringify({ version: VERSION, ...content }, null, 2)}\n`;
  let latest = onDisk === EMPTY ? "" : format(onDisk);
  const mutex = pLimit(1);
  return (now) => {
    const text = format(now);
    const changed = text !== latest;
    latest = text;
    return mutex(() => (changed && text === latest ? writeDurably(path, text) : undefined)).catch((error) =>
      log.warn(`Cannot save ${path} (${messageOf(error)}). The server keeps the devices' ids.`),
    );
  };
}
