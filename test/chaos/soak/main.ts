// Usage: npm run soak -- [--minutes 30]
import { setTimeout as sleep } from "node:timers/promises";
import { parseArgs } from "node:util";
import { tally } from "../../support/raw-client.ts";
import { startReplicaSet } from "../../support/replica-set.ts";
import { startServer } from "../../support/server.ts";
import { churn } from "./churn.ts";
import { INSPECTED, memoryOf, slopeOf } from "./memory.ts";

const SAMPLES = 60;
/** Until then the compiler and the allocator are still growing into the load. */
const WARM_UP_SAMPLES = 20;
/** In MiB a minute. */
const STEEPEST = { heap: 0.1, rss: 1 };
/** Failed rounds for each task. A busy machine makes a few, and more would mean that the load was not applied. */
const MOST_FAILURES = 0.05;

const minutes = Number(parseArgs({ options: { minutes: { type: "string", default: "30" } } }).values.minutes);
if (!(minutes > 0)) throw new Error("--minutes must be a number above 0.");

const mongo = await startReplicaSet();
const first = await startServer({ mongoUri: mongo.uri, env: INSPECTED });
const servers = [first, await startServer({ sibling: first, env: INSPECTED })];

const stop = new AbortController();
const churning = churn(servers, stop.signal);
const began = performance.now();
const samples = [];
while (samples.length < SAMPLES) {
  await sleep(Math.max(0, began + ((samples.length + 1) * minutes * 60_000) / SAMPLES - performance.now()));
  const memory = await Promise.all(servers.map((server) => memoryOf(server.process)));
  const minute = (performance.now() - began) / 60_000;
  samples.push({ minute, memory });
  const figures = memory.map(({ heap, rss }) => `heap ${heap.toFixed(2)} MiB, rss ${rss.toFixed(1)} MiB`);
  console.log(`minute ${minute.toFixed(1)}: ${figures.join("; ")}`);
}
stop.abort();
const { done, failures } = await churning;
console.log({ done, failures: tally(failures) });

let passed = failures.length <= MOST_FAILURES * done.tasks;
if (!passed) console.log("FAIL Too much of the churn failed.");
for (const index of servers.keys()) {
  for (const [kind, steepest] of Object.entries(STEEPEST)) {
    const slope = slopeOf(samples.slice(WARM_UP_SAMPLES).map(({ minute, memory }) => [minute, memory[index][kind]]));
    const flat = slope <= steepest;
    passed &&= flat;
    console.log(
      `${flat ? "ok  " : "FAIL"} server ${index + 1} ${kind}: ${slope.toFixed(3)} MiB a minute (at most ${steepest})`,
    );
  }
}
process.exit(passed ? 0 : 1);
