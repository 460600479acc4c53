import type { Document } from "mongodb";
import type { Waiting } from "../../schemas/entities/task.ts";
import { DELAYS } from "../model/blockers.ts";
import { ATTACHED, type DeviceRecord } from "../model/device.ts";
import { canSee, type Viewer, visibleTo } from "../model/operator.ts";
import { isGroup, isHeld, lockOf, termsOf, type WorkRecord } from "../model/work.ts";
import { doubtAbout, SUSPECT } from "../scheduling/device-choice.ts";
import { nameOtherPools } from "../scheduling/other-pools.ts";
import { demandOf, type TaskTarget } from "../scheduling/queue.ts";
import { describeUnreported, matching } from "../scheduling/waiting-reasons.ts";
import type { TaskServices } from "../tasks/index.ts";

const DEVICES_NAMED = 3;
const DEVICES_LOOKED_AT = 16;

type Summarise = (holder: WorkRecord) => Promise<string>;

/** Says what has a device, as far as the viewer may know. Undefined if nothing does but `waiter` itself. */
function describeUse(
  { tasks, scheduler }: TaskServices,
  { _id, name, delay }: DeviceRecord,
  waiter: WorkRecord,
  viewer: Viewer,
): string | WorkRecord | undefined {
  const holder = tasks.holderOf(_id);
  if (delay) return `${name} ${DELAYS[delay]}`;
  if (!holder) {
    const keeper = tasks.cached(scheduler.planner.keeperOf(_id)?.id ?? "");
    if (!keeper || keeper._id === waiter._id || !canSee(viewer, keeper)) return undefined;
    return `${name} is kept for ${keeper._id}, which is ahead and needs several devices.`;
  }
  if (holder._id === waiter._id) return undefined;
  if (!canSee(viewer, holder)) return `${name} is in use.`;
  if (isHeld(holder)) return holder;
  const beginning = holder.state === "offered" || holder.state === "preparing";
  return (
    describeUnreported(holder) ?? `${name} is being ${beginning ? "set up for" : "cleaned up after"} ${holder._id}.`
  );
}

/** Says which matching devices are free, and why the task does not take them. */
async function describePassedOver(
  { tasks, devices, scheduler: { recentRuns } }: TaskServices,
  task: WorkRecord,
  targets: TaskTarget[],
  viewer: Viewer,
): Promise<string[]> {
  const bySelector = targets.filter(({ device_id }) => !device_id);
  const isSuspect = (id: string): boolean =>
    bySelector.some(({ action, selector = "" }) => doubtAbout(recentRuns, id, action, selector) === SUSPECT);
  const suspects = recentRuns
    .suspects()
    .map(({ deviceId }) => deviceId)
    .filter(isSuspect);
  const free = [...suspects, ...task.attempts.map(({ device_id }) => device_id)].filter((id) => !tasks.holderOf(id));
  if (bySelector.length === 0 || free.length === 0) return [];
  const ready = { _id: { $in: free }, "state.admission": "enrolled", "state.presence": "online" };
  const { items } = await devices.page([matchingAny(bySelector), ready, ...visibleTo(viewer)], {
    limit: DEVICES_NAMED,
  });
  return items.map(({ _id, name }) =>
    suspects.includes(_id)
      ? `${name} is free, but keeps failing this work, so it is passed over: see \`muster status\`.`
      : `${name} is free, but this task has tried it already.`,
  );
}

function matchingAny(targets: TaskTarget[]): Document {
  return {
    $or: targets.map((target) => ({ $and: [...matching(demandOf(target)), ...(target.device_id ? [] : [ATTACHED])] })),
  };
}

/** Extends the reason that a task waits with the devices in its way, their holders, and until when. */
export async function nameBusyDevices(
  work: TaskServices,
  summarise: Summarise,
  task: WorkRecord,
  waiting: Waiting,
  viewer: Viewer,
): Promise<Waiting> {
  const { reservation } = termsOf(task);
  if (reservation) {
    const ahead = work.tasks.holderOf(lockOf(task.device_id as string, reservation));
    const named = ahead && (describeUnreported(ahead) ?? `${ahead._id} (${ahead.action}) is ahead.`);
    return { reason: "busy", message: `Runs inside a reservation go one at a time. ${named ?? ""}`.trim() };
  }
  if (waiting.reason !== "busy") return nameOtherPools(work, task, viewer, waiting);
  const targets = (isGroup(task) ? task.roles : [task]).map((target) => ({ ...target, action: task.action }));
  const [{ items, cursor }, passedOver] = await Promise.all([
    work.devices.page([matchingAny(targets), ...visibleTo(viewer)], { limit: DEVICES_LOOKED_AT }),
    task.state === "queued" ? describePassedOver(work, task, targets, viewer) : [],
  ]);
  const uses = items.flatMap((device) => describeUse(work, device, task, viewer) ?? []);
  const named = await Promise.all(
    uses.slice(0, DEVICES_NAMED).map((use) => (typeof use === "string" ? use : summarise(use))),
  );
  const more =
    uses.length > DEVICES_NAMED ? [`${cursor ? "At least " : ""}${uses.length - DEVICES_NAMED} more in use.`] : [];
  const opening = passedOver.length > 0 ? [...passedOver, "It waits for another device."] : [waiting.message];
  return { ...waiting, message: [...opening, ...named, ...more].join(" ") };
}
