// Usage: npm run chaos -- [--seed N] [--hosts 400] [--rounds 4] [--longest-seconds 15]
import { randomInt } from "node:crypto";
import { mkdtempSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { parseArgs } from "node:util";
import { breachesIn } from "./checker.ts";
import { startRig } from "./rig.ts";
import { countsOf, runChaos } from "./run.ts";

const BREACHES_SHOWN = 40;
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
for (const breach of breaches.slice(0, BREACHES_SHOWN)) console.log(`FAIL ${breach}`);
if (breaches.length > 0) {
  const folder = mkdtempSync(join(tmpdir(), "muster-chaos-"));
  writeFileSync(join(folder, "evidence.json"), JSON.stringify(run));
  for (const { name, server } of rig.nodes) writeFileSync(join(folder, `${name}.log`), server.process.output());
  for (const { name, output } of rig.groups) writeFileSync(join(folder, `${name}.log`), output());
  console.log(`The histories and logs are in ${folder}.`);
}
await rig.stop();
report(`seed ${seed}: ${breaches.length} breaches`);
process.exit(breaches.length > 0 ? 1 : 0);
