import test from "ava";
import { firstOrderedId } from "../../../control-plane/storage/ids.ts";
import { until } from "../../support/process.ts";
import { newRunner } from "../../support/queue.ts";
import { random } from "../../support/raw-client.ts";
import { http, labOn } from "../../support/raw-host.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);
const ask = (operation, fields = {}) => server.admin.request(operation, fields);
const HOUR_MS = 3_600_000;
const hoursAgo = (hours) => new Date(Date.now() - hours * HOUR_MS);

/** Two devices in a pool of their own. */
async function newPool(t) {
  const pool = `pool-${random(4)}`;
  const lab = labOn(t, server);
  const host = await lab.host({ count: 2, terms: { labels: { pool } } });
  const selector = `pool=${pool}`;
  const stats = (fields) => ask("fleet/stats", { selector, ...fields });
  /** Stores a task that has ended. The times are in hours before now. */
  function store(submitted, attempts, fields = {}) {
    return server.db.collection("tasks").insertOne({
      _id: firstOrderedId("t", hoursAgo(submitted)) + random(4).slice(1),
      ...{ state: "succeeded", action: lab.action, submitter: "k_gone", tags: [selector], ...fields },
      created_at: hoursAgo(submitted),
      attempts: attempts.map(([device, started, ended, cause]) => ({
        ...{ device_id: host.ids[device], started_at: hoursAgo(started), ended_at: hoursAgo(ended) },
        ...(cause && { cause }),
      })),
    });
  }
  return { pool, selector, lab, host, stats, store };
}

test("runs, failures, lab faults, utilisation and waits are counted for the period", async (t) => {
  const { pool, host, stats, store } = await newPool(t);
  await server.db.collection("devices").updateMany({ host_id: host.host_id }, { $set: { created_at: hoursAgo(99) } });
  await Promise.all([
    store(30, [[0, 29, 28, "action"]]),
    // It began before the period, so only its last hour counts.
    store(12, [[0, 11, 9, "action"]]),
    store(9, [[0, 8, 7, "timeout"]]),
    store(7.5, [
      [0, 6.5, 6, "lab"],
      [1, 2, 1],
    ]),
    store(6, [[1, 3, 2, "action"]], { action: "reserve", holder_exit_code: 125 }),
    store(3, [[1, 2.9, 2.1, "cancelled"]], { reservation: "t_other" }),
    store(1, []),
  ]);
  const { items, total, series } = await stats({ since_ms: 10 * HOUR_MS, intervals: 2 });
  t.like(items, [
    { id: host.ids[0], host_id: host.host_id, runs: 2, failures: 1, lab_faults: 1 },
    { id: host.ids[1], runs: 3, failures: 0, lab_faults: 1 },
  ]);
  const rounded = (value) => Number(value.toFixed(1));
  t.deepEqual(
    [...items, total].map(({ utilisation }) => Math.round(40 * utilisation) / 40),
    [0.25, 0.2, 0.225],
  );
  t.deepEqual(
    [total.wait_median_ms, total.wait_p95_ms].map((ms) => rounded(ms / HOUR_MS)),
    [1, 3],
  );
  t.like(series, [{ runs: 4, failures: 1 }, { runs: 1 }]);
  const counts = { runs: 5, failures: 1, lab_faults: 2 };
  t.like((await stats({ by: "pool", since_ms: 10 * HOUR_MS })).items, [{ id: pool, ...counts }]);
  t.like((await stats({ by: "key", since_ms: 10 * HOUR_MS })).items, [{ id: "k_gone", ...counts }]);
  t.like((await stats({ by: "action" })).items, [{ runs: 6 }, { id: "reserve", runs: 1 }]);
});

test("a confined key counts only its pools' tasks on its pools' devices", async (t) => {
  const [own, other] = await Promise.all([newPool(t), newPool(t)]);
  await Promise.all([
    own.store(3, [[0, 2, 1]]),
    own.store(3, [[0, 2, 1]], { tags: ["pool=*"], submitter: "k_anywhere" }),
    other.store(3, [[0, 2, 1]]),
    other.store(3, [[0, 2, 1]], { tags: [own.selector, other.selector], submitter: "k_both" }),
  ]);
  const key = await newRunner(t, server, { pools: [own.pool] });
  const expected = { device: own.host.ids, pool: [own.pool], action: [own.lab.action], key: ["k_gone"] };
  for (const [by, ids] of Object.entries(expected)) {
    const { items, total } = await key.call("fleet/stats", { by });
    t.deepEqual([items.map(({ id }) => id), total.runs], [ids, 1]);
  }
  const { items } = await key.call("devices/runs", { device_ids: [own.host.ids[0], other.host.ids[0]] });
  t.deepEqual(
    items.map(({ runs }) => runs.length),
    [1, 0],
  );
});

test("the command, a device's recent runs and the metrics agree on real runs", async (t) => {
  const { pool, selector, lab, host } = await newPool(t);
  for (const cause of [undefined, "action", "action", "lab"]) {
    await lab.submit({ selector: cause === "lab" ? `pool in (${pool},elsewhere)` : selector });
    await host.work(cause && { outcome: "failed", cause });
  }
  await lab.submit({ selector });
  await host.start();
  const { items } = await ask("devices/runs", { device_ids: host.ids, limit: 4 });
  t.deepEqual(
    items.map(({ runs }) => runs.map(({ result }) => result)),
    [["failed", "failed", "lab_fault", "running"], []],
  );

  const { stdout } = await server.cli("stats", "--by", "key", "--since", "1h", "--selector", selector);
  t.regex(stdout, /^KEY +NAME +RUNS +FAILURES +LAB FAULTS +UTILISATION +MEDIAN WAIT +P95 WAIT\n/);
  t.regex(stdout, /^k_\w+ +admin\S* +5 +2 \(40%\) +1 \(20%\) /m);

  const metrics = await until(async () => {
    const text = await (await http(server, "GET", "/metrics")).text();
    const found = [...text.matchAll(new RegExp(`^muster_(\\w+){pool="${pool}"} (.+)`, "gm"))];
    const values = Object.fromEntries(found.map(([, name, value]) => [name, Number(value)]));
    return values.runs_total === 5 && values.lab_faults_total > 0 && values;
  });
  t.like(metrics, { run_failures_total: 2, lab_faults_total: 1, queue_wait_seconds_count: 5, pool_devices: 2 });
  t.true(metrics.device_busy_seconds_total > 0);
});
