import type { DeviceStore } from "../model/device.ts";
import type { HostStore } from "../model/host.ts";
import { taskIndexes, type WorkRecord } from "../model/work.ts";
import type { Explain } from "../requests/failures.ts";
import { OpenTasks } from "../scheduling/open-tasks.ts";
import { Scheduler } from "../scheduling/scheduler.ts";
import type { Database } from "../storage/database.ts";
import { EntityStore } from "../storage/entity-store.ts";
import { FileStore } from "../storage/file-store.ts";
import { enforceDeadlines } from "./deadline-rules.ts";
import { Deadlines, type Peers } from "./deadlines.ts";
import { type LogChunk, Logs } from "./logs.ts";
import { OverdueStore } from "./overdue-store.ts";
import { type Retention, sweep } from "./retention.ts";

const SWEEP_EVERY_MS = 3_600_000;

export interface TaskServices {
  hosts: HostStore;
  devices: DeviceStore;
  tasks: OpenTasks;
  scheduler: Scheduler;
  logs: Logs;
  files: FileStore;
  startDeadlines(): void;
  stopDeadlines(): void;
  stop(): void;
}

interface Surroundings {
  database: Database;
  hosts: HostStore;
  devices: DeviceStore;
  retention: Retention;
  explain: Explain;
  peers: Peers | undefined;
}

/** Everything that tasks need, taken up from where the database left off. */
export async function startTasks({
  database,
  hosts,
  devices,
  retention,
  explain,
  peers,
}: Surroundings): Promise<TaskServices> {
  const [collection, logCollection, files, overdue] = await Promise.all([
    database.collection<WorkRecord>("tasks", taskIndexes),
    database.collection<LogChunk>("logs", []),
    FileStore.open(database),
    OverdueStore.open(database),
  ]);
  const tasks = new OpenTasks(new EntityStore(database, collection, "task"));
  const scheduler = new Scheduler(tasks, hosts, devices, explain);
  const logs = new Logs(database, logCollection, tasks, retention.filesMs);

  const deadlines = new Deadlines(database, overdue, peers, explain);
  enforceDeadlines(tasks, deadlines);
  await tasks.load();

  const everyMs = Math.min(SWEEP_EVERY_MS, retention.filesMs, retention.tasksMs ?? Infinity);
  let stopped = false;
  let sweeper: NodeJS.Timeout;
  const sweepAfter = (ms: number): void => {
    sweeper = setTimeout(async () => {
      await sweep(tasks, logs, files, retention).catch((error: unknown) => stopped || explain(error));
      if (!stopped) sweepAfter(everyMs);
    }, ms).unref();
  };
  sweepAfter(Math.min(60_000, everyMs));

  function stop(): void {
    stopped = true;
    clearTimeout(sweeper);
    deadlines.stop();
    tasks.store.close();
  }
  return {
    hosts,
    devices,
    tasks,
    scheduler,
    logs,
    files,
    startDeadlines: () => deadlines.start(),
    stopDeadlines: () => deadlines.stop(),
    stop,
  };
}
