import test from "ava";
import { finished, spawnScript } from "../support/process.ts";

function startScript(script) {
  return spawnScript(`(await source("cli/standard-streams.ts")).replaceStandardStreams();${script}`);
}

test("a log that nobody reads holds up nothing, keeps its start, and counts the lines that it drops", async (t) => {
  const program = startScript(`
    const log = (await source("cli/logger.ts")).createLogger();
    for (let index = 0; index < 10000; index++) log.info({ index }, "x".repeat(1000));
    console.log("carried on");
  `);
  program.child.stderr.pause();
  await program.waitFor("carried on");
  program.child.stderr.resume();
  await program.exited;
  const kept = program.stderr().trim().split("\n").map(JSON.parse);
  const { lines: dropped } = kept.pop();
  t.true(kept.every(({ index }, place) => index === place));
  t.true(dropped > 5000);
  t.is(kept.length + dropped, 10_000);
});

test("what was printed just before a sudden exit is still written", async (t) => {
  const script = `for (const word of ["one", "two", "three"]) console.error(word); process.exit(125);`;
  const { code, stderr } = await finished(startScript(script));
  t.is(code, 125);
  t.deepEqual(stderr.trim().split("\n").sort(), ["one", "three", "two"]);
});
