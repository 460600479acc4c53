import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import type { Bench, PeerResult, Scenario } from "../harness/bench.ts";
import { type Figure, warmMedianOf } from "../harness/meter.ts";
import { whole } from "../harness/table.ts";
import { times } from "../harness/times.js";
import { BOARDS } from "../load/host.ts";
import { startWorkerPool } from "../load/worker-pool.ts";
import { agendaLatency, agendaTunings, bullMq, mongoTasks } from "../peers/stores.ts";
import { DEVICES_PER_HOST } from "../sizes.ts";

const SELECTORS = 100;
/** Between samples of latency, so that each finds the system idle. */
const PAUSE_MS = 5;

/** Warmed up, so that every device has a claim waiting. */
export function sharedWorkerPool(bench: Bench) {
  return bench.shared("worker pool", async (scope) => {
    const workers = await startWorkerPool(bench, scope);
    await workers.run(bench.sizes.tasks / 4);
    return workers;
  });
}

async function measureTasks(bench: Bench, phase: string): Promise<Figure> {
  const { muster, run, checkResults } = await sharedWorkerPool(bench);
  const count = bench.sizes.tasks;
  const figure = await muster.measure(phase, { count }, () => run(count));
  await checkResults();
  return figure;
}

const withoutBacklog = (bench: Bench): Promise<Figure> => bench.shared("tasks", () => measureTasks(bench, "tasks"));

export const tasks: Scenario = async (bench) => {
  const figure = await withoutBacklog(bench);
  const agendas: PeerResult[] = [];
  for (const tuning of agendaTunings) agendas.push(await bench.peer(tuning));
  const [fastest, ...slower] = agendas.filter(Boolean).sort((one, other) => other.figure.value - one.figure.value);
  bench.report(
    `No-op tasks on ${whole(bench.sizes.workingHosts * DEVICES_PER_HOST)} devices`,
    figure,
    { with: fastest, atLeast: 5 },
    ...slower.map((peerResult) => ({ with: peerResult })),
    { with: await bench.peer(mongoTasks) },
    { with: await bench.peer(bullMq) },
  );
};

export async function measureStart(bench: Bench): Promise<Figure> {
  const { muster, run, checkResults } = await sharedWorkerPool(bench);
  async function timeStart(): Promise<number> {
    await sleep(PAUSE_MS);
    let startedAt: number;
    const sent = performance.now();
    await run(1, () => {
      startedAt = performance.now();
    });
    return startedAt - sent;
  }
  const figure = await muster.phase("latency", () => warmMedianOf(bench.sizes.latencySamples, timeStart));
  await checkResults();
  return figure;
}

export const latency: Scenario = async (bench) => {
  bench.report("Submit until an idle host may start, median", await measureStart(bench), {
    with: await bench.peer(agendaLatency(PAUSE_MS)),
  });
};

export const queue: Scenario = async (bench) => {
  const { backlog, requestsAtOnce } = bench.sizes;
  const small = { name: "Muster with none", figure: await withoutBacklog(bench) };
  const { muster, submit } = await sharedWorkerPool(bench);
  const submitUnservable = (index: number) => submit(BOARDS + (index % (SELECTORS - BOARDS)), index);
  const filling = await muster.measure("backlog", { count: backlog }, () =>
    times(backlog, requestsAtOnce, submitUnservable),
  );
  const behind = await measureTasks(bench, "tasks-behind-backlog");
  assert.equal(await muster.db.collection("tasks").countDocuments({ state: "queued" }), backlog);
  bench.report(`Submit ${whole(backlog)} tasks that nothing can serve`, filling);
  bench.report(`No-op tasks behind those, ${SELECTORS} selectors in all`, behind, { with: small, byCpu: true });
};
