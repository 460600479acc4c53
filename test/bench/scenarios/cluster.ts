import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { until } from "../../support/process.ts";
import type { Bench, Scenario } from "../harness/bench.ts";
import { type Figure, measure } from "../harness/meter.ts";
import { startReplicated } from "../harness/mongod.ts";
import { type Muster, startMuster } from "../harness/muster.ts";
import { type Scope, scoped } from "../harness/scope.ts";
import { times } from "../harness/times.js";
import { newFleet } from "../load/fleet.ts";
import { startWorkerPool } from "../load/worker-pool.ts";
import { DEVICES_PER_HOST } from "../sizes.ts";

const LIMIT_MS = 140_000;
const SERVERS = 4;
const IDLE_ROUNDS = 3;
const STEADY_PER_SECOND = 40;

const replicated = async (bench: Bench): Promise<Bench> => ({
  ...bench,
  mongod: await bench.shared("replica set", startReplicated),
});

async function startServers(bench: Bench, scope: Scope, count: number): Promise<Muster[]> {
  const servers = [await startMuster(bench, scope)];
  while (servers.length < count) servers.push(await startMuster(bench, scope, { sibling: servers[0] }));
  return servers;
}

/** After a run that does not count, since each server compiles its own code. The last server is profiled. */
async function measureWarm(name: string, bench: Bench, servers: Muster[], count: number, work: () => Promise<unknown>) {
  await work();
  const pids = Object.fromEntries(servers.map(({ program }, index) => [`server ${index + 1}`, program.child.pid]));
  const measured = () => measure({ ...pids, mongod: bench.mongod.pid }, { count }, work);
  return servers.at(-1).phase(`${name}-on-${servers.length}`, measured);
}

/** What a replica set, a second server and a subscriber each add to the cost of a task. */
export const cluster: Scenario = async (standalone, scope) => {
  const bench = await replicated(standalone);
  const count = bench.sizes.tasks;
  const { muster, run, checkResults } = await startWorkerPool(bench, scope);
  // In turns, since a machine's speed drifts by more than the target allows.
  const rounds: { alone: Figure; idle: Figure }[] = [];
  while (rounds.length < IDLE_ROUNDS) {
    const alone = await measureWarm("alone", bench, [muster], count, () => run(count));
    const idle = await scoped(LIMIT_MS, async (round) => {
      const other = await startMuster(bench, round, { sibling: muster });
      return measureWarm("idle", bench, [muster, other], count, () => run(count));
    });
    rounds.push({ alone, idle });
  }
  const share = ({ alone, idle }): number => idle.value / alone.value;
  const { alone, idle } = rounds.sort((a, b) => share(a) - share(b))[Math.floor(IDLE_ROUNDS / 2)];
  const beside = { name: "One server", figure: alone };
  bench.report("No-op tasks on a replica set of one member", alone);
  bench.report("The same beside a second server, which is idle", idle, { with: beside, atLeast: 0.9 });
  const other = await startMuster(bench, scope, { sibling: muster });
  async function watched(): Promise<void> {
    const ran = new Set<string>();
    const ended = new Set<string>();
    let running: Promise<void> | undefined;
    for await (const event of other.admin.watch(["tasks"])) {
      if (event.kind === "synced") running ??= run(count, (_, { task_id }) => ran.add(task_id));
      else if (event.entity.state === "succeeded" && ran.has(event.entity.task_id)) ended.add(event.entity.task_id);
      if (ended.size === count) break;
    }
    await running;
  }
  const watching = await measureWarm("watched", bench, [muster, other], count, watched);
  bench.report("The same with the library watching every task there", watching, { with: beside });
  await checkResults();
};

async function costOfTasks(bench: Bench, scope: Scope, servers: Muster[]): Promise<Record<string, Figure>> {
  const count = bench.sizes.tasks;
  const { run, checkResults } = await startWorkerPool(bench, scope, servers);
  const figure = await measureWarm("tasks", bench, servers, count, () => run(count));
  const { steadyTasks } = bench.sizes;
  const steady = await measureWarm("steady-tasks", bench, servers, steadyTasks, () =>
    times(steadyTasks, 1, () => Promise.all([run(1), sleep(1000 / STEADY_PER_SECOND)])),
  );
  await checkResults();
  return { "No-op tasks": figure, [`No-op tasks with no queue, ${STEADY_PER_SECOND} a second`]: steady };
}

async function costOfHosts(bench: Bench, _scope: Scope, servers: Muster[]): Promise<Record<string, Figure>> {
  const { spreadHosts, connectingAtOnce, requestsAtOnce } = bench.sizes;
  const { hosts, attach, checkOnline } = newFleet(servers[0], bench.sizes, spreadHosts);
  const { db } = servers[0];
  await attach();
  let round = 0;
  async function reconnect(): Promise<void> {
    round++;
    for (const host of hosts) host.caller.wire.close();
    const online = (name: string) => db.collection(name).findOne({ "state.presence": "online" });
    await until(async () => !(await online("hosts")) && !(await online("devices")));
    await times(hosts.length, connectingAtOnce, async (index) => {
      await hosts[index].connect(servers[(index + round) % servers.length].port);
      await hosts[index].heartbeat();
    });
  }
  const report = (status: string) =>
    times(hosts.length, requestsAtOnce / DEVICES_PER_HOST, (index) => hosts[index].heartbeat(status));
  const reconnecting = await measureWarm("reconnect", bench, servers, hosts.length, reconnect);
  await checkOnline();
  const changing = await measureWarm("devices", bench, servers, 2 * hosts.length * DEVICES_PER_HOST, async () => {
    await report("fault");
    await report("ready");
  });
  assert.equal(await db.collection("devices").countDocuments({ "history.to": { $ne: "faulty" } }), 0);
  await checkOnline();
  return { "Hosts drop and reconnect": reconnecting, "Devices change state": changing };
}

/** The same hosts and work on one server, and spread over several. */
export const spread: Scenario = async (standalone) => {
  const bench = await replicated(standalone);
  for (const costsOf of [costOfTasks, costOfHosts]) {
    const on = (count: number) =>
      scoped(LIMIT_MS, async (scope) => costsOf(bench, scope, await startServers(bench, scope, count)));
    const alone = await on(1);
    for (const [work, figure] of Object.entries(await on(SERVERS))) {
      const beside = { with: { name: "One server", figure: alone[work] }, byCpu: true, atMost: 1.3 };
      bench.report(`${work}, over ${SERVERS} servers`, figure, beside);
    }
  }
};
