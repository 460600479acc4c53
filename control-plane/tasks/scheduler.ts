import { MusterError } from "../../schemas/errors.ts";
import { selectorMatches } from "../../schemas/selector.ts";
import type { Assignment } from "../../schemas/task.ts";
import type { DeviceRecord, DeviceStore } from "../devices/record.ts";
import type { HostActor } from "../hosts/actor.ts";
import type { HostRecord, HostStore } from "../hosts/record.ts";
import { DuplicateKey } from "../storage/entity-store.ts";
import { offer } from "./changes.ts";
import type { OpenTasks } from "./open-tasks.ts";
import { ParkedClaims } from "./parked-claims.ts";
import { type Demand, TaskQueue } from "./queue.ts";
import { assignmentOf, type TaskRecord } from "./record.ts";

interface Claim {
  actor: HostActor;
  deviceId: string;
  /** Whether it may still be parked. */
  patient: boolean;
  answer(assignment: Assignment | null): void;
  fail(error: unknown): void;
}

/** The actions that a device may be given now. */
export function runnableActions(host: HostRecord, device: DeviceRecord): string[] {
  const { admission, presence } = device.state;
  if (host.state.admission !== "active" || host.state.presence !== "online" || admission === "retired") return [];
  const fit = admission === "enrolled" && presence === "online" && device.fault === undefined;
  return fit ? device.actions : device.recovery_actions;
}

export function canRun(host: HostRecord, device: DeviceRecord, demand: Omit<Demand, "deviceId">): boolean {
  return runnableActions(host, device).includes(demand.action) && selectorMatches(demand.requirements, device.labels);
}

/**
 * Brings claims and queued tasks together. Between events, no parked claim could run any queued task: so a new task
 * needs a look at the claims only if it opens a line, and a claim needs another look only if its device or host changes.
 */
export class Scheduler {
  readonly queue = new TaskQueue();
  readonly #tasks: OpenTasks;
  readonly #parked = new ParkedClaims<Claim>();
  /** For each device whose offer is being written, the claims that wait for the outcome. */
  readonly #offering = new Map<string, Claim[]>();

  /** The hosts' actors must have subscribed to the stores before this does. */
  constructor(tasks: OpenTasks, hosts: HostStore, devices: DeviceStore) {
    this.#tasks = tasks;
    tasks.onChange((task) => (task.state === "queued" ? this.#enqueue(task) : this.queue.remove(task._id)));
    devices.onChange(({ _id }) => this.#wake(_id));
    hosts.onChange(({ _id }) => {
      for (const { deviceId } of this.#parked.ofHost(_id)) this.#wake(deviceId);
    });
  }

  async claim(actor: HostActor, deviceId: string, waitMs: number): Promise<Assignment | null> {
    actor.devices.get(deviceId);
    const holder = this.#tasks.holderOf(deviceId);
    // A result that was sent just before this claim goes first.
    if (holder) await this.#tasks.update(holder._id, () => undefined);
    let timer: NodeJS.Timeout | undefined;
    return new Promise<Assignment | null>((answer, fail) => {
      const claim = { actor, deviceId, patient: waitMs > 0, answer, fail };
      const giveUp = (): void => {
        claim.patient = false;
        if (this.#parked.ofDevice(deviceId) === claim) this.#wake(deviceId);
      };
      if (claim.patient) timer = setTimeout(giveUp, waitMs).unref();
      this.#advance(claim);
    }).finally(() => clearTimeout(timer));
  }

  #wake(deviceId: string): void {
    const claim = this.#parked.remove(deviceId);
    if (claim) this.#advance(claim);
  }

  #enqueue(task: TaskRecord): void {
    if (task.reservation) return;
    const demand = this.queue.add(task);
    if (!demand) return;
    const claims = demand.deviceId
      ? [this.#parked.ofDevice(demand.deviceId)]
      : this.#parked.candidates(demand.requirements);
    for (const claim of claims) {
      if (!claim || !canRun(claim.actor.host, claim.actor.devices.get(claim.deviceId), demand)) continue;
      this.#wake(claim.deviceId);
      if (!this.queue.has(task._id)) return;
    }
  }

  /** Takes a claim one step on. It never waits, so no task can arrive unseen between the look and the parking. */
  #advance(claim: Claim): void {
    const { actor, deviceId } = claim;
    const device = actor.devices.get(deviceId);
    const actions = runnableActions(actor.host, device);
    const holder = this.#tasks.holderOf(deviceId);
    const behindOffer = this.#offering.get(deviceId);
    if (actor.closed) claim.answer(null);
    else if (behindOffer) behindOffer.push(claim);
    else if (holder?.state === "offered") claim.answer(actions.includes(holder.action) ? assignmentOf(holder) : null);
    else if (holder) {
      const message = `Task ${holder._id} holds this device. Report its result, or wait for its lease to end.`;
      claim.fail(new MusterError("conflict", message));
    } else {
      this.#parked.remove(deviceId)?.answer(null);
      const taskId = this.queue.take(deviceId, device.labels, actions);
      if (taskId) void this.#offer(taskId, claim);
      else if (claim.patient) this.#parked.park(claim, deviceId, device.host_id, device.tags);
      else claim.answer(null);
    }
  }

  async #offer(taskId: string, claim: Claim): Promise<void> {
    const { actor, deviceId } = claim;
    const claims = [claim];
    this.#offering.set(deviceId, claims);
    try {
      await this.#tasks
        .update(taskId, (task) => offer(task, actor.host._id, deviceId))
        .catch((error: unknown) => this.#learnOfHolder(error, deviceId));
    } catch (error) {
      for (const waiting of claims.splice(0)) waiting.fail(error);
    }
    this.#offering.delete(deviceId);
    const task = this.#tasks.cached(taskId);
    if (task?.state === "queued") this.#enqueue(task);
    for (const waiting of claims) this.#advance(waiting);
  }

  /** The index refused an offer, so the device is held by a task that memory does not show. */
  async #learnOfHolder(error: unknown, deviceId: string): Promise<void> {
    if (!(error instanceof DuplicateKey)) throw error;
    const holder = await this.#tasks.store.collection.findOne({ held_device: deviceId });
    if (holder) this.#tasks.follow(holder);
  }
}
