import type { Logger } from "pino";
import type { DiskSpace } from "../storage/disk-space.ts";
import { reportUnlessOutage } from "../storage/outages.ts";

const CHECK_MS = 15_000;

/** Logs when the database's disk runs short, and when that ends. Returns a function that stops it. */
export function watchDisk(diskSpace: DiskSpace, log: Logger): () => void {
  let logged: string | undefined;
  async function check(): Promise<void> {
    const shortage = await diskSpace.shortage();
    if (shortage?.level === logged) return;
    logged = shortage?.level;
    if (shortage) log[shortage.level === "full" ? "error" : "warn"](shortage.message);
    else log.info("The database's disk has room again.");
  }
  const run = (): void => void check().catch(reportUnlessOutage);
  const timer = setInterval(run, CHECK_MS).unref();
  run();
  return () => clearInterval(timer);
}
