import type { Document } from "mongodb";
import type { Waiting } from "../../schemas/entities/task.ts";
import { RESERVE } from "../../schemas/entities/work-constants.ts";
import { pagesOf } from "../../system/pages.ts";
import { ATTACHED, type DeviceRecord, type DeviceStore, REMOVED_FROM_CONFIG } from "../model/device.ts";
import { blockingProblem, type HostRecord, type HostStore } from "../model/host.ts";
import { requirementConditions } from "../model/labels.ts";
import { unreportedAttempt, type WorkRecord } from "../model/work.ts";
import { runnableActions } from "./eligibility.ts";
import { type Demand, demandOf, type TaskTarget } from "./queue.ts";

/** The first few devices usually give the answer. */
const FIRST_PAGE = 16;
const LATER_PAGES = 1000;

type Reason = Waiting["reason"];

/** Ordered by how close the task is to running. The first reason that applies to any matching device is reported. */
const explanations: Record<Reason, (action: string) => string> = {
  busy: () => "Every device that matches is busy. The task starts when its turn comes.",
  host_problem: () => "The devices that match are on hosts that take no work.",
  host_draining: () => "The devices that match are on draining hosts. See `muster hosts resume`.",
  host_pending: () => "The devices that match are on hosts that wait for approval. See `muster hosts approve`.",
  quarantined: () =>
    "The devices that match are quarantined. See `muster devices show` and `muster devices release`, or name one for a recovery action.",
  fault: () => "The devices that match have a fault. See `muster devices show`, or name one for a recovery action.",
  offline: () => "The devices that match are offline. Check their hosts and cables.",
  no_match: (action) =>
    action === RESERVE
      ? "No enrolled device both matches and can be reserved. See `muster devices list`. A host allows it with " +
        "this in its config: `actions: [{ name: reserve, builtin: reserve }]`."
      : `No enrolled device both matches and has the action ${action}. See \`muster devices list\`.`,
};
const reasonsByRank = Object.keys(explanations) as Reason[];

/** Says what occupies a device, for a task that ended with no result from its host. */
export function describeUnreported(task: WorkRecord): string | undefined {
  const attempt = unreportedAttempt(task);
  if (!attempt) return undefined;
  const advice = task.stop ? "Its host has been told to stop it." : `To stop it: \`muster tasks cancel ${task._id}\`.`;
  return `The task ${task._id} (${task.action}) may still be running on ${attempt.device_id}: its lease ended, and its host has reported no result. ${advice}`;
}

export function reasonFor({ action, deviceId }: Demand, host: HostRecord, device: DeviceRecord): Reason {
  const named = deviceId !== undefined;
  if (runnableActions(host, device, named).includes(action)) return blockingProblem(host) ? "host_problem" : "busy";
  if (host.state.admission === "revoked") return "no_match";
  if (host.state.admission === "pending") return "host_pending";
  if (host.state.admission === "draining") return "host_draining";
  if (device.state.admission === "quarantined" && !(named && device.recovery_actions.includes(action)))
    return "quarantined";
  if (device.move_hold && device.state.presence === "online") return "busy";
  return device.state.presence === "faulty" ? "fault" : "offline";
}

/** Finds the devices that a demand could ever get. */
export function matching({ action, deviceId, requirements, refusedBy }: Demand): Document[] {
  const inService = { "state.admission": { $ne: "retired" }, removed: { $exists: false } };
  return [
    ...requirementConditions(requirements),
    {
      actions: action,
      ...inService,
      ...(deviceId && { _id: deviceId }),
      ...(refusedBy && { "signatures.digest": { $nin: refusedBy } }),
    },
  ];
}

export async function hasMatch(devices: DeviceStore, demand: Demand, among: Document = {}): Promise<boolean> {
  return (await devices.page([...matching(demand), among] as Document[], { limit: 1 })).items.length > 0;
}

export function hasHealthyMatch(devices: DeviceStore, demand: Demand): Promise<boolean> {
  return hasMatch(devices, demand, { "state.admission": "enrolled", "state.presence": "online" });
}

/** Why a task with this target has not started. It is computed on request, so it is never stale. */
export async function explainWaiting(hosts: HostStore, devices: DeviceStore, target: TaskTarget): Promise<Waiting> {
  const demand = demandOf(target);
  const conditions = matching(demand);
  let reason: Reason = "no_match";
  let hostProblem: string | undefined;
  async function scan(among: Document, enough: (seen: DeviceRecord[]) => boolean): Promise<void> {
    const pages = pagesOf((cursor) =>
      devices.page([...conditions, among], { limit: cursor ? LATER_PAGES : FIRST_PAGE, cursor }),
    );
    for await (const page of pages) {
      const reasons = await Promise.all(
        page.map(async (device) => {
          const host = await hosts.get(device.host_id);
          const found = reasonFor(demand, host, device);
          if (found === "host_problem") hostProblem ??= `${host._id} reports: ${blockingProblem(host)?.message}`;
          return found;
        }),
      );
      reason = reasonsByRank.find((candidate) => candidate === reason || reasons.includes(candidate)) as Reason;
      if (reason === "busy" || enough(page)) return;
    }
  }
  const foundFit = (): boolean => reason === "busy";
  await scan(ATTACHED, foundFit);
  // An offline device can run only recovery actions, so for any other action a sample of them is enough.
  const recovers = ({ recovery_actions }: DeviceRecord): boolean => recovery_actions.includes(target.action);
  if (!foundFit() && !(await hasHealthyMatch(devices, demand)))
    await scan({ "state.presence": "offline" }, (seen) => reason !== "no_match" && !seen.some(recovers));
  if (reason === "no_match" && target.device_id && (await devices.find(target.device_id))?.removed)
    return { reason, message: REMOVED_FROM_CONFIG };
  const message = explanations[reason](target.action);
  return { reason, message: hostProblem && !foundFit() ? `${message} ${hostProblem}` : message };
}
