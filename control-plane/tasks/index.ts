import type { ConnectedHosts } from "../hosts/connected-hosts.ts";
import type { DeviceStore } from "../model/device.ts";
import type { HostStore } from "../model/host.ts";
import { taskIndexes, type WorkRecord } from "../model/work.ts";
import type { Explain } from "../requests/failures.ts";
import { OpenTasks } from "../scheduling/open-tasks.ts";
import { Scheduler } from "../scheduling/scheduler.ts";
import type { Database } from "../storage/database.ts";
import { EntityStore } from "../storage/entity-store.ts";
import { FileStore } from "../storage/file-store.ts";
import { sendCancellations } from "./cancellations.ts";
import { enforceDeadlines } from "./deadline-rules.ts";
import { Deadlines, type Peers } from "./deadlines.ts";
import { type LogChunk, Logs } from "./logs.ts";
import { OverdueStore } from "./overdue-store.ts";
import { type Retention, startSweeping } from "./retention.ts";

export interface TaskServices {
  hosts: HostStore;
  devices: DeviceStore;
  tasks: OpenTasks;
  scheduler: Scheduler;
  logs: Logs;
  files: FileStore;
  deadlines: Deadlines;
  stop(): void;
}

interface Surroundings {
  database: Database;
  hosts: HostStore;
  devices: DeviceStore;
  connectedHosts: ConnectedHosts;
  retention: Retention;
  explain: Explain;
  peers: Peers | undefined;
}

/** Everything that tasks need, taken up from where the database left off. */
export async function startTasks(options: Surroundings): Promise<TaskServices> {
  const { database, hosts, devices, connectedHosts, retention, explain, peers } = options;
  const [store, logCollection, files, overdue] = await Promise.all([
    EntityStore.open<WorkRecord>(database, "task", taskIndexes),
    database.collection<LogChunk>("logs", []),
    FileStore.open(database),
    OverdueStore.open(database),
  ]);
  const tasks = new OpenTasks(store);
  const scheduler = new Scheduler(tasks, hosts, devices, explain);
  const logs = new Logs(database, logCollection, tasks, retention.filesMs);

  const deadlines = new Deadlines(database, overdue, peers, explain);
  enforceDeadlines(tasks, deadlines);
  await tasks.load();

  const stopSweeping = startSweeping(tasks, logs, files, retention, explain);
  const stopCancellations = sendCancellations(tasks, connectedHosts);

  function stop(): void {
    stopCancellations();
    stopSweeping();
    deadlines.stop();
    store.close();
  }
  return { hosts, devices, tasks, scheduler, logs, files, deadlines, stop };
}
