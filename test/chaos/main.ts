// Usage: npm run chaos -- [--seed N] [--hosts 400] [--rounds 4] [--longest-seconds 15]
import { randomInt } from "node:crypto";
import { mkdtempSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { parseArgs } from "node:util";
import { tally } from "../support/raw-client.ts";
import { kindOf, violationsIn } from "./checker.ts";
import { countsOf, runChaos } from "./run.ts";
import { startTestbed } from "./testbed.ts";

const SHOWN_OF_A_KIND = 5;
const defaults = { seed: randomInt(1, 1_000_000), hosts: 400, rounds: 4, "longest-seconds": 15 };
const options = Object.fromEntries(
  Object.entries(defaults).map(([name, value]) => [name, { type: "string", default: `${value}` }]),
);
const flags = parseArgs({ options }).values;
const [seed, hosts, rounds, longestSeconds] = Object.keys(defaults).map((name) => {
  if (!/^[1-9]\d*$/.test(flags[name])) throw new Error(`--${name} must be a whole number above 0.`);
  return Number(flags[name]);
});

const report = (line: string) => console.log(`${process.uptime().toFixed(1).padStart(6)} s  ${line}`);
report(`seed ${seed}`);
const testbed = await startTestbed(seed);
const run = await runChaos(testbed, { hosts, rounds, longestMs: longestSeconds * 1000 }, report);
const violations = [...(run.stuck ? [run.stuck] : []), ...violationsIn(run)];
console.log(countsOf(run, testbed));
for (const [kind, count] of Object.entries(tally(violations.map(kindOf)))) {
  const shown = violations.filter((violation) => kindOf(violation) === kind).slice(0, SHOWN_OF_A_KIND);
  for (const violation of shown) console.log(`FAIL ${violation}`);
  if (count > shown.length) console.log(`FAIL ${kind}: ${count - shown.length} more`);
}
if (violations.length > 0) {
  const folder = mkdtempSync(join(tmpdir(), "muster-chaos-"));
  writeFileSync(join(folder, "evidence.json"), JSON.stringify(run));
  for (const { name, server } of testbed.nodes) writeFileSync(join(folder, `${name}.log`), server.process.output());
  for (const { name, output } of testbed.allGroups) writeFileSync(join(folder, `${name}.log`), output());
  console.log(`The histories and logs are in ${folder}.`);
}
await testbed.stop();
report(`seed ${seed}: ${violations.length} violations`);
process.exit(violations.length > 0 ? 1 : 0);
