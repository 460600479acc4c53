import assert from "node:assert/strict";
import { finished, freePort, spawnProgram, tempDir } from "../../support/process.ts";
import type { Scenario, Target } from "../harness/bench.ts";
import { medianMs, medianOf, timed } from "../harness/meter.ts";
import { type Muster, startMuster } from "../harness/muster.ts";
import { startProgram } from "../harness/programs.ts";
import { ACTION } from "../load/host.ts";
import { startAgent } from "../load/real-agent.ts";

const SHARED_BOARDS = 4;

export async function node(args: string[], env = {}): Promise<string> {
  const { code, stdout, stderr } = await finished(spawnProgram(process.execPath, args, { env }));
  assert.equal(code, 0, stderr);
  return stdout;
}

/** Runs a command to its end, which must be a success, and gives its output. */
export function command({ main, profilePath }: Muster, ...words: string[]): Promise<string> {
  return node([main, ...words], { MUSTER_PROFILE: profilePath });
}

/** Whole processes, against the real agent. */
export const cli: Scenario = async (bench, scope) => {
  const { listedBoards, commandRuns, processRuns, queuedJobs } = bench.sizes;
  const muster = await startMuster(bench, scope);
  const declare = (slot: number) => ({
    labels: { shelf: slot < SHARED_BOARDS ? "shared" : "other" },
    power: { run: { on: ["true"], off: ["true"], status: ["true"] } },
  });
  await startAgent(scope, muster, listedBoards, { declare });

  /** The first run fills the cache of compiled code. A bare Node takes turns with the rest, so both meet the same noise. */
  async function compare(title: string, work: () => Promise<unknown>, target: Target = {}): Promise<void> {
    await work();
    const [own, bare] = [[], []];
    while (own.length < commandRuns) {
      bare.push(await timed(() => node(["-e", "0"])));
      own.push(await timed(work));
    }
    bench.report(title, medianMs(own), { with: { name: "A bare Node", figure: medianMs(bare) }, ...target });
  }
  const run = (line: string) => () => command(muster, ...line.split(" "));
  const list = async () => assert.equal((await run("devices list")()).match(/^d_/gm).length, listedBoards);
  await compare(`\`muster devices list\` of ${listedBoards} boards`, list, { atMost: 2.2 });
  await compare("`muster reserve` around `true`", run("reserve shelf=other -- true"), { atMost: 2.5 });
  await compare("`muster run` of a no-op", run(`run ${ACTION} --on shelf=other`));
  await compare("`muster power status`", run("power status b0"));
  await compare("`muster console` until the board has spoken", run("console b1 --until ."));
  await compare("`muster status`", run("status"));

  const job = run(`reserve shelf=shared -- sleep ${queuedJobs.seconds}`);
  const floor = { value: (1000 * queuedJobs.seconds * queuedJobs.count) / SHARED_BOARDS, unit: "ms" };
  bench.report(
    `${queuedJobs.count} reservations of ${queuedJobs.seconds} s at once, on ${SHARED_BOARDS} boards`,
    { value: await timed(() => Promise.all(Array.from({ length: queuedJobs.count }, job))), unit: "ms" },
    { with: { name: "The floor", figure: floor }, atMost: 1.4 },
  );

  const flags = [`--data-dir=${tempDir()}`, `--port=${await freePort()}`, `--http-port=${await freePort()}`];
  async function timeUp(): Promise<number> {
    const up = startProgram(scope, process.execPath, [bench.main, "up", "--simulated", ...flags]);
    const ms = await timed(() => up.waitFor("is online as"));
    assert.equal(await up.stop(), 0, up.output());
    return ms;
  }
  await timeUp();
  bench.report("A warm `muster up`, until its host is online", await medianOf(processRuns, timeUp), { atMost: 3000 });
};
