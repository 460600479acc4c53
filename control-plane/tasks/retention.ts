import { OPEN, termsOf } from "../model/work.ts";
import type { ErrorHandler } from "../requests/error-handler.ts";
import type { OpenTasks } from "../scheduling/open-tasks.ts";
import type { FileStore } from "../storage/file-store.ts";
import { firstOrderedId } from "../storage/ids.ts";
import type { Logs } from "./logs.ts";

const SWEEP_EVERY_MS = 3_600_000;

export interface Retention {
  /** How long logs and files are kept. */
  filesMs: number;
  /** How long finished tasks are kept. Undefined is for ever. */
  tasksMs: number | undefined;
}

/** Ids rise with time, so only the logs of tasks that were submitted before the cut-off need a look. */
async function removeOldLogs(tasks: OpenTasks, logs: Logs, cutoff: Date): Promise<void> {
  for (let after = ""; ; ) {
    const range = { $gt: after, $lt: firstOrderedId("t", cutoff) };
    const chunk = await logs.collection.findOne({ _id: range }, { sort: { _id: 1 }, projection: { _id: 1 } });
    if (!chunk) return;
    const taskId = chunk._id.split(":")[0] as string;
    const task = await tasks.store.find(taskId);
    const old = !task || (task.ended_at && task.ended_at < cutoff);
    if (old) await logs.remove(chunk._id);
    after = old ? chunk._id : `${taskId};`;
  }
}

/** Removes what has outlived its retention. Nothing that an open task needs is touched. */
async function sweep(tasks: OpenTasks, logs: Logs, files: FileStore, retention: Retention): Promise<void> {
  const cutoff = new Date(Date.now() - retention.filesMs);
  if (retention.tasksMs !== undefined) {
    const before = new Date(Date.now() - retention.tasksMs);
    await tasks.store.removeAll({ _id: { $lt: firstOrderedId("t", before) }, ended_at: { $lt: before }, $nor: [OPEN] });
  }
  await removeOldLogs(tasks, logs, cutoff);
  const needed = new Set<string>();
  // Memory may not hold every queued task.
  for await (const task of tasks.store.collection.find(OPEN, { projection: { action: 1, files: 1 } }))
    for (const { sha256 } of Object.values(termsOf(task).files)) needed.add(sha256);
  await files.removeUnusedSince(cutoff, needed);
}

/** Sweeps within a minute, then at least hourly. Returns a function that stops it. */
export function startSweeping(
  tasks: OpenTasks,
  logs: Logs,
  files: FileStore,
  retention: Retention,
  handleError: ErrorHandler,
): () => void {
  const everyMs = Math.min(SWEEP_EVERY_MS, retention.filesMs, retention.tasksMs ?? Infinity);
  let stopped = false;
  let timer = setTimeout(run, Math.min(60_000, everyMs)).unref();
  async function run(): Promise<void> {
    await sweep(tasks, logs, files, retention).catch((error: unknown) => stopped || handleError(error));
    if (!stopped) timer = setTimeout(run, everyMs).unref();
  }
  return () => {
    stopped = true;
    clearTimeout(timer);
  };
}
