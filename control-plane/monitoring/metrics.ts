import { Hono } from "hono";
import { collectDefaultMetrics, Gauge, Registry } from "prom-client";
import type { TaskState } from "../../schemas/entities/task.ts";
import { isFinal } from "../../schemas/entities/work-constants.ts";
import { ConnectionRefused, MusterError } from "../../schemas/errors.ts";
import { type Credential, METRICS_PATH, parseBearer } from "../../schemas/protocol/http.ts";
import { addressOf } from "../../system/listen.ts";
import type { Keys } from "../access/keys.ts";
import type { HttpEnvironment } from "../http/app.ts";
import type { Database } from "../storage/database.ts";
import type { DiskSpace } from "../storage/disk-space.ts";
import { digestOf } from "../storage/ids.ts";
import { isOutage } from "../storage/outages.ts";
import type { TaskServices } from "../tasks/index.ts";
import { countFleet } from "./counts.ts";
import { PoolMetrics } from "./pool-metrics.ts";
import type { RequestMetrics } from "./request-metrics.ts";
import { countTroubledHosts } from "./status.ts";

interface Parts {
  database: Database;
  diskSpace: DiskSpace;
  work: TaskServices;
  keys: Keys;
  requestMetrics: RequestMetrics;
}

function processMetrics(): Registry {
  const register = new Registry();
  collectDefaultMetrics({ register });
  // These walk every open socket, and some are gauges named like counters.
  for (const { name } of register.getMetricsAsArray()) {
    if (name.startsWith("nodejs_active_")) register.removeSingleMetric(name);
  }
  return register;
}

/** A bug fails the scrape, rather than pass for a database that is down. */
function unlessBug(error: unknown): undefined {
  if (!isOutage(error)) throw error;
}

/** While the database is out of reach the counts are left out, since a stale or zero count would mislead. */
async function fleetMetrics({ database, diskSpace, work }: Parts, pools: PoolMetrics): Promise<Registry> {
  const registry = new Registry();
  const gauge = (name: string, help: string, labelNames: string[] = []): Gauge =>
    new Gauge({ name: `muster_${name}`, help, labelNames, registers: [registry] });
  const everyone = { pools: undefined };
  const measure = () =>
    Promise.all([
      countFleet(work, everyone),
      countTroubledHosts(work, everyone),
      diskSpace.usage(),
      pools.countDevices(registry),
    ]);
  const [counts, troubledHosts = 0, usage] = ((await database.reachable()) && (await measure().catch(unlessBug))) || [];
  gauge("database_up", "Whether MongoDB answers.").set(counts ? 1 : 0);
  const disk = usage ?? diskSpace.size;
  if (disk) {
    gauge("disk_size_bytes", "The size of the database's disk.").set(disk.totalBytes);
    gauge("disk_free_bytes", "The free space on the database's disk.").set(disk.freeBytes);
  }
  if (usage) {
    gauge("disk_reserve_bytes", "What uploads leave free for the fleet's own records.").set(usage.reserveBytes);
    gauge("disk_room_bytes", "How much more can be uploaded.").set(usage.roomBytes);
  }
  if (!counts) return registry;
  gauge("hosts_with_problems", "The hosts that report a problem.").set(troubledHosts);
  for (const kind of ["hosts", "devices"] as const) {
    const byState = gauge(kind, `The fleet's ${kind}, by state.`, ["state"]);
    for (const [state, count] of Object.entries(counts[kind].states)) byState.set({ state }, count);
    gauge(`${kind}_online`, `The ${kind} that are online.`).set(counts[kind].online);
  }
  const tasks = gauge("tasks", "Unfinished tasks, by state.", ["state"]);
  for (const [state, count] of Object.entries(counts.tasks.states)) {
    if (!isFinal(state as TaskState)) tasks.set({ state }, count);
  }
  return registry;
}

/** Prometheus's endpoint. Its counts span every pool, so it takes a key that is not confined. */
export function metricsRoutes(parts: Parts): Hono<HttpEnvironment> {
  /** A scraper's credential is cached until it is revoked, so that scrapes still work while the database is down. */
  const admitted = new Set<string>();
  /** Started at the first scrape, since watching the event loop keeps an idle process awake. */
  let ofProcess: Registry | undefined;
  const pools = new PoolMetrics(parts.work);

  async function authenticate({ id, secret }: Credential, address: string): Promise<void> {
    const pass = digestOf(`${id}.${secret}`);
    if (admitted.has(pass)) return;
    const cut = new AbortController();
    const { operator, release } = await parts.keys.authenticate(id, secret, address, () => cut.abort());
    if (cut.signal.aborted || operator.pools || admitted.has(pass)) release();
    else {
      admitted.add(pass);
      cut.signal.onabort = () => {
        admitted.delete(pass);
        release();
      };
    }
    if (operator.pools) throw new MusterError("forbidden", "Metrics span every pool. Use a key that is not confined.");
  }

  return new Hono<HttpEnvironment>().get(METRICS_PATH, async (context) => {
    const credential = parseBearer(context.req.header("authorization"));
    if (!credential) throw new ConnectionRefused("bad_credential");
    await authenticate(credential, addressOf(context.env.incoming.socket));
    ofProcess ??= processMetrics();
    const [ofFleet] = await Promise.all([fleetMetrics(parts, pools), pools.update()]);
    const all = Registry.merge([ofFleet, pools.registry, parts.requestMetrics.registry, ofProcess]);
    return context.body(await all.metrics(), 200, { "content-type": all.contentType });
  });
}
