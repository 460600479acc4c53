import assert from "node:assert/strict";
import { freePort, MAIN, runMuster, tempDir } from "../../support/process.ts";
import type { Scenario } from "../harness/bench.ts";
import { medianOf, timed } from "../harness/meter.ts";
import { type Muster, startMuster } from "../harness/muster.ts";
import { startProgram } from "../harness/programs.ts";
import { newFleet } from "../load/fleet.ts";

/** Runs a command to its end, which must be a success, and gives its output. */
export async function command({ profilePath }: Muster, ...words: string[]): Promise<string> {
  const { code, stdout, stderr } = await runMuster(words, { env: { MUSTER_PROFILE: profilePath } });
  assert.equal(code, 0, stderr);
  return stdout;
}

export const cli: Scenario = async (bench, scope) => {
  const { listedHosts, processRuns } = bench.sizes;
  const muster = await startMuster(bench, scope);
  const fleet = newFleet(muster, bench.sizes, listedHosts);
  await fleet.connect();
  async function list(): Promise<void> {
    const listed = await command(muster, "hosts", "list");
    assert.equal(listed.match(/\bhost-\d+/g)?.length, listedHosts, listed);
  }
  const listing = await medianOf(processRuns, () => timed(list));
  bench.report(`\`muster hosts list\` of ${listedHosts} hosts, whole process`, listing, { atMost: 400 });

  const flags = [`--data-dir=${tempDir()}`, `--port=${await freePort()}`, `--http-port=${await freePort()}`];
  async function timeUp(): Promise<number> {
    const up = startProgram(scope, process.execPath, [MAIN, "up", "--simulated", ...flags]);
    const ms = await timed(() => up.waitFor("is online as"));
    assert.equal(await up.stop(), 0, up.output());
    return ms;
  }
  await timeUp();
  bench.report("A warm `muster up`, until its host is online", await medianOf(processRuns, timeUp), { atMost: 3000 });
};
