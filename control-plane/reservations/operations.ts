import type { Document } from "mongodb";
import { RESERVE } from "../../schemas/entities/work-constants.ts";
import { MusterError } from "../../schemas/errors.ts";
import { parseSelector, selectorMatches } from "../../schemas/selector.ts";
import { requireRole } from "../access/role-checks.ts";
import { type Operator, visibleTo } from "../model/operator.ts";
import { endHold, extend, stopOrderOf } from "../model/reservation-changes.ts";
import { isGroup, isHeld, type ReservationRecord, UNFINISHED, type WorkRecord } from "../model/work.ts";
import { requestStop, type WorkChange } from "../model/work-changes.ts";
import type { Handlers } from "../requests/routes.ts";
import type { TaskServices } from "../tasks/index.ts";
import { submit } from "../tasks/submission.ts";
import { requireGrantable } from "./time-limits.ts";
import { type ReservationViews, reservationStateOf } from "./views.ts";
import type { Watchers } from "./watchers.ts";

/** Ends every reservation of a key, held or waiting. It asks the database, which also has other servers' latest. */
export async function endReservationsOf({ tasks }: TaskServices, submitter: string, by: string): Promise<void> {
  const open = tasks.store.collection.find({ ...UNFINISHED, action: RESERVE, submitter }, { projection: { _id: 1 } });
  for await (const { _id } of open) await tasks.update(_id, (task) => requestStop(task, "cancelled", by));
}

/** What controllers can do with reservations. */
export function reservationOperations(work: TaskServices, views: ReservationViews, watchers: Watchers) {
  const { tasks, devices, scheduler } = work;

  async function update(id: string, decide: (stored: ReservationRecord) => WorkChange): Promise<ReservationRecord> {
    return (await tasks.update(id, (stored) => decide(stored as ReservationRecord))) as ReservationRecord;
  }

  /** A request that names a member changes its group, and is answered with the member. */
  async function asAsked(changed: ReservationRecord, id: string, operator: Operator): Promise<ReservationRecord> {
    return changed._id === id ? changed : views.find(id, operator);
  }

  async function holdingMatches(reservations: WorkRecord[], selector: string): Promise<WorkRecord[]> {
    const requirements = parseSelector(selector);
    const held = await Promise.all(reservations.map(({ lease }) => lease && devices.find(lease.device_id)));
    return reservations.filter((_, index) => held[index] && selectorMatches(requirements, held[index].labels));
  }

  return {
    "reservations/create": async ({ for_ms: hold_ms, waiting_lease_ms, roles, ...terms }, operator) => {
      const untilHeld = !terms.client_lease_ms &&
        waiting_lease_ms && { client_lease_ms: waiting_lease_ms, outlives_client: true as const };
      const group = roles && { roles: Object.entries(roles).map(([name, target]) => ({ name, ...target })) };
      await requireGrantable(devices, roles ? Object.values(roles) : [terms], hold_ms, operator);
      const request = {
        ...terms,
        ...group,
        ...untilHeld,
        hold_ms,
        action: RESERVE,
        params: {},
        files: {},
        max_attempts: 1,
      };
      return views.view((await submit(work, request, operator)) as ReservationRecord, operator);
    },

    "reservations/get": async ({ task_id, while_state, wait_ms }, operator) => {
      const found = await views.find(task_id, operator);
      const mayBeDeferred = found.state === "queued" && tasks.deferredKeys.includes(found.submitter);
      let unloaded = mayBeDeferred && !tasks.cached(task_id) ? found : undefined;
      const movedOn = (): boolean => {
        const task = tasks.cached(task_id) ?? unloaded;
        // Each later call follows a change that reached memory.
        unloaded = undefined;
        return !task || reservationStateOf(task) !== while_state;
      };
      await watchers.until(task_id, movedOn, wait_ms);
      return views.view(await views.find(task_id, operator), operator);
    },

    "reservations/list": async ({ device_id, selector, own, ...paging }, operator) => {
      const conditions: Document[] = [UNFINISHED, { action: RESERVE }, ...visibleTo(operator)];
      if (own) conditions.push({ submitter: operator.keyId });
      const asMember = { "member_of.device_id": device_id };
      // A device's holder is the member, which has its console. Otherwise the group stands for its members.
      if (device_id) conditions.push({ $or: [{ held_devices: device_id, roles: { $exists: false } }, asMember] });
      else if (selector === undefined) conditions.push({ member_of: { $exists: false } });
      const { items, cursor } = await tasks.store.page(conditions, paging);
      const shown = selector === undefined ? items : await holdingMatches(items, selector);
      return { items: await Promise.all(shown.map((task) => views.view(task as ReservationRecord, operator))), cursor };
    },

    "reservations/extend": async ({ task_id, for_ms }, operator) => {
      const found = await views.find(task_id, operator);
      await views.requireHolder(found, operator);
      const task = await update(found.member_of?.group ?? task_id, (stored) => extend(stored, for_ms));
      if (!isHeld(task)) throw await views.notHeld(task);
      if (task.hold_until) return views.view(await asAsked(task, task_id, operator), operator);
      throw new MusterError("conflict", `${task_id} lasts as long as its client, so it has no end to move.`);
    },

    "reservations/release": async ({ task_id, take_back, exit_code }, operator) => {
      const { keyId } = operator;
      const found = await views.find(task_id, operator);
      const own = found.submitter === keyId;
      if (take_back && !own) requireRole(operator, "admin", "Taking a device back");
      else await views.requireHolder(found, operator);
      const task = await update(found.member_of?.group ?? task_id, (stored) =>
        own ? endHold(stored, "released", keyId, exit_code) : requestStop(stored, "cancelled", keyId),
      );
      if (!own && stopOrderOf(task)?.by !== keyId)
        throw new MusterError("conflict", `Nothing was taken back. ${await views.summary(task)}`);
      if (isGroup(task)) await scheduler.members.reconcile(task._id);
      return views.view(await asAsked(task, task_id, operator), operator);
    },
  } satisfies Partial<Handlers<"controller", Operator>>;
}
