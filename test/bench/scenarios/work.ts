import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { digestFile } from "../../../client/files/digest.ts";
import { MAIN, tempDir } from "../../support/process.ts";
import type { Scenario } from "../harness/bench.ts";
import { measure, medianOf, timed, warmMedianOf } from "../harness/meter.ts";
import { startMuster } from "../harness/muster.ts";
import { startProgram } from "../harness/programs.ts";
import { times } from "../harness/times.js";
import { ACTION } from "../load/host.ts";
import { startAgent } from "../load/real-agent.ts";
import { command } from "./cli.ts";
import { measureStart } from "./tasks.ts";

const MIB = 2 ** 20;

/** Work on the real agent, by the library and by the command. */
export const work: Scenario = async (bench, scope) => {
  const { report } = bench;
  const { agentTasks, processRuns, busyAgent } = bench.sizes;
  const muster = await startMuster(bench, scope);
  const { admin } = muster;
  let agent: Awaited<ReturnType<typeof startAgent>>;
  const joinMs = await timed(async () => (agent = await startAgent(scope, muster, busyAgent.devices)));
  report(`A new agent starts, joins and has ${busyAgent.devices} devices online`, { value: joinMs, unit: "ms" });
  const [{ device_id }] = agent.devices;
  const pids = { muster: muster.program.child.pid, mongod: bench.mongod.pid, agent: agent.program.child.pid };
  const timeCommand = (...words: string[]) => medianOf(processRuns, () => timed(() => command(muster, ...words)));

  const byLibrary = await muster.phase("agent-tasks", () =>
    warmMedianOf(agentTasks, () => timed(() => admin.run({ action: ACTION, device_id }))),
  );
  report("A no-op task on it, by the library, median", byLibrary, {
    with: { name: "Submit until an idle host may start", figure: await measureStart(bench) },
    atMost: 4,
  });
  report("`muster run --all` on every device", await timeCommand("run", ACTION, "--all", "--on", "pool=default"));
  const many = await measure(pids, { count: busyAgent.tasks }, () =>
    times(busyAgent.tasks, 2 * busyAgent.devices, () => admin.run({ action: ACTION, selector: "" })),
  );
  report("No-op tasks on all its devices, by the library", many);
  assert.equal(
    await muster.db.collection("tasks").countDocuments({ state: "succeeded", "attempts.exit_code": 0 }),
    2 * agentTasks + processRuns * busyAgent.devices + busyAgent.tasks,
    "some tasks are not stored as a success",
  );

  const folder = tempDir();
  const print = ["run", "print", "--device", device_id, `--param=bytes=${busyAgent.outputBytes}`];
  const printed = await measure(pids, { count: busyAgent.outputBytes / MIB, unit: "MiB/s" }, async () => {
    const args = [MAIN, ...print, "--profile", muster.profilePath];
    const run = startProgram(scope, "sh", [
      "-c",
      'exec "$@" > "$0"',
      join(folder, "output"),
      process.execPath,
      ...args,
    ]);
    assert.equal(await run.exited, 0, run.output());
  });
  assert.equal(statSync(join(folder, "output")).size, busyAgent.outputBytes);
  report(`\`muster run\` of an action that prints ${busyAgent.outputBytes / MIB} MiB`, printed);

  const [image, results] = [join(folder, "image"), join(folder, "results")];
  writeFileSync(image, randomBytes(busyAgent.fileBytes), { flush: true });
  const copied = await measure(pids, { count: busyAgent.fileBytes / MIB, unit: "MiB/s" }, () =>
    command(muster, "run", "copy", "--device", device_id, `--file=image=${image}`, `--out=${results}`),
  );
  assert.deepEqual(await digestFile(join(results, "image")), await digestFile(image));
  report(`\`muster run\` with ${busyAgent.fileBytes / MIB} MiB to the host and back, in four transfers`, copied);
};
