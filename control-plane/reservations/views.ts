import type { Reservation, ReservationState } from "../../schemas/entities/reservation.ts";
import { resultOf } from "../../schemas/entities/stats.ts";
import type { Waiting } from "../../schemas/entities/task.ts";
import { failureCauses, isFinal } from "../../schemas/entities/work-constants.ts";
import { MusterError } from "../../schemas/errors.ts";
import { parseSelector, selectorMatches } from "../../schemas/selector.ts";
import type { Keys } from "../access/keys.ts";
import type { DeviceRecord } from "../model/device.ts";
import { canSee, mayReadLogs, type Operator } from "../model/operator.ts";
import { DEVICE_RETIRED, stopOrderOf } from "../model/reservation-changes.ts";
import {
  type GroupRecord,
  isGroup,
  isHeld,
  isReservation,
  membershipOf,
  type ReservationRecord,
  type TaskRecord,
  type WorkRecord,
} from "../model/work.ts";
import { explainWaiting } from "../scheduling/waiting-reasons.ts";
import type { TaskServices } from "../tasks/index.ts";
import { nameBusyDevices } from "./busy-devices.ts";

export function reservationStateOf({ state }: WorkRecord): ReservationState {
  if (isFinal(state)) return "ended";
  if (state === "ending" || state === "stopping") return "ending";
  return state === "held" || state === "running" ? "held" : "waiting";
}

/** Finds reservations, checks who holds them, and describes who holds a device, until when, and how a hold ended. */
export class ReservationViews {
  readonly #work: TaskServices;
  readonly #keys: Keys;

  constructor(work: TaskServices, keys: Keys) {
    this.#work = work;
    this.#keys = keys;
  }

  async view(task: ReservationRecord, operator: Operator): Promise<Reservation> {
    const state = reservationStateOf(task);
    const [device, key, summary, members, group] = await Promise.all([
      this.#deviceOf(task),
      this.#keys.find(task.submitter),
      this.#story(task, operator),
      isGroup(task) ? this.#membersOf(task, operator) : undefined,
      task.member_of && this.#work.tasks.store.find(task.member_of.group),
    ]);
    const { hold_until, latest_end, history } = (group ?? task) as ReservationRecord;
    const lockedAt = members?.[0]?.task_id && history.findLast(({ event }) => event === "start")?.at;
    return {
      task_id: task._id,
      state,
      device_id: device?._id ?? null,
      device_name: device?.name ?? null,
      members,
      group: task.member_of?.group,
      holder: { key_id: task.submitter, name: key?.name ?? task.submitter },
      started_at: task.attempts[0]?.started_at.toISOString() ?? lockedAt ?? null,
      ends_at: hold_until?.toISOString() ?? null,
      latest_end: latest_end?.toISOString(),
      waiting: state === "waiting" ? await this.#waiting(task, operator) : undefined,
      exit_code: task.holder_exit_code,
      lab_fault: (await this.#endedByLab((group ?? task) as ReservationRecord)) || undefined,
      keep_console: task.keep_console === false ? false : undefined,
      summary,
    };
  }

  /** It serves for any task that holds a device, not only for a reservation. */
  async summary(task: WorkRecord): Promise<string> {
    const roles = isGroup(task) && `the devices for ${task.roles.map(({ name }) => name).join(", ")}`;
    const device = roles || ((await this.#deviceOf(task))?.name ?? "a device");
    const holder = await this.#who(task.submitter);
    if (reservationStateOf(task) === "waiting") return `${holder} is waiting for ${device}, as ${task._id}.`;
    if (!isHeld(task)) return this.#ending(task, device);
    const member = membershipOf(task);
    const whole = (member && this.#work.tasks.cached(member.group)) ?? task;
    const until = isReservation(whole)
      ? (whole.hold_until?.toISOString() ??
        `its client leaves${whole.latest_end ? `, or ${whole.latest_end.toISOString()}` : ""}`)
      : `${task.action} ends`;
    return `${holder} holds ${device} until ${until}, as ${member ? `${member.role} of ${member.group}` : task._id}.`;
  }

  /** The summary, with what this operator may know of the cause: the host's message, or the member that was lost. */
  async #story(task: WorkRecord, operator: Operator): Promise<string> {
    const { store } = this.#work.tasks;
    const member = reservationStateOf(task) !== "waiting" && !isHeld(task) && membershipOf(task);
    const group = member && ((await store.find(member.group)) as GroupRecord | undefined);
    const endedWithGroup = group && !isHeld(group) && (group.lost_role ?? member.role) !== member.role;
    if (endedWithGroup) return this.#story(group, operator);
    const summary = await this.summary(task);
    const lost = await this.#lostMember(task);
    if (lost && canSee(operator, lost)) return `${summary} ${await this.#story(lost, operator)}`;
    const { cause, attempts } = task;
    const hostSays =
      (cause === "lab" || cause === "interrupted") && mayReadLogs(operator, task) && attempts.at(-1)?.message;
    return hostSays ? `${summary} ${hostSays}` : summary;
  }

  async #lostMember(task: WorkRecord): Promise<WorkRecord | undefined> {
    const id = isGroup(task) && task.members?.find(({ role }) => role === task.lost_role)?.task_id;
    return id ? this.#work.tasks.store.find(id) : undefined;
  }

  async #endedByLab(task: ReservationRecord): Promise<boolean> {
    const { stop, cause } = (await this.#lostMember(task)) ?? task;
    // A member that is lost is then told to stop, as its group ends.
    return !task.hold_ended && resultOf(cause ?? stop?.cause, undefined) === "lab_fault";
  }

  #membersOf({ roles, members }: GroupRecord, operator: Operator): Promise<NonNullable<Reservation["members"]>> {
    return Promise.all(
      roles.map(async ({ name: role }, index) => {
        const member = members?.[index];
        const found = member && (await this.#work.devices.find(member.device_id));
        const device = found && canSee(operator, found) ? found : undefined;
        return {
          role,
          task_id: member?.task_id ?? null,
          device_id: device?._id ?? null,
          device_name: device?.name ?? null,
        };
      }),
    );
  }

  /** Only the submitting key passes, even if the caller is an admin. */
  async requireHolder(task: WorkRecord, { keyId }: Operator): Promise<void> {
    if (task.submitter === keyId) return;
    const advice = "Only that key can do this. An admin can end it with `muster reservations release --take-back`.";
    throw new MusterError("forbidden", `${await this.summary(task)} ${advice}`);
  }

  /** For using its one device, which a group does not have. */
  async requireHeld(task: WorkRecord): Promise<void> {
    if (!isHeld(task)) throw await this.notHeld(task);
    if (!isGroup(task)) return;
    const choices = task.members?.map(({ role, task_id }) => `${task_id} for ${role}`).join(", ");
    throw new MusterError(
      "invalid_request",
      `${task._id} holds several devices. Use one role's reservation: ${choices}.`,
    );
  }

  async notHeld(task: WorkRecord): Promise<MusterError> {
    return new MusterError(
      reservationStateOf(task) === "waiting" ? "conflict" : "lease_lost",
      await this.summary(task),
    );
  }

  /** The device of a reservation in which this key may run this action now. */
  async admitRun(
    { reservation, action, device_id, selector }: Pick<TaskRecord, "reservation" | "action" | "device_id" | "selector">,
    operator: Operator,
  ): Promise<string> {
    const parent = await this.find(reservation as string, operator);
    await this.requireHolder(parent, operator);
    await this.requireHeld(parent);
    const device = (await this.#deviceOf(parent)) as DeviceRecord;
    const wanted = parseSelector(selector ?? "");
    if ((device_id ?? device._id) !== device._id || !selectorMatches(wanted, device.labels)) {
      const advice = "To run outside the reservation, unset MUSTER_RESERVATION.";
      throw new MusterError(
        "conflict",
        `${parent._id} holds ${device.name}, which is not what was asked for. ${advice}`,
      );
    }
    if (device.actions.includes(action)) return device._id;
    throw new MusterError("not_found", `${device.name} has no action ${action}. It has: ${device.actions.join(", ")}.`);
  }

  async find(id: string, operator: Operator): Promise<ReservationRecord> {
    const task = await this.findTask(id, operator);
    if (isReservation(task)) return task;
    throw new MusterError("not_found", `${id} is not a reservation. See \`muster reservations list\`.`);
  }

  async findTask(id: string, operator: Operator): Promise<WorkRecord> {
    const { tasks } = this.#work;
    const cached = tasks.cached(id);
    return cached && canSee(operator, cached) ? cached : tasks.store.get(id, (task) => canSee(operator, task));
  }

  async #ending(task: WorkRecord, device: string): Promise<string> {
    const { by, cause: order } = stopOrderOf(task) ?? {};
    const cause = task.stop?.cause ?? task.cause;
    const subject = isReservation(task) ? `The reservation ${task._id} of ${device}` : `The task ${task._id}`;
    if (isGroup(task) && task.lost_role)
      return `The reservation ${task._id} lost ${task.lost_role}, so all its roles ended.`;
    if (isReservation(task) && task.hold_ended)
      return `${subject} ${task.hold_ended === "expired" ? "ran out of time" : "was released"}.`;
    if (order === DEVICE_RETIRED) return `${subject} has ended. ${order}`;
    if (cause === "cancelled" && by && by !== task.submitter && by !== "server") {
      return `${await this.#who(by)} took ${device} back, which ended ${task._id}.`;
    }
    return `${subject} has ended.${cause ? ` ${failureCauses[cause]} See \`muster tasks show ${task._id}\`.` : ""}`;
  }

  /** Extends a task's waiting reason with what is in its way. */
  nameHolders(task: WorkRecord, waiting: Waiting, operator: Operator): Promise<Waiting> {
    return nameBusyDevices(this.#work, (holder) => this.summary(holder), task, waiting, operator);
  }

  async #waiting(task: WorkRecord, operator: Operator): Promise<Waiting> {
    const { hosts, devices, scheduler } = this.#work;
    const preparing = isGroup(task) ? "Its hosts are setting the devices up." : "Its host is setting the device up.";
    if (task.state === "preparing") return this.nameHolders(task, { reason: "busy", message: preparing }, operator);
    const waiting = await (isGroup(task) ? scheduler.planner.explain(task) : explainWaiting(hosts, devices, task));
    return this.nameHolders(task, waiting, operator);
  }

  async #who(keyId: string): Promise<string> {
    const key = await this.#keys.find(keyId);
    return key ? `${key.name} (${keyId})` : keyId;
  }

  async #deviceOf(task: WorkRecord): Promise<DeviceRecord | undefined> {
    const id = task.attempts.at(-1)?.device_id ?? membershipOf(task)?.device_id ?? task.device_id;
    return id === undefined ? undefined : this.#work.devices.find(id);
  }
}
