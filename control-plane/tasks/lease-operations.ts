import { MusterError } from "../../schemas/errors.ts";
import type { HostActor } from "../hosts/actor.ts";
import type { DeviceRecord } from "../model/device.ts";
import { recordAttempt } from "../model/device-changes.ts";
import type { HostRecord } from "../model/host.ts";
import { finishReservation } from "../model/reservation-changes.ts";
import { reportUpload } from "../model/upload-changes.ts";
import {
  type AttemptRecord,
  acceptsUploads,
  isReservation,
  isRunning,
  type Lease,
  termsOf,
  type WorkRecord,
} from "../model/work.ts";
import { andThen, finish, type HostResult, recordLateResult, renew, withdraw } from "../model/work-changes.ts";
import type { Handlers } from "../requests/routes.ts";
import { canRun } from "../scheduling/eligibility.ts";
import { demandOf } from "../scheduling/queue.ts";
import type { Decide } from "../storage/entity.ts";
import { outputOwner } from "../storage/file-owners.ts";
import type { TaskServices } from "./index.ts";

/** To a host, another host's lease looks exactly like one that does not exist. */
function noSuchLease(): MusterError {
  return new MusterError("not_found", "This host has no such lease on such a task.");
}

function leaseLost(): MusterError {
  return new MusterError("lease_lost", "This lease has ended.");
}

/** Whether a host's lease is the task's current one, and the index of its attempt, or -1. Throws if it is neither. */
function locateLease(task: WorkRecord, leaseId: string, { host }: HostActor): { current: boolean; index: number } {
  const isIt = (lease?: Lease): boolean => lease?.lease_id === leaseId && lease.host_id === host._id;
  const found = { current: isIt(task.lease), index: task.attempts.findIndex(isIt) };
  if (found.current || found.index >= 0) return found;
  throw task.withdrawn?.some(isIt) ? leaseLost() : noSuchLease();
}

function asNoSuchLease(error: unknown): never {
  throw error instanceof MusterError && error.code === "not_found" ? noSuchLease() : error;
}

/** What a host does with tasks. */
export function leaseOperations({ tasks, scheduler, logs, files, hosts, devices }: TaskServices) {
  const [findHost, findDevice] = [hosts.lookupWithoutHistory("_id"), devices.lookupWithoutHistory("_id")];

  function update(task_id: string, decide: Decide<WorkRecord>): Promise<WorkRecord> {
    return tasks.update(task_id, decide).catch(asNoSuchLease);
  }

  /**
   * The host and device of an offer, from the database: memory may lag behind another server's drain or quarantine. A
   * change stored after this read withdraws the offer before it is answered (see offer-withdrawal.ts).
   */
  async function readOffered(task_id: string, lease_id: string): Promise<[HostRecord, DeviceRecord] | undefined> {
    const cached = tasks.cached(task_id);
    const task = cached?.lease?.lease_id === lease_id ? cached : await tasks.store.find(task_id);
    if (task?.state !== "offered" || task.lease?.lease_id !== lease_id) return undefined;
    const [[host], [device]] = await Promise.all([findHost(task.lease.host_id), findDevice(task.lease.device_id)]);
    if (!host || !device) throw leaseLost();
    return [host, device];
  }

  /** An exit code that is meant for a broken board can come from a bad commit too, which must not quarantine them all. */
  function mayBeBadCommit({ action, selector = "" }: WorkRecord, attempt: AttemptRecord): boolean {
    if (attempt.cause !== "lab" || !attempt.exit_code) return false;
    const finding = scheduler.recentRuns.findingFor(attempt.device_id, action, selector);
    return finding?.hasPeers === true && !finding.suspect;
  }

  return {
    claim: ({ device_id, wait_ms }, actor) =>
      scheduler.claim(actor, device_id, wait_ms).then((assignment) => ({ assignment })),

    renew: async ({ task_id, lease_id, enforces_timeout }, actor) => {
      const stored = tasks.store.shared ? await readOffered(task_id, lease_id) : undefined;
      const renewed = await update(task_id, (task) => {
        if (!locateLease(task, lease_id, actor).current) throw leaseLost();
        // A run inside a reservation has its device already, whatever state that is in.
        if (isRunning(task) || termsOf(task).reservation) return renew(task, enforces_timeout);
        const [host, device] = stored ?? [actor.host, actor.devices.get((task.lease as Lease).device_id)];
        const stillFit = canRun(host, device, demandOf(task));
        return stillFit ? renew(task) : withdraw(task, "The device or its host can no longer take it.");
      });
      if (!isRunning(renewed)) throw leaseLost();
      return { lease_ms: renewed.lease_ms, cancel: renewed.stop !== undefined };
    },

    log: async ({ task_id, lease_id, offset, parts }, actor) => {
      const task = await tasks.get(task_id).catch(asNoSuchLease);
      const { index } = locateLease(task, lease_id, actor);
      const attempt = task.attempts[index];
      if (!attempt) throw new MusterError("conflict", "The attempt has not started. Renew the lease first.");
      if (!acceptsUploads(attempt)) throw leaseLost();
      return logs.append(task_id, index + 1, offset, parts);
    },

    result: async ({ task_id, lease_id, exit_code, output, uploading, upload_error, host_fault, ...rest }, actor) => {
      const result: HostResult = { exit_code: exit_code ?? undefined, output: JSON.stringify(output), ...rest };
      const upload = { uploading, upload_error, files: result.files };
      if (result.files?.length && !uploading) {
        const task = await tasks.get(task_id).catch(asNoSuchLease);
        locateLease(task, lease_id, actor);
        await files.requireAll(outputOwner(task.submitter, actor.host._id), result.files);
      }
      let fresh = false;
      const stored = await update(task_id, (task) => {
        const { current, index } = locateLease(task, lease_id, actor);
        const earlier = task.attempts[index];
        fresh = current;
        if (earlier?.answered || earlier?.late) return earlier.uploading && reportUpload(task, index, upload);
        // A host may run the action without taking up the offer first. What happened is recorded all the same.
        const start = current && task.state === "offered" ? renew(task) : undefined;
        const end = current
          ? andThen(task, start, (next) =>
              isReservation(next) ? finishReservation(next, result) : finish(next, result),
            )
          : recordLateResult(task, index, result);
        if (!uploading && !upload_error) return end;
        return andThen(task, end, (next) => reportUpload(next, locateLease(next, lease_id, actor).index, upload));
      });
      const attempt = stored.attempts[locateLease(stored, lease_id, actor).index];
      if (!attempt?.answered) throw leaseLost();
      if (fresh && !host_fault && !termsOf(stored).reservation && !mayBeBadCommit(stored, attempt))
        await recordAttempt(devices, actor.devices.get(attempt.device_id), attempt.cause);
      return { state: attempt.answered, cancel: stored.uploads_cancelled };
    },
  } satisfies Partial<Handlers<"host", HostActor>>;
}
