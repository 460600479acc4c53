import type { Reservation, ReservationState } from "../../schemas/entities/reservation.ts";
import { failureCauses, isFinal, type Waiting } from "../../schemas/entities/task.ts";
import { MusterError } from "../../schemas/errors.ts";
import { parseSelector, selectorMatches } from "../../schemas/selector.ts";
import type { Keys } from "../access/keys.ts";
import type { DeviceRecord } from "../model/device.ts";
import { requirementConditions } from "../model/labels.ts";
import { canSee, type Operator, owns } from "../model/operator.ts";
import {
  isHeld,
  isReservation,
  lockOf,
  type ReservationRecord,
  requirementsOf,
  type TaskRecord,
  termsOf,
  unreportedAttempt,
  type WorkRecord,
} from "../model/work.ts";
import { describeUnreported, explainWaiting } from "../scheduling/waiting-reasons.ts";
import type { TaskServices } from "../tasks/index.ts";

const HOLDERS_NAMED = 3;
const DEVICES_LOOKED_AT = 16;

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
    const [device, key, summary] = await Promise.all([
      this.#deviceOf(task),
      this.#keys.find(task.submitter),
      this.summary(task),
    ]);
    const { cause, attempts } = task;
    const hostSays = (cause === "lab" || cause === "interrupted") && owns(operator, task) && attempts.at(-1)?.message;
    return {
      task_id: task._id,
      state,
      device_id: device?._id ?? null,
      device_name: device?.name ?? null,
      holder: { key_id: task.submitter, name: key?.name ?? task.submitter },
      started_at: task.attempts[0]?.started_at.toISOString() ?? null,
      ends_at: task.hold_until?.toISOString() ?? null,
      waiting: state === "waiting" ? await this.#waiting(task, operator) : undefined,
      exit_code: task.holder_exit_code,
      summary: hostSays ? `${summary} ${hostSays}` : summary,
    };
  }

  /** It serves for any task that holds a device, not only for a reservation. */
  async summary(task: WorkRecord): Promise<string> {
    const device = (await this.#deviceOf(task))?.name ?? "a device";
    const holder = await this.#who(task.submitter);
    if (reservationStateOf(task) === "waiting") return `${holder} is waiting for ${device}, as ${task._id}.`;
    if (!isHeld(task)) return this.#ending(task, device);
    const until = isReservation(task) ? (task.hold_until?.toISOString() ?? "its client leaves") : `${task.action} ends`;
    return `${holder} holds ${device} until ${until}, as ${task._id}.`;
  }

  /** Only the submitting key passes, even if the caller is an admin. */
  async requireHolder(task: WorkRecord, { keyId }: Operator): Promise<void> {
    if (task.submitter === keyId) return;
    const advice = "Only that key can do this. An admin can end it with `muster reservations release --take-back`.";
    throw new MusterError("forbidden", `${await this.summary(task)} ${advice}`);
  }

  async requireHeld(task: WorkRecord): Promise<void> {
    if (isHeld(task)) return;
    throw new MusterError(reservationStateOf(task) === "waiting" ? "conflict" : "lease_lost", await this.summary(task));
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
    const by = task.history.findLast(({ event }) => event === "request_stop" || event === "cancel")?.by;
    const cause = task.stop?.cause ?? task.cause;
    const subject = isReservation(task) ? `The reservation ${task._id} of ${device}` : `The task ${task._id}`;
    if (isReservation(task) && task.hold_ended)
      return `${subject} ${task.hold_ended === "expired" ? "ran out of time" : "was released"}.`;
    if (cause === "cancelled" && by && by !== task.submitter && by !== "server") {
      return `${await this.#who(by)} took ${device} back, which ended ${task._id}.`;
    }
    return `${subject} has ended.${cause ? ` ${failureCauses[cause]} See \`muster tasks show ${task._id}\`.` : ""}`;
  }

  /** Extends a task's waiting reason with the reservations and lost tasks that hold its devices. */
  async nameHolders(task: WorkRecord, waiting: Waiting, operator: Operator): Promise<Waiting> {
    const { devices, tasks } = this.#work;
    const { reservation } = termsOf(task);
    if (reservation) {
      const ahead = tasks.holderOf(lockOf(task.device_id as string, reservation));
      const lost = (ahead && describeUnreported(ahead)) ?? "";
      return { reason: "busy", message: `Runs inside a reservation go one at a time. ${lost}`.trim() };
    }
    if (waiting.reason !== "busy") return waiting;
    const fitting = [
      ...requirementConditions(requirementsOf(task)),
      { actions: task.action, ...(task.device_id && { _id: task.device_id }) },
    ];
    const { items } = await devices.page(fitting, { limit: DEVICES_LOOKED_AT });
    const holders = items
      .flatMap(({ _id }) => tasks.holderOf(_id) ?? [])
      .filter((holder) => canSee(operator, holder) && (unreportedAttempt(holder) || holder.state === "held"));
    const named = await Promise.all(
      holders.slice(0, HOLDERS_NAMED).map((holder) => describeUnreported(holder) ?? this.summary(holder)),
    );
    return { ...waiting, message: [waiting.message, ...named].join(" ") };
  }

  async #waiting(task: WorkRecord, operator: Operator): Promise<Waiting> {
    if (task.state === "preparing") return { reason: "busy", message: "Its host is setting the device up." };
    return this.nameHolders(task, await explainWaiting(this.#work.hosts, this.#work.devices, task), operator);
  }

  async #who(keyId: string): Promise<string> {
    const key = await this.#keys.find(keyId);
    return key ? `${key.name} (${keyId})` : keyId;
  }

  async #deviceOf({ attempts, device_id }: WorkRecord): Promise<DeviceRecord | undefined> {
    const id = attempts.at(-1)?.device_id ?? device_id;
    return id === undefined ? undefined : this.#work.devices.find(id);
  }
}
