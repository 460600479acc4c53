import assert from "node:assert/strict";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { finished, freePort, spawnProgram, tempDir } from "../../support/process.ts";
import type { Comparison, Scenario, Target } from "../harness/bench.ts";
import { type Figure, medianMs, medianOf, timed } from "../harness/meter.ts";
import { type Muster, startMuster } from "../harness/muster.ts";
import { startProgram } from "../harness/programs.ts";
import { ACTION } from "../load/host.ts";
import { startAgent } from "../load/real-agent.ts";
import { type Lab, labgrid } from "../peers/labgrid.ts";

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

/** Times what the pytest plugin waits for before the first test: `muster session`, until it has a board and its console. */
async function timeSession({ main, profilePath }: Muster, target: string): Promise<number> {
  const start = performance.now();
  const options = { env: { MUSTER_PROFILE: profilePath }, stdio: "pipe" };
  const session = spawnProgram(process.execPath, [main, "session", target], options);
  const lines = createInterface({ input: session.child.stdout });
  const [line] = await Promise.race([once(lines, "line"), once(lines, "close")]);
  const ms = performance.now() - start;
  session.child.stdin.end(`${JSON.stringify({ id: 1, do: "end", exit_code: 0 })}\n`);
  assert.equal(await session.exited, 0, session.output());
  assert.equal(JSON.parse(line).result.devices.length, 1);
  return ms;
}

/** Whole processes, against the real agent. */
export const cli: Scenario = async (bench, scope) => {
  const { listedBoards, commandRuns, processRuns, queuedJobs } = bench.sizes;
  const muster = await startMuster(bench, scope);
  const labels = Array.from({ length: listedBoards }, (_, slot) => ({
    shelf: slot < SHARED_BOARDS ? "shared" : "other",
  }));
  const declare = (slot: number) => ({
    labels: labels[slot],
    power: { run: { on: ["true"], off: ["true"], status: ["true"] } },
  });
  await startAgent(scope, muster, listedBoards, { declare });

  /** The first run fills the cache of compiled code. A bare Node takes turns with the rest, so both meet the same noise. */
  async function compare(title: string, sample: () => Promise<number>, target: Target = {}, ...others: Comparison[]) {
    await sample();
    const [own, bare] = [[], []];
    while (own.length < commandRuns) {
      bare.push(await timed(() => node(["-e", "0"])));
      own.push(await sample());
    }
    bench.report(title, medianMs(own), { with: { name: "A bare Node", figure: medianMs(bare) }, ...target }, ...others);
  }
  const inLabgrid = async (time: (lab: Lab) => Promise<Figure>) => ({ with: await bench.peer(labgrid(labels, time)) });
  const median = (work: () => Promise<unknown>) => medianOf(processRuns, () => timed(work));
  const run = (line: string) => command(muster, ...line.split(" "));
  const timeRun = (line: string) => () => timed(() => run(line));

  const list = async () => assert.equal((await run("devices list")).match(/^d_/gm).length, listedBoards);
  await compare(
    `\`muster devices list\` of ${listedBoards} boards`,
    () => timed(list),
    { atMost: 2.2 },
    await inLabgrid((lab) => median(async () => assert.equal((await lab.list()).length, listedBoards))),
  );
  await compare(
    "`muster reserve` around `true`",
    timeRun("reserve shelf=other -- true"),
    { atMost: 2.5 },
    await inLabgrid((lab) => median(() => lab.reserve("shelf=other", "true"))),
  );
  await compare("`muster run` of a no-op", timeRun(`run ${ACTION} --on shelf=other`));
  await compare("`muster power status`", timeRun("power status b0"));
  await compare("`muster console` until the board has spoken", timeRun("console b1 --until ."));
  await compare("`muster status`", timeRun("status"));
  await compare("A pytest session's start, until it has a board", () => timeSession(muster, "shelf=other"));

  const { count, seconds } = queuedJobs;
  const atOnce = async (job: () => Promise<unknown>): Promise<Figure> => ({
    value: await timed(() => Promise.all(Array.from({ length: count }, job))),
    unit: "ms",
  });
  const floor = { value: (1000 * seconds * count) / SHARED_BOARDS, unit: "ms" };
  bench.report(
    `${count} reservations of ${seconds} s at once, on ${SHARED_BOARDS} boards`,
    await atOnce(() => run(`reserve shelf=shared -- sleep ${seconds}`)),
    { with: { name: "The floor", figure: floor }, atMost: 1.4 },
    await inLabgrid((lab) => atOnce(() => lab.reserve("shelf=shared", "sleep", `${seconds}`))),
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
