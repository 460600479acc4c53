import { closeSync, fstatSync, openSync } from "node:fs";
import { chmod, mkdir } from "node:fs/promises";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { MongoClient } from "mongodb";
import { Problem } from "../../schemas/errors.ts";
import { ignoring, isLibraryError } from "../../system/bugs.ts";
import { fullDisk } from "./disk.ts";
import { spawnTethered, type Tethered, withLock } from "./exit-with-parent.ts";
import { firstError, trimLog } from "./log.ts";
import { passwordPath, preparePassword, readPassword } from "./password.ts";
import { findProgram } from "./program.ts";
import { type MongodSettings, USE_ANOTHER } from "./settings.ts";
import { isListening, prepareSocket, uriOf } from "./socket.ts";
import { dataVersion, recordDataVersion, unsupportedProcessor } from "./version.ts";

const STOP_LIMIT_MS = 30_000;
const START_LIMIT_MS = 300_000;
const TRIM_EVERY_MS = 10_000;

/** One run of mongod. */
export interface Mongod {
  socket: string;
  password: string | undefined;
  ended: Tethered["ended"];
  stop(): Promise<void>;
}

export interface LaunchSettings extends MongodSettings {
  /** Lets in whoever reaches the socket. It is for tests, where this mongod stands in for a user's own. */
  passwordless?: boolean;
  /** For a restart: the one that the server's clients already have. */
  password?: string | undefined;
}

/** Starts mongod on the data in `folder`, once any earlier one has gone. Resolves when it takes connections. */
export async function launch(folder: string, settings: LaunchSettings): Promise<Mongod> {
  await mkdir(join(folder, "data"), { recursive: true, mode: 0o700 });
  await chmod(folder, 0o700);
  const socket = await prepareSocket(folder);

  const whileEarlierRuns = async (waitedMs: number): Promise<void> => {
    settings.signal?.throwIfAborted();
    if (waitedMs > 2 * STOP_LIMIT_MS) {
      throw new Problem(
        `An earlier mongod is still using ${folder} and does not stop. ` +
          `End it (its process id is in ${join(folder, "data", "mongod.lock")}), then start again.`,
      );
    }
    if (await isListening(socket)) await askToShutDown(uriOf(socket, await readPassword(folder)));
  };
  return withLock(join(folder, "running.lock"), whileEarlierRuns, async (lock) => {
    const madeBy = await dataVersion(folder);
    // A database that ran out of room while it was being created might never open.
    const full = madeBy ? undefined : fullDisk(folder);
    if (full) throw full;
    const program = await findProgram(madeBy, settings);
    if (!madeBy) await recordDataVersion(folder, program.version);
    const password = settings.passwordless ? undefined : await preparePassword(folder, settings.password);
    const command = [program.path, ...flags(folder, socket), ...(password ? authFlags(folder) : [])];
    return { ...(await run(command, { folder, socket, lock }, settings)), password };
  });
}

function flags(folder: string, socket: string): string[] {
  return [
    `--dbpath=${join(folder, "data")}`,
    // With a path as its only address mongod opens no TCP port. --nounixsocket drops its default socket in /tmp.
    `--bind_ip=${socket}`,
    "--nounixsocket",
    "--wiredTigerCacheSizeGB=0.5",
    // Journal files are 100 MB by default, and under load more and more are allocated in advance.
    "--wiredTigerEngineConfigString=log=(file_max=32MB,prealloc=false)",
    "--quiet",
    "--slowms=1000",
    // By default a new index, as after an upgrade, is refused with under 500 MB free.
    "--setParameter=indexBuildMinAvailableDiskSpaceMB=32",
    "--setParameter=diagnosticDataCollectionEnabled=false",
  ];
}

/** The folder's mode keeps other users from the socket, but not an action that runs as this user. */
function authFlags(folder: string): string[] {
  return [`--keyFile=${passwordPath(folder)}`, "--setParameter=enableLocalhostAuthBypass=false"];
}

async function run(
  command: string[],
  { folder, socket, lock }: { folder: string; socket: string; lock: number },
  { report, signal }: MongodSettings,
): Promise<Omit<Mongod, "password">> {
  const logPath = join(folder, "mongod.log");
  await trimLog(logPath);
  // A file, not a pipe: mongod must be able to log while this process is busy, or gone.
  const output = openSync(logPath, "a", 0o600);
  const logStart = fstatSync(output).size;
  const { child, ended } = spawnTethered(command, { lock, output });
  closeSync(output);

  const trimming = setInterval(() => void trimLog(logPath), TRIM_EVERY_MS);
  void ended.then(() => clearInterval(trimming));
  const stop = async (): Promise<void> => {
    child.kill("SIGTERM");
    child.kill("SIGCONT");
    // Every acknowledged write is in the journal, so even this loses nothing.
    const killTimer = setTimeout(() => child.kill("SIGKILL"), STOP_LIMIT_MS);
    await ended;
    clearTimeout(killTimer);
  };
  const failure = (cause: string): Problem =>
    new Problem(`MongoDB did not start (${cause}). Its log is ${logPath}. Fix the cause, or ${USE_ANOTHER}.`);

  const slow = setTimeout(() => report(`MongoDB is still starting. Its log is ${logPath}.`), 10_000);
  const deadline = performance.now() + START_LIMIT_MS;
  try {
    while (!(await isListening(socket))) {
      signal?.throwIfAborted();
      if (performance.now() > deadline) throw failure(`no answer in ${START_LIMIT_MS / 1000} s`);
      const outcome = await Promise.race([ended, sleep(15)]);
      if (outcome === "SIGILL") throw unsupportedProcessor();
      if (outcome !== undefined) throw failure((await firstError(logPath, logStart)) ?? `it ended with ${outcome}`);
    }
    return { socket, ended, stop };
  } catch (error) {
    await stop();
    throw error;
  } finally {
    clearTimeout(slow);
  }
}

/** For a mongod whose watcher was killed along with the server. Its socket names it more surely than a process id. */
async function askToShutDown(uri: string): Promise<void> {
  const client = new MongoClient(uri, { serverSelectionTimeoutMS: 250, socketTimeoutMS: 1_000 });
  // Success closes the connection, so it too looks like an error. The lock tells when mongod has gone.
  await client.db("admin").command({ shutdown: 1 }).catch(ignoring(isLibraryError));
  await client.close();
}
