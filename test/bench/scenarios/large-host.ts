import assert from "node:assert/strict";
import type { Bench, Scenario } from "../harness/bench.ts";
import { type Figure, measure } from "../harness/meter.ts";
import { startMuster } from "../harness/muster.ts";
import { scoped } from "../harness/scope.ts";
import { times } from "../harness/times.js";
import { ACTION } from "../load/host.ts";
import { startAgent } from "../load/real-agent.ts";

const LIMIT_MS = 120_000;

function costOfTask(bench: Bench, boards: number, usb: boolean): Promise<Figure> {
  return scoped(LIMIT_MS, async (scope) => {
    const muster = await startMuster(bench, scope);
    const { program, devices } = await startAgent(scope, muster, boards, { usb });
    const count = bench.sizes.largeHost.tasks;
    const run = () =>
      times(count, 1, async (index) => {
        const task = await muster.admin.run({ action: ACTION, device_id: devices[index % boards].device_id });
        assert.equal(task.state, "succeeded", task.attempts.at(-1)?.message);
      });
    await run();
    return measure({ agent: program.child.pid }, { count }, run);
  });
}

/** The agent's CPU time for a task, as its host has more devices. */
export const largeHost: Scenario = async (bench) => {
  const [few, ...more] = bench.sizes.largeHost.devices;
  for (const usb of [false, true]) {
    const title = (count: number) => `No-op tasks in turn, on a host with ${count} ${usb ? "USB" : "simulated"} boards`;
    const figure = await costOfTask(bench, few, usb);
    bench.report(title(few), figure);
    for (const count of more) {
      const beside = { with: { name: `With ${few}`, figure }, byCpu: true, atMost: 1.5 };
      bench.report(title(count), await costOfTask(bench, count, usb), beside);
    }
  }
};
