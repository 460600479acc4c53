import { join, resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { ignoring, isAbortOf } from "../../system/bugs.ts";
import { fullDisk, keepSpareSpace, MongodDiskFull, releaseSpareSpace } from "./disk.ts";
import { type LaunchSettings, launch, type Mongod } from "./launch.ts";
import { USE_ANOTHER } from "./settings.ts";
import { removeSocket, uriOf } from "./socket.ts";

const FIRST_RESTART_MS = 100;
const LONGEST_RESTART_MS = 30_000;
/** A mongod that has run this long is not in a loop of crashes. */
const STABLE_MS = 60_000;
const ROOM_POLL_MS = 500;
const SPARE_SPACE_POLL_MS = 60_000;

export interface PrivateMongod {
  /** Names no database, and holds the password. */
  uri: string;
  /** Resolves once mongod has exited. */
  stop(): Promise<void>;
}

interface Settings extends LaunchSettings {
  /** For a server, as opposed to a command: the start waits out a full disk, and space is set aside for the next. */
  longLived?: boolean;
}

/** Runs a mongod that only this user can reach, keeps it running until `stop`, and never lets it outlive this process. */
export async function startPrivateMongod(settings: Settings): Promise<PrivateMongod> {
  if (process.platform === "win32") {
    throw new Problem(`The server's own MongoDB needs Linux or macOS. Run the server in WSL, or ${USE_ANOTHER}.`);
  }
  const folder = resolve(settings.dataDir, "mongodb");
  const first = await (settings.longLived ? launchOnceThereIsRoom : launchOnFullDisk)(folder, settings).catch(
    (cause: unknown) => {
      if (cause instanceof Problem || settings.signal?.aborted) throw cause;
      throw new Problem(
        `Cannot set up MongoDB (${messageOf(cause)}). Check that ${folder} and ${settings.cacheDir} are writable ` +
          `and have room, or ${USE_ANOTHER}.`,
        { cause },
      );
    },
  );
  const stopping = new AbortController();
  const finished = Promise.all([
    keepRunning(first, folder, { ...settings, password: first.password }, stopping.signal),
    settings.longLived && renewSpareSpace(folder, stopping.signal),
  ]).then(() => removeSocket(folder, first.socket));
  return {
    uri: uriOf(first.socket, first.password),
    stop: () => {
      stopping.abort();
      return finished;
    },
  };
}

/** Launches, with the spare space if the disk is full. Rejects with MongodDiskFull if that is not enough. */
async function launchOnFullDisk(folder: string, settings: LaunchSettings): Promise<Mongod> {
  if (fullDisk(folder)) await releaseSpareSpace(folder);
  return launch(folder, settings).catch((error: unknown) => {
    throw (!settings.signal?.aborted && fullDisk(folder)) || error;
  });
}

async function launchOnceThereIsRoom(folder: string, settings: LaunchSettings): Promise<Mongod> {
  for (let told = false; ; told = true) {
    try {
      return await launchOnFullDisk(folder, settings);
    } catch (error) {
      if (!(error instanceof MongodDiskFull)) throw error;
      if (!told) settings.report(`${error.message} The server goes on by itself once there is room.`);
    }
    // Less than the room that is asked for may do.
    const tryAgainAt = performance.now() + LONGEST_RESTART_MS;
    do await sleep(ROOM_POLL_MS, undefined, { signal: settings.signal });
    while (fullDisk(folder) && performance.now() < tryAgainAt);
  }
}

async function renewSpareSpace(folder: string, signal: AbortSignal): Promise<void> {
  while (!signal.aborted) {
    await keepSpareSpace(folder);
    await sleep(SPARE_SPACE_POLL_MS, undefined, { signal }).catch(ignoring(isAbortOf(signal)));
  }
}

/** Starts mongod again whenever it ends. Stops it and resolves when the signal aborts. */
async function keepRunning(
  first: Mongod,
  folder: string,
  settings: LaunchSettings,
  signal: AbortSignal,
): Promise<void> {
  const { report } = settings;
  let mongod: Mongod | undefined = first;
  let delayMs = FIRST_RESTART_MS;
  signal.addEventListener("abort", () => void mongod?.stop());
  while (!signal.aborted) {
    if (mongod) {
      const began = performance.now();
      const outcome = await mongod.ended;
      mongod = undefined;
      if (signal.aborted) return;
      if (performance.now() - began > STABLE_MS) delayMs = FIRST_RESTART_MS;
      const cause = fullDisk(folder)?.message ?? `Its log is ${join(folder, "mongod.log")}.`;
      report(`MongoDB stopped unexpectedly (${outcome}). Starting it again. ${cause}`);
    }
    try {
      await sleep(delayMs, undefined, { signal });
      delayMs = Math.min(2 * delayMs, LONGEST_RESTART_MS);
      mongod = await launchOnceThereIsRoom(folder, { ...settings, signal });
      report("MongoDB is running again.");
    } catch (error) {
      if (!signal.aborted) report(`${messageOf(error)} Trying again in ${delayMs / 1000} s.`);
    }
  }
  await mongod?.stop();
}
