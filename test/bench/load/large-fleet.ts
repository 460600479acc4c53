import { newOrderedId } from "../../../control-plane/storage/ids.ts";
import type { Bench } from "../harness/bench.ts";
import { startMuster } from "../harness/muster.ts";
import type { Scope } from "../harness/scope.ts";
import { type Fleet, newFleet } from "./fleet.ts";
import { ACTION } from "./host.ts";

const COPIES_AT_ONCE = 5000;
const STUCK_LINES = 20;

/** Runs one real task, and stores copies of it that ran all over the fleet. */
async function addHistory({ muster, hosts }: Fleet, count: number): Promise<string> {
  const [{ caller, deviceIds }] = hosts;
  const { task_id } = await muster.admin.request("tasks/submit", { action: ACTION, device_id: deviceIds[0] });
  const { lease_id } = (await caller.request("claim", { device_id: deviceIds[0] })).assignment;
  await caller.request("renew", { task_id, lease_id });
  await caller.request("result", { task_id, lease_id, outcome: "succeeded" });
  const tasks = muster.db.collection("tasks");
  const real = await tasks.findOne({ _id: task_id });
  for (let made = 0; made < count; made += COPIES_AT_ONCE) {
    const copies = Array.from({ length: Math.min(COPIES_AT_ONCE, count - made) }, (_, index) => {
      const host = hosts[(made + index) % hosts.length];
      const device_id = host.deviceIds[index % host.deviceIds.length];
      const attempts = [{ ...real.attempts[0], host_id: host.id, device_id }];
      return { ...real, _id: newOrderedId("t"), device_id, attempts };
    });
    await tasks.insertMany(copies);
  }
  return task_id;
}

/** Connected hosts with their devices, a long history of tasks, and some tasks that nothing can serve. */
export async function startLargeFleet(bench: Bench, scope: Scope) {
  const { searched } = bench.sizes;
  const muster = await startMuster(bench, scope);
  const { admin } = muster;
  const fleet = newFleet(muster, bench.sizes, searched.hosts);
  await fleet.attach();
  const task_id = await addHistory(fleet, searched.finishedTasks);
  for (let line = 0; line < STUCK_LINES; line++) {
    await admin.request(
      "tasks/submit",
      line % 2 ? { action: ACTION, selector: `board=x${line}` } : { action: `x${line}`, selector: "" },
    );
  }
  return { muster, hosts: fleet.hosts, task_id };
}

export function sharedLargeFleet(bench: Bench) {
  return bench.shared("large fleet", (scope) => startLargeFleet(bench, scope));
}
