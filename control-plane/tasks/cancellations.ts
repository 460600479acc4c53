import type { ConnectedHosts } from "../hosts/connected-hosts.ts";
import { unreportedAttempt, type WorkRecord } from "../model/work.ts";
import type { OpenTasks } from "../scheduling/open-tasks.ts";

const REPEAT_MS = 1000;

/** Sends `cancel` events to the hosts of attempts that must stop. Returns a function that ends this. */
export function sendCancellations(tasks: OpenTasks, hosts: ConnectedHosts): () => void {
  /** A host does not renew a lost lease, so no `renew` reply can replace a missed event. These events are repeated. */
  const repeated = new Map<string, WorkRecord>();

  function send(task: WorkRecord): void {
    const lease = task.lease ?? unreportedAttempt(task);
    if (lease) hosts.actorOf(lease.host_id)?.send({ type: "cancel", task_id: task._id, lease_id: lease.lease_id });
  }

  function observe(task: WorkRecord, before?: WorkRecord): void {
    if (task.stop && !before?.stop) send(task);
    if (task.stop && unreportedAttempt(task)) repeated.set(task._id, task);
    else repeated.delete(task._id);
  }

  for (const task of tasks.holders()) observe(task);
  tasks.onChange(observe);
  const timer = setInterval(() => repeated.forEach(send), REPEAT_MS).unref();
  return () => clearInterval(timer);
}
