import type { Task, Waiting } from "../../schemas/entities/task.ts";
import { isFinal } from "../../schemas/entities/work-constants.ts";
import { MusterError } from "../../schemas/errors.ts";
import {
  canSee,
  mayReadLogs,
  type Operator,
  owns,
  requireLogReader,
  requireOwner,
  visibleTo,
} from "../model/operator.ts";
import { isGroup, shownState, type WorkRecord } from "../model/work.ts";
import { fromNow } from "../model/work-changes.ts";
import { taskView, wholeTaskView } from "../model/work-views.ts";
import type { Handlers } from "../requests/routes.ts";
import type { OpenTasks } from "../scheduling/open-tasks.ts";
import { nameOtherPools } from "../scheduling/other-pools.ts";
import { explainWaiting } from "../scheduling/waiting-reasons.ts";
import { idPrefix, onlyMatch } from "../storage/queries.ts";
import { cancel, cancelMatching } from "./cancel-matching.ts";
import { PublishedSignatures } from "./signatures.ts";
import { poolsFor, type SubmissionServices, submit } from "./submission.ts";

export async function resolveTask(tasks: OpenTasks, reference: string, operator: Operator): Promise<WorkRecord> {
  const { items } = await tasks.store.page([idPrefix(reference), ...visibleTo(operator)], { limit: 20 });
  return onlyMatch("task", reference, items);
}

/** Adds why each queued task waits, and for whom. Tasks with the same target share the queries. */
export function withWaitingReasons(
  { hosts, devices, scheduler, reservations }: SubmissionServices,
  tasks: WorkRecord[],
  views: Task[],
  operator: Operator,
): Promise<Task[]> {
  async function explain(task: WorkRecord): Promise<Waiting> {
    const waiting = await (isGroup(task) ? scheduler.planner.explain(task) : explainWaiting(hosts, devices, task));
    return reservations?.nameHolders(task, waiting, operator) ?? waiting;
  }
  const reasons = new Map<string, Promise<Waiting>>();
  return Promise.all(
    views.map(async (view, index) => {
      if (view.state !== "queued") return view;
      const task = tasks[index] as WorkRecord;
      const { task_id, action, device_id, selector, reservation, roles } = view;
      const tried = task.attempts.map((attempt) => attempt.device_id);
      const key = roles ? task_id : JSON.stringify([action, device_id, selector, reservation, task.refused_by, tried]);
      if (!reasons.has(key)) reasons.set(key, explain(task));
      return { ...view, waiting: await reasons.get(key) };
    }),
  );
}

/** As much of a task as this operator may read. */
export async function describeTask(services: SubmissionServices, task: WorkRecord, operator: Operator): Promise<Task> {
  const shown = mayReadLogs(operator, task) ? wholeTaskView(task) : taskView(task);
  if (!owns(operator, task)) Object.assign(shown, { params: undefined, files: undefined });
  return (await withWaitingReasons(services, [task], [shown], operator))[0] as Task;
}

/** What controllers can do with tasks. */
export function operatorTaskOperations(services: SubmissionServices) {
  const { tasks, hosts, devices, files, logs } = services;
  const signatures = new PublishedSignatures(hosts, devices);
  const withSignatures = { ...services, signatures };
  const visible = (id: string, operator: Operator): Promise<WorkRecord> =>
    tasks.store.get(id, (task) => canSee(operator, task));

  async function checkOwner(id: string, operator: Operator): Promise<void> {
    const cached = tasks.cached(id);
    if (!cached || !owns(operator, cached)) requireOwner(operator, await visible(id, operator));
  }

  async function checkReader(id: string, operator: Operator): Promise<void> {
    const cached = tasks.cached(id);
    if (!cached || !mayReadLogs(operator, cached)) requireLogReader(operator, await visible(id, operator));
  }

  return {
    "tasks/submit": async (request, operator) => wholeTaskView(await submit(withSignatures, request, operator)),
    "tasks/explain": async ({ inputs, ...target }, operator) => {
      await poolsFor(devices, target, operator);
      const selector = target.selector ?? (target.device_id ? undefined : "");
      const asked = { ...target, selector };
      const draft = inputs && { ...inputs, action: target.action, params: JSON.stringify(inputs.params) };
      const refusal = draft && (await signatures.check(asked, draft)).refusal;
      if (refusal) throw new MusterError("rejected", refusal);
      return nameOtherPools(services, asked, operator, await explainWaiting(hosts, devices, asked));
    },
    "tasks/actions": async (target, operator) => {
      await poolsFor(devices, { ...target, action: "" }, operator);
      return { items: await signatures.list(target) };
    },
    "tasks/get": async ({ task_id }, operator) => describeTask(services, await visible(task_id, operator), operator),
    "tasks/resolve": async ({ reference }, operator) =>
      describeTask(services, await resolveTask(tasks, reference, operator), operator),
    "tasks/cancel": async ({ task_id }, operator) => {
      await checkOwner(task_id, operator);
      return wholeTaskView(await tasks.update(task_id, (task) => cancel(task, operator)));
    },
    "tasks/cancel-matching": (request, operator) => cancelMatching(tasks, request, operator),
    "tasks/keepalive": async ({ task_id }, operator) => {
      await checkOwner(task_id, operator);
      const { state } = await tasks.update(task_id, ({ state, client_lease_ms }) =>
        client_lease_ms && !isFinal(state) ? { client_expires_at: fromNow(client_lease_ms) } : undefined,
      );
      return { state: shownState(state) };
    },
    "tasks/logs": async ({ task_id, cursor, wait_ms, with_task, ...format }, operator) => {
      await checkReader(task_id, operator);
      const { page, task } = await logs.read(task_id, cursor ?? "1_0", wait_ms, format);
      return with_task && page.done ? { ...page, task: await describeTask(services, task, operator) } : page;
    },
    "files/keep": async ({ sha256 }, { keyId }) => ({ stored: await files.keep(keyId, sha256) }),
  } satisfies Partial<Handlers<"controller", Operator>>;
}
