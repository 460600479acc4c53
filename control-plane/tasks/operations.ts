import type { Document } from "mongodb";
import { isFinal, type Task, type Waiting } from "../../schemas/task.ts";
import type { Operator } from "../access/keys.ts";
import { selectorConditions } from "../labels.ts";
import type { Handlers } from "../requests/routes.ts";
import { viewPage } from "../search.ts";
import { idPrefix, onlyMatch } from "../storage/queries.ts";
import { fromNow, requestStop } from "./changes.ts";
import type { Logs } from "./logs.ts";
import { type TaskRecord, taskView, wholeTaskView } from "./record.ts";
import { type SubmissionServices, submit } from "./submission.ts";
import { explainWaiting } from "./waiting.ts";

/** What controllers can do with tasks. */
export function operatorTaskOperations(services: SubmissionServices & { logs: Logs }) {
  const { tasks, hosts, devices, files, logs } = services;

  /** Adds why each queued task waits. Tasks with the same wish share one look at the devices. */
  async function explained(views: Task[]): Promise<Task[]> {
    const reasons = new Map<string, Waiting>();
    for (const view of views) {
      if (view.state !== "queued") continue;
      const wish = {
        action: view.action,
        device_id: view.device_id ?? undefined,
        selector: view.selector ?? undefined,
      };
      const key = JSON.stringify(wish);
      view.waiting = reasons.get(key) ?? (await explainWaiting(hosts, devices, wish));
      reasons.set(key, view.waiting);
    }
    return views;
  }

  async function described(task: TaskRecord): Promise<Task> {
    return (await explained([wholeTaskView(task)]))[0] as Task;
  }

  return {
    "tasks/submit": async (request, operator) => wholeTaskView(await submit(services, request, operator)),
    "tasks/explain": (wish) => explainWaiting(hosts, devices, wish),
    "tasks/get": async ({ task_id }) => described(await tasks.store.get(task_id)),
    "tasks/resolve": async ({ reference }) => {
      const { items } = await tasks.store.page([idPrefix(reference)], { limit: 20 });
      return described(onlyMatch("task", reference, items));
    },
    "tasks/list": async ({ selector, host_id, device_id, states, ...paging }) => {
      const conditions: Document[] = selectorConditions(selector);
      if (host_id) conditions.push({ "attempts.host_id": host_id });
      if (device_id) conditions.push({ "attempts.device_id": device_id });
      if (states) conditions.push({ state: { $in: states } });
      const page = viewPage(await tasks.store.page(conditions, { ...paging, newestFirst: true }), taskView);
      return { ...page, items: await explained(page.items) };
    },
    "tasks/cancel": async ({ task_id }, { keyId }) =>
      wholeTaskView(await tasks.update(task_id, (task) => requestStop(task, "cancelled", keyId))),
    "tasks/keepalive": async ({ task_id }) => {
      const { state } = await tasks.update(task_id, ({ state, client_lease_ms }) =>
        client_lease_ms && !isFinal(state) ? { client_expires_at: fromNow(client_lease_ms) } : undefined,
      );
      return { state };
    },
    "tasks/logs": ({ task_id, cursor, wait_ms }) => logs.read(task_id, cursor ?? "1_0", wait_ms),
    "files/keep": async ({ sha256 }, { keyId }) => ({ stored: await files.keep(keyId, sha256) }),
  } satisfies Partial<Handlers<"controller", Operator>>;
}
