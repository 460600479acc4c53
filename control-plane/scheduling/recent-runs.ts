import { LRUCache } from "lru-cache";
import type { FailureCause } from "../../schemas/entities/work-constants.ts";
import type { DeviceStore } from "../model/device.ts";
import { type AttemptRecord, isReservation, type WorkRecord } from "../model/work.ts";
import { firstOrderedId } from "../storage/ids.ts";
import type { OpenTasks } from "./open-tasks.ts";
import {
  type EndedRun,
  type Evidence,
  FAILURES_BEFORE_SUSPICION,
  nextTrialAt,
  type Run,
  type Streak,
  weigh,
} from "./suspicion.ts";

const REMEMBERED_MS = 7 * 86_400_000;
const TASKS_READ_AT_START = 10_000;
const KINDS_OF_WORK = 256;
const PEERS = 32;
const RUNS_PER_PEER = 8;
const STREAKS_PER_DEVICE = 16;
const STREAKS_BYTES = 8 * 1024 * 1024;
/** With its runs, and without its selector. */
const STREAK_BYTES = 1000;

/** The other causes, such as a cancellation or a lost lease, say nothing about the device. */
const FAILURES: (FailureCause | undefined)[] = ["action", "timeout", "rejected", "lab"];

const FOR_REPLAY = Object.fromEntries(
  ["device_id", "started_at", "ended_at", "outcome", "cause"].map((field) => [`attempts.${field}`, 1]),
);

export type Finding = Streak & Evidence;

/** A reservation with no command succeeds whatever its device does. */
function canPass(task: WorkRecord): boolean {
  return !isReservation(task) || task.runs_command === true;
}

const lastFailureAt = ({ failures }: Streak): number => (failures.at(-1) as EndedRun).endedAt;

/**
 * How each device has lately done at the work that selectors gave it. Every server sees every task change, and reads the
 * newest tasks when it starts, so nothing is stored for this.
 */
export class RecentRuns {
  /** By action and selector: the runs of the devices that were last given it. */
  readonly #peers = new LRUCache<string, Map<string, Run[]>>({ max: KINDS_OF_WORK });
  /** By device. */
  readonly #streaks = new LRUCache<string, Streak[]>({
    maxSize: STREAKS_BYTES,
    sizeCalculation: (streaks) => streaks.reduce((sum, { selector }) => sum + STREAK_BYTES + 2 * selector.length, 0),
  });
  readonly #tasks: OpenTasks;
  readonly #devices: DeviceStore;

  constructor(tasks: OpenTasks, devices: DeviceStore) {
    this.#tasks = tasks;
    this.#devices = devices;
    tasks.onChange((task, before) => {
      task.attempts.forEach((attempt, index) => {
        const known = before?.attempts[index];
        if (attempt.ended_at && !known?.ended_at) this.#ended(task, attempt, attempt.ended_at.getTime());
        else if (!known) this.#started(task, attempt);
      });
    });
    devices.onChange(({ _id, released_at }) => released_at && this.#forgive(_id, released_at.getTime()));
  }

  /** Replays what happened before this server started. Call it before the open tasks are loaded. */
  async load(): Promise<void> {
    const recent = { _id: { $gte: firstOrderedId("t", new Date(Date.now() - REMEMBERED_MS)) } };
    const projection = { action: 1, selector: 1, device_id: 1, runs_command: 1, ...FOR_REPLAY };
    const options = { projection, sort: { _id: -1 }, limit: TASKS_READ_AT_START } as const;
    const events: { at: number; replay(): unknown }[] = [];
    const failed = new Set<string>();
    for (const task of (await this.#tasks.store.collection.find(recent, options).toArray()).reverse()) {
      for (const attempt of task.attempts) {
        const endedAt = attempt.ended_at?.getTime();
        events.push({ at: attempt.started_at.getTime(), replay: () => this.#started(task, attempt) });
        if (endedAt) events.push({ at: endedAt, replay: () => this.#ended(task, attempt, endedAt) });
        if (attempt.outcome === "failed") failed.add(attempt.device_id);
      }
    }
    const released = this.#devices.collection.find<{ _id: string; released_at: Date }>(
      { _id: { $in: [...failed] }, released_at: { $exists: true } },
      { projection: { released_at: 1 } },
    );
    for await (const { _id, released_at } of released)
      events.push({ at: released_at.getTime(), replay: () => this.#forgive(_id, released_at.getTime()) });
    for (const { replay } of events.sort((one, other) => one.at - other.at)) replay();
  }

  /** A quick test that any device with a finding passes. */
  keepsFailing(deviceId: string): boolean {
    return this.#streaks.peek(deviceId)?.some(({ count }) => count >= FAILURES_BEFORE_SUSPICION) ?? false;
  }

  /** Undefined unless the device keeps failing this work. */
  findingFor(deviceId: string, action: string, selector: string): Finding | undefined {
    const streak = this.#streakOf(deviceId, action, selector);
    return streak && this.#weigh(streak);
  }

  /** The finding that makes a device a suspect, if there is one. */
  suspicionOf(deviceId: string): Finding | undefined {
    return this.#streaks
      .peek(deviceId)
      ?.map((streak) => this.#weigh(streak))
      .findLast((finding) => finding?.suspect);
  }

  /** One finding for each suspect device. */
  suspects(): Finding[] {
    return [...this.#streaks.keys()].flatMap((deviceId) => this.suspicionOf(deviceId) ?? []);
  }

  #streakOf(deviceId: string, action: string, selector: string): Streak | undefined {
    return this.#streaks.peek(deviceId)?.find((streak) => streak.action === action && streak.selector === selector);
  }

  #weigh(streak: Streak): Finding | undefined {
    if (streak.count < FAILURES_BEFORE_SUSPICION || lastFailureAt(streak) < Date.now() - REMEMBERED_MS)
      return undefined;
    return { ...streak, ...weigh(streak, this.#peersOf(streak)) };
  }

  #peersOf({ action, selector = "" }: Pick<WorkRecord, "action" | "selector">): Map<string, Run[]> {
    const kind = `${action} ${selector}`;
    let peers = this.#peers.get(kind);
    if (!peers) {
      peers = new Map();
      this.#peers.set(kind, peers);
    }
    return peers;
  }

  /** An attempt can be seen more than once, or only when it has ended. */
  #started(task: WorkRecord, { device_id, started_at }: AttemptRecord): Run | undefined {
    if (task.device_id !== undefined || !canPass(task)) return undefined;
    const peers = this.#peersOf(task);
    const runs = peers.get(device_id) ?? [];
    const startedAt = started_at.getTime();
    let run = runs.findLast((each) => each.startedAt === startedAt);
    if (!run) {
      run = { startedAt };
      if (runs.push(run) > RUNS_PER_PEER) runs.shift();
    }
    peers.delete(device_id);
    peers.set(device_id, runs);
    if (peers.size > PEERS) peers.delete(peers.keys().next().value as string);
    return run;
  }

  #ended(task: WorkRecord, attempt: AttemptRecord, endedAt: number): void {
    const { action, selector = "" } = task;
    const named = task.device_id !== undefined;
    const passed = attempt.outcome === "succeeded" && canPass(task);
    const failed = attempt.outcome === "failed" && FAILURES.includes(attempt.cause);
    const run = this.#started(task, attempt);
    if (run && (passed || failed)) Object.assign(run, { endedAt, passed });
    else if (run) {
      const runs = this.#peersOf(task).get(attempt.device_id) as Run[];
      runs.splice(runs.indexOf(run), 1);
    }
    if (passed)
      this.#forgive(
        attempt.device_id,
        endedAt,
        (each) => each.action === action && (named || each.selector === selector),
      );
    else if (failed && !named)
      this.#extendStreak(task, attempt.device_id, { startedAt: attempt.started_at.getTime(), endedAt, passed });
  }

  #extendStreak(task: WorkRecord, deviceId: string, failure: EndedRun): void {
    const { action, selector = "" } = task;
    const before = this.#streakOf(deviceId, action, selector);
    const previousAt = before ? lastFailureAt(before) : failure.startedAt;
    if (before && failure.startedAt < previousAt) return;
    const wasTrial = before && before.count >= FAILURES_BEFORE_SUSPICION && failure.startedAt >= nextTrialAt(before);
    const runs = [...this.#peersOf(task).values()].flat();
    const pass = runs.find(({ passed, endedAt = 0 }) => passed && endedAt >= previousAt);
    const streak: Streak = {
      ...{ deviceId, action, selector },
      count: (before?.count ?? 0) + 1,
      failures: [...(before?.failures ?? []), failure].slice(-FAILURES_BEFORE_SUSPICION),
      failedTrials: (before?.failedTrials ?? 0) + (wasTrial ? 1 : 0),
      alongside: pass ? [pass] : runs.filter(({ endedAt }) => endedAt === undefined),
    };
    const others = this.#streaks.peek(deviceId)?.filter((each) => each !== before) ?? [];
    this.#streaks.set(deviceId, [...others, streak].slice(-STREAKS_PER_DEVICE));
  }

  /** Ends those of a device's streaks that have had no failure after a time. */
  #forgive(deviceId: string, at: number, applies: (streak: Streak) => boolean = () => true): void {
    const streaks = this.#streaks.peek(deviceId);
    const kept = streaks?.filter((streak) => lastFailureAt(streak) > at || !applies(streak));
    if (kept?.length === streaks?.length) return;
    if (kept?.length) this.#streaks.set(deviceId, kept);
    else this.#streaks.delete(deviceId);
  }
}
