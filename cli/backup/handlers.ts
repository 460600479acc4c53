import { resolve } from "node:path";
import { backUp } from "../../control-plane/backup/backup.ts";
import type { StorageLocation } from "../../control-plane/backup/connect.ts";
import { restore } from "../../control-plane/backup/restore.ts";
import { Problem } from "../../schemas/errors.ts";
import { shellWord } from "../../schemas/text.ts";
import { cacheDir } from "../options.ts";
import { musterCommand } from "../self-invocation.ts";
import type { ServerFlags } from "../server/flags.ts";
import { stopSignal, withGrace } from "../stop-signal.ts";
import { counted, print, printToStderr, waitingFor } from "../terminal.ts";

type StorageFlags = Pick<ServerFlags, "dataDir" | "mongodbUri">;

function withStorage<T>(flags: StorageFlags, ifStopped: string, work: (_: StorageLocation) => Promise<T>): Promise<T> {
  const signal = stopSignal();
  const storage = {
    dataDir: resolve(flags.dataDir),
    mongodbUri: flags.mongodbUri,
    cacheDir,
    report: printToStderr,
    signal,
  };
  const working = waitingFor("MongoDB", withGrace(work(storage), ifStopped));
  return working.catch((error: unknown) => Promise.reject(signal.aborted ? new Problem(ifStopped) : error));
}

export async function backUpTo(file: string, flags: StorageFlags): Promise<void> {
  const counts = await withStorage(flags, "Stopped. No backup was written.", (storage) => backUp(file, storage));
  const [devices, tasks] = [counted(counts.devices, "device"), counted(counts.tasks, "task")];
  // A database that is still in format 1 has its files in GridFS.
  const files = counted((counts.files ?? 0) + (counts["fs.files"] ?? 0), "file");
  print(`Saved the fleet in ${file}, with ${devices}, ${tasks} and ${files}.`);
  print("It holds the CA's key and an admin's secret. Keep it private, and away from this machine.");
}

export async function restoreFrom(file: string, flags: StorageFlags): Promise<void> {
  const ifStopped = "Stopped before the restore had finished. Run the same command again.";
  const { backedUpAt, cancelled } = await withStorage(flags, ifStopped, (storage) => restore(file, storage));
  const what = cancelled
    ? `${counted(cancelled.tasks, "unfinished task")} and ${counted(cancelled.tokens, "unspent token")}`
    : "the unfinished tasks and unspent tokens";
  print(`Restored the fleet as it was at ${backedUpAt.toISOString()}.
Cancelled ${what}, so that nothing runs or joins twice.

What happened after that time is lost:
  - Revocations must be repeated. Hosts and keys that were revoked since then work again.
  - A host that rotated its secret since then needs \`muster token create --recover HOST\`.
  - A host that joined since then needs a new token.

Stop the old server for good. Then start this one, at an address and port that the hosts already dial:
  ${musterCommand()} server --data-dir ${shellWord(resolve(flags.dataDir))} --listen 0.0.0.0`);
  if (flags.mongodbUri) print("Give it the same --mongodb-uri.");
}
