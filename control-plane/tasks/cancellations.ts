import type { ConnectedHosts } from "../hosts/connected-hosts.ts";
import { unreportedAttempt, type WorkRecord } from "../model/work.ts";
import type { OpenTasks } from "../scheduling/open-tasks.ts";

const REPEAT_MS = 1000;

/** Tells hosts of the attempts that they are to stop. Returns the way to stop doing so. */
export function sendCancellations(tasks: OpenTasks, hosts: ConnectedHosts): () => void {
  /** A host no longer renews a lease that it has lost, so no reply can make up for an event that it missed. */
  const repeated = new Map<string, WorkRecord>();

  function send(task: WorkRecord): void {
    const lease = task.lease ?? unreportedAttempt(task);
    if (lease) hosts.actorOf(lease.host_id)?.send({ type: "cancel", task_id: task._id, lease_id: lease.lease_id });
  }

  function follow(task: WorkRecord, before?: WorkRecord): void {
    if (task.stop && !before?.stop) send(task);
    if (task.stop && unreportedAttempt(task)) repeated.set(task._id, task);
    else repeated.delete(task._id);
  }

  for (const task of tasks.holders()) follow(task);
  tasks.onChange(follow);
  const timer = setInterval(() => repeated.forEach(send), REPEAT_MS).unref();
  return () => clearInterval(timer);
}
