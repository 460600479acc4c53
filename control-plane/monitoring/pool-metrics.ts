import { LRUCache } from "lru-cache";
import { Counter, Gauge, Histogram, Registry } from "prom-client";
import { resultOf } from "../../schemas/entities/stats.ts";
import { DEFAULT_POOL } from "../../schemas/selector.ts";
import type { DeviceRecord } from "../model/device.ts";
import { type AttemptRecord, isReservation, termsOf, type WorkRecord } from "../model/work.ts";
import { reportUnlessOutage } from "../storage/outages.ts";
import type { TaskServices } from "../tasks/index.ts";
import { revokedHostIds } from "./counts.ts";

const WAIT_SECONDS = [0.1, 0.3, 1, 3, 10, 30, 60, 180, 600, 1800, 3600, 10_800];
const MOST_POOLS = 100;
const OTHER_POOLS = "(other)";

/** The figures of `muster stats --by pool`. Every server sees every task, so each has the whole fleet's. */
export class PoolMetrics {
  readonly registry = new Registry();
  readonly #runs = this.#counter("runs_total", "Attempts and reservations that have started.");
  readonly #failures = this.#counter("run_failures_total", "Runs whose action or command failed.");
  readonly #labFaults = this.#counter("lab_faults_total", "Runs that the lab failed, interrupted or lost.");
  readonly #busy = this.#counter("device_busy_seconds_total", "How long devices have been held.");
  readonly #waits = new Histogram({
    name: "muster_queue_wait_seconds",
    help: "The time from submission to the first attempt.",
    labelNames: ["pool"],
    buckets: WAIT_SECONDS,
    registers: [this.registry],
  });
  readonly #work: TaskServices;
  readonly #pools = new Set<string>();
  readonly #startedAt = Date.now();
  /** By lease: the attempts that hold a device, and since when their time is uncounted. */
  readonly #holding = new Map<string, { pool: string | Promise<string>; since: number }>();
  /** Another server's task may be seen only once it has ended, and then more than once. */
  readonly #finished = new LRUCache<string, true>({ max: 10_000 });

  constructor(work: TaskServices) {
    this.#work = work;
    for (const task of work.tasks.holders()) {
      const attempt = task.attempts.at(-1);
      if (attempt && !attempt.ended_at) this.#hold(task, attempt, this.#startedAt);
    }
    work.tasks.onChange((task, before) => this.#observe(task, before));
  }

  /** Counts the time of the runs that are under way, so that a long one does not arrive all at once. */
  async update(): Promise<void> {
    await Promise.all([...this.#holding.keys()].map((leaseId) => this.#countTime(leaseId, Date.now())));
  }

  /** Adds the number of devices in each pool, which utilisation is a share of. */
  async countDevices(registry: Registry): Promise<void> {
    const inFleet = { "state.admission": { $ne: "retired" }, removed: { $exists: false } };
    const found = await this.#work.devices.collection
      .aggregate<{ _id: string | null; count: number }>([
        { $match: { ...inFleet, host_id: { $nin: await revokedHostIds(this.#work) } } },
        { $group: { _id: "$labels.pool", count: { $sum: 1 } } },
      ])
      .toArray();
    const help = "The devices in each pool.";
    const gauge = new Gauge({ name: "muster_pool_devices", help, labelNames: ["pool"], registers: [registry] });
    for (const { _id, count } of found) gauge.inc({ pool: this.#admit(_id ?? DEFAULT_POOL) }, count);
  }

  #counter(name: string, help: string): Counter {
    return new Counter({ name: `muster_${name}`, help, labelNames: ["pool"], registers: [this.registry] });
  }

  /** Bounds the number of series, and starts each at 0 so that its first rise shows as one. */
  #admit(name: string): string {
    const pool = this.#pools.has(name) || this.#pools.size < MOST_POOLS ? name : OTHER_POOLS;
    if (this.#pools.has(pool)) return pool;
    this.#pools.add(pool);
    for (const counter of [this.#runs, this.#failures, this.#labFaults, this.#busy]) counter.inc({ pool }, 0);
    this.#waits.zero({ pool });
    return pool;
  }

  /** Most tasks can run in one pool only, which saves reading the device. */
  #poolOf({ tags }: WorkRecord, { device_id }: AttemptRecord): string | Promise<string> {
    const pools = tags.filter((tag) => tag.startsWith("pool=")).map((tag) => tag.slice("pool=".length));
    if (pools.length === 1 && pools[0] !== "*") return this.#admit(pools[0] as string);
    const poolOf = (device: DeviceRecord | undefined): string =>
      this.#admit(device ? (device.labels.pool ?? DEFAULT_POOL) : OTHER_POOLS);
    return this.#work.devices.find(device_id).catch(reportUnlessOutage).then(poolOf);
  }

  #observe(task: WorkRecord, before: WorkRecord | undefined): void {
    if (task.attempts.length === 0 || (!before && this.#finished.has(task._id))) return;
    if (task.ended_at) this.#finished.set(task._id, true);
    task.attempts.forEach((attempt, index) => {
      const known = before?.attempts[index];
      const isNews = (time: Date | undefined): time is Date => time !== undefined && +time >= this.#startedAt;
      if (!known && isNews(attempt.started_at)) void this.#countStart(task, attempt, index);
      if (!known?.ended_at && isNews(attempt.ended_at)) void this.#countEnd(task, attempt, +attempt.ended_at);
    });
  }

  /** A run inside a reservation uses that reservation's time. */
  #hold(task: WorkRecord, attempt: AttemptRecord, since: number): void {
    if (!termsOf(task).reservation) this.#holding.set(attempt.lease_id, { pool: this.#poolOf(task, attempt), since });
  }

  async #countStart(task: WorkRecord, attempt: AttemptRecord, index: number): Promise<void> {
    this.#hold(task, attempt, +attempt.started_at);
    const pool = await this.#poolOf(task, attempt);
    this.#runs.inc({ pool });
    if (index > 0 || termsOf(task).reservation) return;
    const queuedAt = (isReservation(task) && task.queued_at) || task.created_at;
    this.#waits.observe({ pool }, Math.max(0, +attempt.started_at - +queuedAt) / 1000);
  }

  async #countEnd(task: WorkRecord, attempt: AttemptRecord, endedAt: number): Promise<void> {
    void this.#countTime(attempt.lease_id, endedAt);
    this.#holding.delete(attempt.lease_id);
    const result = resultOf(attempt.cause, isReservation(task) ? task.holder_exit_code : undefined);
    if (result === "failed") this.#failures.inc({ pool: await this.#poolOf(task, attempt) });
    if (result === "lab_fault") this.#labFaults.inc({ pool: await this.#poolOf(task, attempt) });
  }

  async #countTime(leaseId: string, until: number): Promise<void> {
    const held = this.#holding.get(leaseId);
    if (!held || until <= held.since) return;
    const seconds = (until - held.since) / 1000;
    held.since = until;
    this.#busy.inc({ pool: await held.pool }, seconds);
  }
}
