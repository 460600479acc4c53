import { setImmediate as nextTurn, setTimeout as sleep } from "node:timers/promises";
import pLimit from "p-limit";
import type { Waiting } from "../../schemas/entities/task.ts";
import { isFinal } from "../../schemas/entities/work-constants.ts";
import { limits } from "../../schemas/limits.ts";
import type { DeviceStore } from "../model/device.ts";
import { lockDevices } from "../model/group-changes.ts";
import type { HostStore } from "../model/host.ts";
import { type GroupRecord, type GroupTerms, isGroup, type WorkRecord } from "../model/work.ts";
import type { ErrorHandler } from "../requests/error-handler.ts";
import { DuplicateKey } from "../storage/entity-store.ts";
import { canRun } from "./eligibility.ts";
import { FleetSnapshot } from "./fleet-snapshot.ts";
import { type Candidate, type HostedDevice, type Options, optionsAmong, shapeOf } from "./group-candidates.ts";
import { preferTrusted } from "./group-doubts.ts";
import { explainGroup } from "./group-reasons.ts";
import { match } from "./matching.ts";
import type { OpenTasks } from "./open-tasks.ts";
import { type Demand, type Place, precedence, type TaskQueue } from "./queue.ts";
import type { RecentRuns } from "./recent-runs.ts";

const REFRESH_MS = 500;
/** Each plan is followed by a pause, so that planning takes about a tenth of the time at most. */
const PAUSE_FACTOR = 10;
const LONGEST_PAUSE_MS = 2000;
/** Other requests get a turn this often while many groups are planned. */
const TURN_MS = 10;

interface Waiter extends Place {
  group: GroupRecord;
  /** Since when the fleet could have served it, but for other work. On the monotonic clock. */
  servableSince?: number | undefined;
  unservable?: boolean;
  /** The devices whose locks are being written. */
  locking?: Candidate[] | undefined;
}

export interface PlannerParts {
  tasks: OpenTasks;
  hosts: HostStore;
  devices: DeviceStore;
  queue: TaskQueue;
  recentRuns: RecentRuns;
  handleError: ErrorHandler;
  /** Has the scheduler look at a device's claim again. */
  wake(deviceId: string): void;
}

/**
 * Chooses devices for the groups that wait, in the queue's order. A group locks nothing until all are free. Until then,
 * those that it has chosen are kept from later work. Every server plans alike, and the unique index settles any race.
 */
export class GroupPlanner {
  readonly #parts: PlannerParts;
  readonly #waiters = new Map<string, Waiter>();
  /** When each lock was taken, if that was while a group waited. */
  readonly #lockedAt = new Map<string, number>();
  readonly #oneAtATime = pLimit(1);
  #kept = new Map<string, Waiter>();
  /** The one that plans use, until the next refresh. */
  #snapshot: FleetSnapshot | undefined;
  #newest: WeakRef<FleetSnapshot> | undefined;
  #planDue = false;
  #planning = false;
  #pausedUntil = 0;
  #stopped: AbortSignal | undefined;

  constructor(parts: PlannerParts) {
    this.#parts = parts;
    parts.tasks.onChange((task, before) => this.#observe(task, before));
  }

  /** Call it once the tasks are loaded. */
  start(stopped: AbortSignal): void {
    this.#stopped = stopped;
    const timer = setInterval(() => this.#refresh(), REFRESH_MS).unref();
    stopped.addEventListener("abort", () => clearInterval(timer));
    this.#refresh();
  }

  /** The waiting group for which a device is kept. Only work that is ahead of it in the queue may have the device. */
  keeperOf(deviceId: string): Place | undefined {
    return this.#kept.get(deviceId);
  }

  /** The groups that would wait even if every device were free. */
  *unservable(): Iterable<GroupRecord> {
    for (const { group, unservable } of this.#waiters.values()) if (unservable) yield group;
  }

  async explain(terms: GroupTerms): Promise<Waiting> {
    return explainGroup(this.#parts.hosts, this.#parts.devices, await this.#optionsFor(terms), terms);
  }

  /** Whether the devices that are enrolled could ever serve it. A no rests on what is stored now. */
  async isPossible(terms: GroupTerms): Promise<boolean> {
    const asked = performance.now();
    return (await this.#optionsFor(terms)).possible || (await this.#optionsFor(terms, asked)).possible;
  }

  /** Each answer may go through the whole fleet, so other requests get a turn between them. */
  #optionsFor(terms: GroupTerms, since = 0): Promise<Options> {
    return this.#oneAtATime(() => nextTurn().then(() => this.#recentSnapshot(since).optionsFor(terms)));
  }

  /** It has every change that was stored before `since`, on the monotonic clock. */
  #recentSnapshot(since = 0): FleetSnapshot {
    const newest = this.#newest?.deref();
    if (newest && newest.began >= since && !newest.expired) return newest;
    const snapshot = new FleetSnapshot(this.#parts.hosts, this.#parts.devices);
    this.#newest = new WeakRef(snapshot);
    return snapshot;
  }

  #observe(task: WorkRecord, before: WorkRecord | undefined): void {
    const { _id: id, priority, state, held_devices } = task;
    if (isGroup(task) && state === "queued") {
      const known = this.#waiters.get(id);
      this.#waiters.set(id, Object.assign(known ?? { id, priority }, { group: task }));
      if (!known) this.#refresh();
    } else if (this.#waiters.size === 0) return;
    else this.#waiters.delete(id);
    if (before?.state === state && before.held_devices?.length === held_devices?.length) return;
    for (const lock of before?.held_devices ?? []) if (!held_devices?.includes(lock)) this.#lockedAt.delete(lock);
    if (!before?.held_devices) for (const lock of held_devices ?? []) this.#lockedAt.set(lock, performance.now());
    this.#planSoon();
  }

  #refresh(): void {
    if (this.#waiters.size === 0 || this.#stopped?.aborted !== false) return;
    this.#snapshot = this.#recentSnapshot();
    this.#planSoon();
  }

  #planSoon(): void {
    this.#planDue = true;
    if (!this.#planning) void this.#planWhileDue();
  }

  async #planWhileDue(): Promise<void> {
    this.#planning = true;
    while (this.#planDue) {
      await sleep(Math.max(0, this.#pausedUntil - performance.now()), undefined, { ref: false });
      if (this.#stopped?.aborted) return;
      this.#planDue = false;
      const snapshot = this.#snapshot;
      // Reading has a pause of its own, which is the life of a snapshot.
      const clock = (): number => performance.now() - (snapshot?.readingMs ?? 0);
      const began = clock();
      await this.#plan().catch((error: unknown) => this.#stopped?.aborted || this.#parts.handleError(error));
      this.#pausedUntil = performance.now() + Math.min(PAUSE_FACTOR * (clock() - began), LONGEST_PAUSE_MS);
    }
    this.#planning = false;
  }

  /** The last plan stays in force until this one is whole. */
  async #plan(): Promise<void> {
    if (this.#waiters.size === 0) {
      this.#snapshot = undefined;
      this.#lockedAt.clear();
    }
    const [snapshot, before, kept] = [this.#snapshot, this.#kept, new Map<string, Waiter>()];
    const exhausted = new Set<string>();
    let turnEnds = performance.now() + TURN_MS;
    for (const waiter of [...this.#waiters.values()].sort(precedence)) {
      const isFirstChoice = (each: HostedDevice): boolean => this.#isFirstChoice(each, waiter, kept);
      const sets = (await snapshot?.optionsFor(waiter.group, isFirstChoice))?.sets;
      if (!this.#waiters.has(waiter.id)) continue;
      waiter.unservable = sets?.length === 0;
      waiter.servableSince = sets?.length ? (waiter.servableSince ?? performance.now()) : undefined;
      const shape = shapeOf(waiter.group);
      const usable = !waiter.locking && sets && !exhausted.has(shape);
      const chosen = usable
        ? this.#choose(waiter, preferTrusted(this.#parts, waiter.group, sets), kept)
        : waiter.locking;
      if (!chosen) exhausted.add(shape);
      for (const { device } of chosen ?? []) kept.set(device._id, waiter);
      if (!waiter.locking && chosen?.every((each) => this.#isFree(each, waiter))) void this.#lock(waiter, chosen);
      if (performance.now() < turnEnds) continue;
      await nextTurn();
      turnEnds = performance.now() + TURN_MS;
    }
    this.#kept = kept;
    for (const deviceId of new Set([...before.keys(), ...kept.keys()])) this.#parts.wake(deviceId);
  }

  /** The assignment that leaves it the fewest devices to wait for. One that has let it down is a last resort. */
  #choose(
    waiter: Waiter,
    sets: Candidate[][],
    kept: Map<string, Waiter>,
    avoided = waiter.group.passed_over,
  ): Candidate[] | undefined {
    const isTaken = (id: string): boolean => kept.has(id) || avoided?.includes(id) === true;
    let best: { chosen: Candidate[]; busy: number } | undefined;
    for (const set of sets) {
      const chosen = match(waiter.group.roles.length, this.#freeFirst(set, waiter, isTaken));
      const busy = chosen?.filter((each) => !this.#isFree(each, waiter)).length ?? Infinity;
      if (chosen && busy < (best?.busy ?? Infinity)) best = { chosen, busy };
      if (busy === 0) break;
    }
    return best?.chosen ?? (avoided?.length ? this.#choose(waiter, sets, kept, []) : undefined);
  }

  *#freeFirst(set: Candidate[], waiter: Waiter, isTaken: (id: string) => boolean): Iterable<Candidate> {
    const busy: Candidate[] = [];
    for (const candidate of set) {
      if (isTaken(candidate.device._id)) continue;
      if (this.#isFree(candidate, waiter)) yield candidate;
      else busy.push(candidate);
    }
    const now = performance.now();
    for (const candidate of busy) if (now < this.#worthWaitingUntil(candidate.device._id, waiter)) yield candidate;
  }

  /** Whether no other device could be better for it. */
  #isFirstChoice(candidate: HostedDevice, waiter: Waiter, kept: Map<string, Waiter>): boolean {
    const { _id } = candidate.device;
    if (kept.has(_id) || waiter.group.passed_over?.includes(_id)) return false;
    return !this.#parts.recentRuns.keepsFailing(_id) && this.#isFree(candidate, waiter);
  }

  #isFree({ device, host }: HostedDevice, waiter: Waiter): boolean {
    const { tasks, queue } = this.#parts;
    const accepts = (demand: Demand): boolean =>
      canRun(host, device, demand) && (demand.deviceId !== undefined || device.state.presence === "online");
    return !tasks.holderOf(device._id) && !queue.first(device._id, device.actions, accepts, waiter);
  }

  /**
   * Devices are kept idle for a holder only so long, since it may stay for days, or may itself be waiting for one of
   * them. Each later holder is waited for longer, so work of any length is outlasted in the end.
   */
  #worthWaitingUntil(deviceId: string, { servableSince = 0 }: Waiter): number {
    const holder = this.#parts.tasks.holderOf(deviceId);
    if (!holder) return Infinity;
    if (isFinal(holder.state)) return 0;
    const since = Math.max(this.#lockedAt.get(deviceId) ?? 0, servableSince);
    return since + limits.keepDevicesMs + 2 * (since - servableSince);
  }

  /** After a failure, the next refresh brings another try. */
  async #lock(waiter: Waiter, chosen: Candidate[]): Promise<void> {
    const { tasks, hosts, devices, handleError } = this.#parts;
    waiter.locking = chosen;
    try {
      const current = await Promise.all(
        chosen.map(async (each) => {
          const [device, host] = await Promise.all([devices.get(each.device._id), hosts.get(each.host._id)]);
          return { device, host };
        }),
      );
      // The snapshot may be older than a drain, a quarantine or a change of labels.
      const [set = []] = optionsAmong(waiter.group, current).sets;
      const assigned = match(chosen.length, set)?.map(({ device }) => device);
      if (assigned) await tasks.update(waiter.id, (group) => lockDevices(group as GroupRecord, assigned));
    } catch (error) {
      // The index refused, so another server has just given one of them away. Its change is on its way here.
      if (!(error instanceof DuplicateKey) && !this.#stopped?.aborted) handleError(error);
    }
    waiter.locking = undefined;
  }
}
