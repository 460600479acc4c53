import { mkdir } from "node:fs/promises";
import { join, resolve } from "node:path";
import { Problem } from "../../schemas/errors.ts";
import { withLock } from "./exit-with-parent.ts";
import { install } from "./install.ts";
import type { MongodSettings } from "./settings.ts";
import { DEFAULT_VERSION, seriesOf, versionOf } from "./version.ts";

export interface Program {
  path: string;
  version: string;
}

/** Finds a mongod on PATH or in the cache, or else installs one. It must be able to open data made by `dataVersion`. */
export async function findProgram(dataVersion: string | undefined, settings: MongodSettings): Promise<Program> {
  const wanted = dataVersion ?? DEFAULT_VERSION;
  const series = seriesOf(wanted);
  const home = resolve(settings.cacheDir, `mongodb-${series}`);
  const cached = join(home, "bin", "mongod");

  const found = (await fitting("mongod", dataVersion ? series : "8")) ?? (await fitting(cached, series));
  if (found) return found;

  await mkdir(settings.cacheDir, { recursive: true, mode: 0o700 });
  let announced = false;
  const whileAnotherInstalls = (): void => {
    settings.signal?.throwIfAborted();
    if (!announced) settings.report(`Waiting for another process to finish installing MongoDB ${series}.`);
    announced = true;
  };
  return withLock(`${home}.lock`, whileAnotherInstalls, async (lock) => {
    const installedMeanwhile = await fitting(cached, series);
    if (installedMeanwhile) return installedMeanwhile;
    return { path: cached, version: await install({ version: wanted, home, lock }, settings) };
  });
}

async function fitting(path: string, versionPrefix: string): Promise<Program | undefined> {
  try {
    const version = await versionOf(path);
    return version.startsWith(`${versionPrefix}.`) ? { path, version } : undefined;
  } catch (error) {
    if (error instanceof Problem) throw error;
    return undefined;
  }
}
