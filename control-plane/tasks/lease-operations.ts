import { MusterError } from "../../schemas/errors.ts";
import type { Assignment } from "../../schemas/task.ts";
import { recordAttempt } from "../devices/health.ts";
import type { DeviceStore } from "../devices/record.ts";
import type { FileStore } from "../files/store.ts";
import type { HostActor } from "../hosts/actor.ts";
import type { Handlers } from "../requests/routes.ts";
import type { Change } from "../storage/entity.ts";
import { finish, type HostResult, keepLate, renew, withdraw } from "./changes.ts";
import type { Logs } from "./logs.ts";
import type { OpenTasks } from "./open-tasks.ts";
import { type Lease, requirementsOf, type TaskRecord } from "./record.ts";
import { canRun, type Scheduler } from "./scheduler.ts";

interface Services {
  tasks: OpenTasks;
  scheduler: Scheduler;
  logs: Logs;
  files: FileStore;
  devices: DeviceStore;
}

interface LeaseRequest {
  task_id: string;
  lease_id: string;
}

/** To a host, another host's lease looks exactly like one that does not exist. */
function noSuchLease(): MusterError {
  return new MusterError("not_found", "This host has no such lease on such a task.");
}

function leaseLost(): MusterError {
  return new MusterError("lease_lost", "This lease has ended.");
}

/** Where a host's lease stands: whether it is the current one, and its place among the attempts, or -1. */
function standing(task: TaskRecord, leaseId: string, { host }: HostActor): { current: boolean; index: number } {
  const isIt = (lease?: Lease): boolean => lease?.lease_id === leaseId && lease.host_id === host._id;
  const found = { current: isIt(task.lease), index: task.attempts.findIndex(isIt) };
  if (found.current || found.index >= 0) return found;
  throw task.withdrawn?.some(isIt) ? leaseLost() : noSuchLease();
}

function claimResult(assignment: Assignment | null): { assignment: Assignment | null } {
  return { assignment };
}

function hideAbsence(error: unknown): never {
  throw error instanceof MusterError && error.code === "not_found" ? noSuchLease() : error;
}

/** What a host does with tasks. */
export function leaseOperations({ tasks, scheduler, logs, files, devices }: Services) {
  function update(
    { task_id }: LeaseRequest,
    decide: (task: TaskRecord) => Change<TaskRecord> | undefined,
  ): Promise<TaskRecord> {
    return tasks.update(task_id, decide).catch(hideAbsence);
  }

  return {
    claim: ({ device_id, wait_ms }, actor) => scheduler.claim(actor, device_id, wait_ms).then(claimResult),

    renew: async (request, actor) => {
      const renewed = await update(request, (task) => {
        if (!standing(task, request.lease_id, actor).current) throw leaseLost();
        // A run inside a reservation has its device already, whatever state that is in.
        if (task.state === "running" || task.reservation) return renew(task);
        const device = actor.devices.get((task.lease as Lease).device_id);
        const stillFit = canRun(actor.host, device, { action: task.action, requirements: requirementsOf(task) });
        return stillFit ? renew(task) : withdraw(task, "The device or its host can no longer take it.");
      });
      if (renewed.state !== "running") throw leaseLost();
      return { lease_ms: renewed.lease_ms, cancel: renewed.stopping !== undefined };
    },

    log: async ({ task_id, lease_id, offset, parts }, actor) => {
      const task = await tasks.get(task_id).catch(hideAbsence);
      const { index } = standing(task, lease_id, actor);
      const attempt = task.attempts[index];
      if (!attempt) throw new MusterError("conflict", "The attempt has not started. Renew the lease first.");
      if (attempt.answered || attempt.late) throw leaseLost();
      return logs.append(task_id, index + 1, offset, parts);
    },

    result: async ({ task_id, lease_id, exit_code, output, ...rest }, actor) => {
      const request = { task_id, lease_id };
      const result: HostResult = { exit_code: exit_code ?? undefined, output: JSON.stringify(output), ...rest };
      if (result.files?.length) await files.requireAll(actor.host._id, result.files);
      let fresh = false;
      const settled = await update(request, (task) => {
        const { current, index } = standing(task, lease_id, actor);
        fresh = current;
        if (!current) return task.attempts[index]?.answered ? undefined : keepLate(task, index, result);
        if (task.state === "running") return finish(task, result);
        // The host ran the action without taking up the offer first. What happened is recorded all the same.
        const start = renew(task) as Change<TaskRecord>;
        const end = finish({ ...task, ...start } as TaskRecord, result);
        return { ...start, ...end, history: [...(start.history ?? []), ...(end?.history ?? [])] };
      });
      const attempt = settled.attempts[standing(settled, lease_id, actor).index];
      if (!attempt?.answered) throw leaseLost();
      if (fresh && !settled.reservation)
        await recordAttempt(devices, actor.devices.get(attempt.device_id), attempt.cause);
      return { state: attempt.answered };
    },
  } satisfies Partial<Handlers<"host", HostActor>>;
}
