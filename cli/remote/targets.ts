import type { Controller } from "../../client/index.ts";
import { RESERVE } from "../../schemas/entities/work-constants.ts";
import { MusterError } from "../../schemas/errors.ts";
import { parseSelector, withinPool } from "../../schemas/selector.ts";
import { UsageProblem } from "../exit-codes.ts";

/** For a key that is confined to one pool, a selector that names no pool means that one. */
export async function inOwnPool(controller: Controller, selector: string): Promise<string> {
  if (parseSelector(selector).some(({ key }) => key === "pool")) return selector;
  const [pool, ...others] = (await controller.request("keys/self", {})).pools ?? [];
  return pool === undefined || others.length > 0 ? selector : withinPool(selector, pool);
}

/**
 * The id to use for one device, given a task's or reservation's id, or the start of one, and the value of `--as`. For
 * a reservation of several devices, that is the id of the role's own reservation.
 */
export async function reservationFor(controller: Controller, reference: string, role?: string): Promise<string> {
  const { task_id, action } = await controller.request("tasks/resolve", { reference });
  const info = action === RESERVE ? await controller.request("reservations/get", { task_id }) : undefined;
  if (role !== undefined && info?.group) return reservationFor(controller, info.group, role);
  if (!info?.members) {
    if (role === undefined) return task_id;
    throw new UsageProblem(`${task_id} has one device and no roles. Leave --as out.`);
  }
  const { members, summary } = info;
  const member = members.find((each) => each.role === role || (role === undefined && members.length === 1));
  if (!member) {
    const fault = role === undefined ? "is for several devices" : `has no role ${role}`;
    throw new UsageProblem(
      `${task_id} ${fault}. Give --as with one of: ${members.map(({ role }) => role).join(", ")}.`,
    );
  }
  if (info.state === "held" && member.task_id) return member.task_id;
  throw new MusterError(info.state === "waiting" ? "conflict" : "lease_lost", summary);
}
