import { RESERVE } from "../../schemas/entities/work-constants.ts";
import { MusterError } from "../../schemas/errors.ts";
import { formatSpan } from "../../schemas/spans.ts";
import type { DeviceStore } from "../model/device.ts";
import { type Viewer, visibleTo } from "../model/operator.ts";
import type { Role } from "../model/work.ts";
import { demandOf } from "../scheduling/queue.ts";
import { matching } from "../scheduling/waiting-reasons.ts";

/** Refuses a reservation whose time no device that matches one of its targets allows. */
export async function requireGrantable(
  devices: DeviceStore,
  targets: Omit<Role, "name">[],
  holdMs: number | undefined,
  viewer: Viewer,
): Promise<void> {
  if (holdMs === undefined) return;
  for (const target of targets) {
    const $and = [...matching(demandOf({ ...target, action: RESERVE })), ...visibleTo(viewer)];
    if (await devices.collection.findOne({ $and, reservation_limit_ms: { $not: { $lt: holdMs } } })) continue;
    const longest = await devices.collection.findOne({ $and }, { sort: { reservation_limit_ms: -1 } });
    if (!longest?.reservation_limit_ms) continue;
    const subject = target.device_id ? longest.name : "The devices that match";
    throw new MusterError(
      "invalid_request",
      `${subject} can be reserved for at most ${formatSpan(longest.reservation_limit_ms)}, not ${formatSpan(holdMs)}. ` +
        "Ask for less, or raise the `timeout` of the action `reserve` in the host's config.",
    );
  }
}
