import { join, resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { type LaunchSettings, launch, type Mongod } from "./launch.ts";
import { USE_ANOTHER } from "./settings.ts";
import { removeSocket, uriOf } from "./socket.ts";

const FIRST_RESTART_MS = 100;
const LONGEST_RESTART_MS = 30_000;
/** A mongod that has run this long is not in a loop of crashes. */
const STABLE_MS = 60_000;

export interface PrivateMongod {
  /** Names no database, and holds the password. */
  uri: string;
  /** Resolves once mongod has exited. */
  stop(): Promise<void>;
}

/** Runs a mongod that only this user can reach, keeps it running until `stop`, and never lets it outlive this process. */
export async function startPrivateMongod(settings: LaunchSettings): Promise<PrivateMongod> {
  if (process.platform === "win32") {
    throw new Problem(`The server's own MongoDB needs Linux or macOS. Run the server in WSL, or ${USE_ANOTHER}.`);
  }
  const folder = resolve(settings.dataDir, "mongodb");
  const first = await launch(folder, settings).catch((cause: unknown) => {
    if (cause instanceof Problem || settings.signal?.aborted) throw cause;
    throw new Problem(
      `Cannot set up MongoDB (${messageOf(cause)}). Check that ${folder} and ${settings.cacheDir} are writable ` +
        `and have room, or ${USE_ANOTHER}.`,
      { cause },
    );
  });
  const stopping = new AbortController();
  const finished = keepRunning(first, folder, { ...settings, password: first.password }, stopping.signal).then(() =>
    removeSocket(folder, first.socket),
  );
  return {
    uri: uriOf(first.socket, first.password),
    stop: () => {
      stopping.abort();
      return finished;
    },
  };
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
      report(`MongoDB stopped unexpectedly (${outcome}). Starting it again. Its log is ${join(folder, "mongod.log")}.`);
    }
    try {
      await sleep(delayMs, undefined, { signal });
      delayMs = Math.min(2 * delayMs, LONGEST_RESTART_MS);
      mongod = await launch(folder, { ...settings, signal });
      report("MongoDB is running again.");
    } catch (error) {
      if (!signal.aborted) report(`${messageOf(error)} Trying again in ${delayMs / 1000} s.`);
    }
  }
  await mongod?.stop();
}
