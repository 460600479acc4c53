import type { Assignment } from "../../schemas/entities/task.ts";
import { MusterError } from "../../schemas/errors.ts";
import type { HostActor } from "../hosts/actor.ts";
import type { DeviceRecord, DeviceStore } from "../model/device.ts";
import type { HostStore } from "../model/host.ts";
import { type GroupRecord, isGroup, membershipOf, termsOf, type WorkRecord } from "../model/work.ts";
import { offer, unlockDevice } from "../model/work-changes.ts";
import { assignmentOf } from "../model/work-views.ts";
import type { ErrorHandler } from "../requests/error-handler.ts";
import { DuplicateKey } from "../storage/entity-store.ts";
import { Claim } from "./claim.ts";
import { loadDeferredTasks } from "./deferred-tasks.ts";
import { DeviceChoice } from "./device-choice.ts";
import { canRun, runnableActions } from "./eligibility.ts";
import { GroupMembers } from "./group-members.ts";
import { GroupPlanner } from "./group-planner.ts";
import { LostRaces } from "./lost-races.ts";
import type { OpenTasks } from "./open-tasks.ts";
import { ParkedClaims } from "./parked-claims.ts";
import { demandOf, type QueuedDemand, TaskQueue } from "./queue.ts";
import { RecentRuns } from "./recent-runs.ts";
import { RemovedDevices } from "./removed-devices.ts";
import { unlockRevokedHolders } from "./revoked-holders.ts";

/**
 * Matches claims with queued tasks. Invariant: between events, no parked claim can run any queued task. So a new task
 * is checked against the claims only if it starts a group, and a claim again only if its device or host changes.
 * The exception is a device that a group holds or waits for, whose claim is looked at whenever that may have changed.
 * So is a device that `DeviceChoice` passes over, and for a moment, work that `LostRaces` leaves to other servers.
 */
export class Scheduler {
  readonly queue = new TaskQueue();
  readonly planner: GroupPlanner;
  readonly members: GroupMembers;
  readonly recentRuns: RecentRuns;
  readonly #tasks: OpenTasks;
  readonly #hosts: HostStore;
  readonly #choice: DeviceChoice;
  readonly #lostRaces: LostRaces;
  readonly #removedDevices: RemovedDevices;
  readonly #handleError: ErrorHandler;
  readonly #parked = new ParkedClaims<Claim>();
  /** For each device whose offer is being written, the claims that wait for the outcome. */
  readonly #offering = new Map<string, Claim[]>();

  /** ConnectedHosts must be listening to the stores already: see `startControlPlane`. */
  constructor(tasks: OpenTasks, hosts: HostStore, devices: DeviceStore, handleError: ErrorHandler) {
    this.#tasks = tasks;
    this.#hosts = hosts;
    this.#handleError = handleError;
    const wake = (deviceId: string): void => this.#wake(deviceId);
    this.recentRuns = new RecentRuns(tasks, devices);
    const parts = { tasks, hosts, devices, recentRuns: this.recentRuns, handleError };
    this.planner = new GroupPlanner({ ...parts, queue: this.queue, wake });
    this.#lostRaces = new LostRaces(tasks, this.queue);
    this.members = new GroupMembers(tasks, handleError);
    this.#removedDevices = new RemovedDevices(tasks, devices, this.planner);
    this.#choice = new DeviceChoice({ ...parts, onChange: (demand) => this.#wakeClaimsFor(demand) });
    tasks.onChange((task, before) => {
      if (isGroup(task)) new Set([...(before?.held_devices ?? []), ...(task.held_devices ?? [])]).forEach(wake);
      else if (task.state === "queued") this.#enqueue(task);
      else this.queue.remove(task._id);
    });
    devices.onChange(({ _id }) => this.#wake(_id));
    hosts.onChange(({ _id }) => {
      for (const { deviceId } of this.#parked.ofHost(_id)) this.#wake(deviceId);
    });
  }

  /** Starts the queue's background work, once the tasks are loaded. Returns a function that ends it. */
  start(): () => void {
    const stopping = new AbortController();
    void loadDeferredTasks(this.#tasks, this.#handleError, stopping.signal);
    void unlockRevokedHolders(this.#tasks, this.#hosts, this.#handleError, stopping.signal);
    void this.#removedDevices.run(this.#handleError, stopping.signal);
    this.planner.start(stopping.signal);
    this.members.start(stopping.signal);
    return () => stopping.abort();
  }

  /** Not `async`: every idle device has a claim waiting, and each suspended function would take memory. */
  claim(actor: HostActor, deviceId: string, waitMs: number): Promise<Assignment | null> {
    actor.devices.get(deviceId);
    const holder = this.#tasks.holderOf(deviceId);
    if (!holder) return this.#begin(actor, deviceId, waitMs);
    // A result that was sent just before this claim goes first.
    return this.#tasks.update(holder._id, unlockDevice).then(() => this.#begin(actor, deviceId, waitMs));
  }

  #begin(actor: HostActor, deviceId: string, waitMs: number): Promise<Assignment | null> {
    return new Promise((resolve, reject) => this.#advance(new Claim(actor, deviceId, waitMs, resolve, reject)));
  }

  *#claimsFor(demand: QueuedDemand): Iterable<Claim> {
    const claims = demand.deviceId
      ? [this.#parked.ofDevice(demand.deviceId)]
      : this.#parked.candidates(demand.requirements);
    for (const claim of claims) {
      if (!claim || this.#tasks.holderOf(claim.deviceId) || this.planner.keeperOf(claim.deviceId)) continue;
      if (!claim.actor.closed && this.#accepts(claim, demand)) yield claim;
    }
  }

  #accepts({ actor, deviceId }: Claim, demand: QueuedDemand): boolean {
    const device = actor.devices.get(deviceId);
    return canRun(actor.host, device, demand) && this.#choice.allows(device, demand);
  }

  #wake(deviceId: string): void {
    const claim = this.#parked.remove(deviceId);
    if (claim) this.#advance(claim);
  }

  #enqueue(task: WorkRecord): void {
    if (termsOf(task).reservation) return;
    const membership = membershipOf(task);
    if (membership) return void this.#wake(membership.device_id);
    const demand = this.queue.add(task);
    if (demand) this.#lostRaces.inTurn(task, demand, () => this.#wakeClaimsFor(demand));
  }

  #wakeClaimsFor(demand: QueuedDemand): void {
    if (!this.queue.isWaiting(demand)) return;
    for (const claim of this.#claimsFor(demand)) {
      this.#wake(claim.deviceId);
      if (!this.queue.isWaiting(demand)) return;
    }
  }

  /** Synchronous, so that no task can arrive between checking the queue and parking the claim. */
  #advance(claim: Claim): void {
    const { actor, deviceId } = claim;
    const device = actor.devices.get(deviceId);
    const actions = runnableActions(actor.host, device, true);
    const holder = this.#tasks.holderOf(deviceId);
    const behindOffer = this.#offering.get(deviceId);
    if (actor.closed) claim.answer(null);
    else if (behindOffer) behindOffer.push(claim);
    else if (holder?.state === "offered")
      claim.answer(actions.includes(holder.action) ? assignmentOf(holder, device) : null);
    else if (holder && !isGroup(holder)) {
      const message = `Task ${holder._id} holds this device. Report its result, or wait for its lease to end.`;
      claim.fail(new MusterError("conflict", message));
    } else {
      this.#parked.remove(deviceId)?.answer(null);
      const taskId = holder ? this.#waitingMember(holder, claim) : this.#nextFor(claim, actions);
      if (taskId) void this.#offer(taskId, claim);
      else if (claim.mayWait) this.#park(claim, device);
      else claim.answer(null);
    }
  }

  #nextFor(claim: Claim, actions: string[]): string | undefined {
    const keeper = this.planner.keeperOf(claim.deviceId);
    const first = this.queue.first(claim.deviceId, actions, (demand) => this.#accepts(claim, demand), keeper);
    return first && !keeper ? this.#lostRaces.choose(this.queue.demandOf(first) as QueuedDemand, first) : first;
  }

  #waitingMember({ members }: GroupRecord, { actor, deviceId }: Claim): string | undefined {
    const member = this.#tasks.cached(members?.find(({ device_id }) => device_id === deviceId)?.task_id ?? "");
    const fit = member?.state === "queued" && canRun(actor.host, actor.devices.get(deviceId), demandOf(member));
    return fit ? member._id : undefined;
  }

  #park(claim: Claim, device: DeviceRecord): void {
    claim.onTimeout(this.#giveUp);
    this.#parked.park(claim, claim.deviceId, device.host_id, device.tags);
  }

  readonly #giveUp = (claim: Claim): void => {
    if (this.#parked.ofDevice(claim.deviceId) === claim) this.#wake(claim.deviceId);
  };

  /** Holds a device's claims back while its offer is written, and then advances them. */
  async #offer(taskId: string, claim: Claim): Promise<void> {
    const { actor, deviceId } = claim;
    const claims = [claim];
    const demand = this.queue.demandOf(taskId);
    this.queue.remove(taskId);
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
    else if (demand && task?.lease && task.lease.device_id !== deviceId) this.#lostRaces.note(demand);
    for (const waiting of claims) this.#advance(waiting);
  }

  /** The index refused an offer, so the device is held by a task that memory does not show. */
  async #learnOfHolder(error: unknown, deviceId: string): Promise<void> {
    if (!(error instanceof DuplicateKey)) throw error;
    const holder = await this.#tasks.store.collection.findOne({ held_devices: deviceId });
    if (holder) this.#tasks.observe(holder);
  }
}
