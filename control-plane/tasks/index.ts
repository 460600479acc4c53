import type { Collection } from "mongodb";
import type { ConnectedHosts } from "../hosts/connected-hosts.ts";
import type { DeviceStore } from "../model/device.ts";
import type { HostStore } from "../model/host.ts";
import { taskIndexes, type WorkRecord } from "../model/work.ts";
import type { ErrorHandler } from "../requests/error-handler.ts";
import { OpenTasks } from "../scheduling/open-tasks.ts";
import { Scheduler } from "../scheduling/scheduler.ts";
import type { Database } from "../storage/database.ts";
import type { DiskSpace } from "../storage/disk-space.ts";
import { EntityStore } from "../storage/entity-store.ts";
import { FileStore } from "../storage/file-store.ts";
import { sendCancellations } from "./cancellations.ts";
import { enforceDeadlines } from "./deadline-rules.ts";
import { Deadlines, type OtherServers } from "./deadlines.ts";
import { type LogChunk, Logs } from "./logs.ts";
import { OverdueStore } from "./overdue-store.ts";
import { type Retention, startSweeping } from "./retention.ts";

export interface TaskServices {
  hosts: HostStore;
  devices: DeviceStore;
  tasks: OpenTasks;
  /** The tasks' collection, on the connections for work that grows with the data. */
  taskScans: Collection<WorkRecord>;
  scheduler: Scheduler;
  logs: Logs;
  files: FileStore;
  deadlines: Deadlines;
  stop(): void;
}

interface TaskOptions {
  database: Database;
  diskSpace: DiskSpace;
  hosts: HostStore;
  devices: DeviceStore;
  connectedHosts: ConnectedHosts;
  retention: Retention;
  handleError: ErrorHandler;
  otherServers: OtherServers | undefined;
}

/** Creates the task cache, scheduler, logs, files and deadlines, and loads the open tasks from the database. */
export async function startTasks(options: TaskOptions): Promise<TaskServices> {
  const { database, hosts, devices, connectedHosts, retention, handleError, otherServers } = options;
  const [store, logCollection, files, overdue] = await Promise.all([
    EntityStore.open<WorkRecord>(database, "task", taskIndexes),
    database.collection<LogChunk>("logs", []),
    // Transfers have connections of their own, so that they never hold up a heartbeat or a lease.
    FileStore.open(database.longRunning, options.diskSpace),
    OverdueStore.open(database),
  ]);
  const tasks = new OpenTasks(store);
  const scheduler = new Scheduler(tasks, hosts, devices, handleError);
  const logs = new Logs(database, options.diskSpace, logCollection, tasks, retention.filesMs);

  const deadlines = new Deadlines(database, overdue, otherServers, handleError);
  enforceDeadlines(tasks, deadlines);
  await scheduler.recentRuns.load();
  await tasks.load();
  const stopScheduler = scheduler.start();

  const stopSweeping = startSweeping(tasks, logs, files, retention, handleError);
  const stopCancellations = sendCancellations(tasks, connectedHosts);

  function stop(): void {
    stopScheduler();
    stopCancellations();
    stopSweeping();
    deadlines.stop();
    store.close();
  }
  const taskScans = database.longRunning.collection<WorkRecord>(store.collection.collectionName);
  return { hosts, devices, tasks, taskScans, scheduler, logs, files, deadlines, stop };
}
