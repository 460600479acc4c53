import type { Scenario } from "../harness/bench.ts";
import { measure } from "../harness/meter.ts";
import { startReplicated } from "../harness/mongod.ts";
import { startMuster } from "../harness/muster.ts";
import { startWorkerPool } from "../load/worker-pool.ts";

/** What a replica set, a second server and a subscriber each add to the cost of a task. */
export const cluster: Scenario = async (standalone, scope) => {
  const bench = { ...standalone, mongod: await startReplicated(scope) };
  const count = bench.sizes.tasks;
  const { muster, run, checkResults } = await startWorkerPool(bench, scope);
  const pids = { muster: muster.program.child.pid, mongod: bench.mongod.pid };
  async function time(title: string, work = () => run(count)): Promise<void> {
    await run(count / 4);
    await bench.mongod.checkpoint();
    bench.report(title, await measure(pids, { count }, work));
    await checkResults();
  }

  await time("No-op tasks on a replica set of one member");
  const other = await startMuster(bench, scope, { sibling: muster });
  Object.assign(pids, { other: other.program.child.pid });
  await time("The same beside a second server, which is idle");
  await time("The same with the library watching every task there", async () => {
    const ran = new Set<string>();
    const ended = new Set<string>();
    let running: Promise<void> | undefined;
    for await (const event of other.admin.watch(["tasks"])) {
      if (event.kind === "synced") running ??= run(count, (_, { task_id }) => ran.add(task_id));
      else if (event.entity.state === "succeeded" && ran.has(event.entity.task_id)) ended.add(event.entity.task_id);
      if (ended.size === count) break;
    }
    await running;
  });
};
