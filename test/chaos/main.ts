// Usage: npm run chaos -- [--seed N] [--hosts 400] [--rounds 4] [--longest-seconds 15]
import { randomInt } from "node:crypto";
import { mkdtempSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { parseArgs } from "node:util";
import { tally } from "../support/raw-client.ts";
import { breachesIn, kindOf } from "./checker.ts";
import { startRig } from "./rig.ts";
import { countsOf, runChaos } from "./run.ts";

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
const rig = await startRig(seed);
const run = await runChaos(rig, { hosts, rounds, longestMs: longestSeconds * 1000 }, report);
const breaches = [...(run.stuck ? [run.stuck] : []), ...breachesIn(run)];
console.log(countsOf(run, rig));
for (const [kind, count] of Object.entries(tally(breaches.map(kindOf)))) {
  const shown = breaches.filter((breach) => kindOf(breach) === kind).slice(0, SHOWN_OF_A_KIND);
  for (const breach of shown) console.log(`FAIL ${breach}`);
  if (count > shown.length) console.log(`FAIL ${kind}: ${count - shown.length} more`);
}
if (breaches.length > 0) {
  const folder = mkdtempSync(join(tmpdir(), "muster-chaos-"));
  writeFileSync(join(folder, "evidence.json"), JSON.stringify(run));
  for (const { name, server } of rig.nodes) writeFileSync(join(folder, `${name}.log`), server.process.output());
  for (const { name, output } of [...rig.groups, rig.spareGroup]) writeFileSync(join(folder, `${name}.log`), output());
  console.log(`The histories and logs are in ${folder}.`);
}
await rig.stop();
report(`seed ${seed}: ${breaches.length} breaches`);
process.exit(breaches.length > 0 ? 1 : 0);
