import type { Waiting } from "../../schemas/entities/task.ts";
import { DELAYS } from "../model/blockers.ts";
import { ATTACHED, type DeviceRecord } from "../model/device.ts";
import { canSee, type Viewer, visibleTo } from "../model/operator.ts";
import { isGroup, isHeld, lockOf, termsOf, type WorkRecord } from "../model/work.ts";
import { nameOtherPools } from "../scheduling/other-pools.ts";
import { demandOf } from "../scheduling/queue.ts";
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
  const $or = (isGroup(task) ? task.roles : [task]).map((target) => ({
    $and: [...matching(demandOf({ ...target, action: task.action })), ...(target.device_id ? [] : [ATTACHED])],
  }));
  const { items, cursor } = await work.devices.page([{ $or }, ...visibleTo(viewer)], { limit: DEVICES_LOOKED_AT });
  const uses = items.flatMap((device) => describeUse(work, device, task, viewer) ?? []);
  const named = await Promise.all(
    uses.slice(0, DEVICES_NAMED).map((use) => (typeof use === "string" ? use : summarise(use))),
  );
  const more =
    uses.length > DEVICES_NAMED ? [`${cursor ? "At least " : ""}${uses.length - DEVICES_NAMED} more in use.`] : [];
  return { ...waiting, message: [waiting.message, ...named, ...more].join(" ") };
}
