import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { readdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { digestFile } from "../../../client/files/digest.ts";
import { connect } from "../../../client/index.ts";
import { tempDir } from "../../support/process.ts";
import { newLink } from "../../support/shaped-link.ts";
import type { Bench, Scenario, Target } from "../harness/bench.ts";
import { type Figure, timed } from "../harness/meter.ts";
import { startMuster } from "../harness/muster.ts";
import { lazy, type Scope } from "../harness/scope.ts";
import { type Builds, rootFileSystems, withInsertion, withOnePercentChanged } from "../load/images.ts";
import { startAgent } from "../load/real-agent.ts";
import { missingRsync, startRsync } from "../peers/rsync.ts";

const MIB = 2 ** 20;
const UNSHAPED = { roundTripMs: 0, bitsPerSecond: Infinity };
const OFFICE = { roundTripMs: 0, bitsPerSecond: 100e6 };

type Cost = { time: Figure; bytes: Figure };

/** A client and the real agent, each behind a link of its own. */
async function startLab(bench: Bench, scope: Scope) {
  const muster = await startMuster(bench, scope);
  const links = [newLink(), newLink()];
  for (const link of links) scope.defer(link.close);
  const urlOf = async (link) => `mqtts://127.0.0.1:${await link.listen({ host: "127.0.0.1", port: muster.port })}`;
  const client = await connect({ ...muster.admin.profile, urls: [await urlOf(links[0])] });
  scope.defer(() => client.close());
  const { devices } = await startAgent(scope, muster, 1, { url: await urlOf(links[1]) });
  const crossed = (): number => links.reduce((sum, { bytes }) => sum + bytes.up + bytes.down, 0);
  return {
    client,
    links,
    shape: (...shapes) => links.map((link, index) => Object.assign(link, shapes[index] ?? shapes[0])),
    async run(job, options?) {
      const task = await client.run({ device_id: devices[0].device_id, ...job }, options);
      assert.equal(task.state, "succeeded", task.attempts.at(-1)?.message);
      return task;
    },
    async costOf(work: () => Promise<unknown>): Promise<Cost> {
      await bench.mongod.checkpoint();
      // Muster waits for the disk, and so would wait for what rsync has left unwritten.
      execFileSync("sync");
      const before = crossed();
      const time = { value: await timed(work), unit: "ms" };
      return { time, bytes: { value: (crossed() - before) / 1000, unit: "kB" } };
    },
  };
}

async function compare(
  bench: Bench,
  work: string,
  own: Cost,
  rsync: () => Promise<Cost>,
  targets: { time?: Target; bytes?: Target } = {},
) {
  for (const kind of ["time", "bytes"] as const) {
    const run = async () => (await rsync())[kind];
    const peer = await bench.peer({ name: "Two hops of rsync -z", missing: missingRsync, run });
    bench.report(`${work}: ${kind}`, own[kind], { with: peer, ...targets[kind] });
  }
}

/** From the client's disk to an action's folder, with both hops at 100 Mbit/s. */
export const images: Scenario = async (bench, scope) => {
  const { fileBytes, transfers } = bench.sizes;
  const lab = await startLab(bench, scope);
  lab.shape(OFFICE);
  const sendByRsync = lazy(() => startRsync(scope, lab.links));

  async function sendBoth(name: string, change: string, builds: Builds, targets = {}): Promise<void> {
    for (const [index, folder] of builds.entries()) {
      const image = join(folder, "image");
      const own = await lab.costOf(() => lab.run({ action: "take", files: { image } }));
      const rsync = lazy(async () => {
        const send = await sendByRsync();
        let arrived = "";
        const cost = await lab.costOf(async () => (arrived = await send(folder)));
        assert.deepEqual(await digestFile(join(arrived, "image")), await digestFile(image));
        return cost;
      });
      await compare(
        bench,
        index === 0 ? `${name}, new` : `The same, ${change}`,
        own,
        rsync,
        index === 0 ? {} : targets,
      );
    }
  }

  const { halfZerosBytes, rootBytes } = transfers;
  await sendBoth(
    `An image of ${halfZerosBytes / 1e6} MB, half zeros`,
    "with 1 KB inserted",
    withInsertion(halfZerosBytes),
  );
  await sendBoth(`An ext4 root of ${rootBytes / MIB} MiB`, "rebuilt with a small change", rootFileSystems(rootBytes));
  const targets = { time: { atMost: 1 }, bytes: { atMost: 1.5 } };
  await sendBoth(
    `A random image of ${fileBytes / MIB} MiB`,
    "with 1% changed",
    withOnePercentChanged(fileBytes),
    targets,
  );
};

/** Outputs and logs at 300 ms and 1 Mbit/s. */
export const slowLinks: Scenario = async (bench, scope) => {
  const { slow, tinyOutputs, logBytes } = bench.sizes.transfers;
  const lab = await startLab(bench, scope);
  lab.shape(slow);
  const out = tempDir();
  const own = await lab.costOf(async () => {
    await lab.client.download(await lab.run({ action: "scatter", params: { count: tinyOutputs } }), out);
  });
  assert.equal(readdirSync(out).length, tinyOutputs);
  const rsync = lazy(async () => {
    const [folder, send] = [tempDir(), await startRsync(scope, lab.links)];
    for (let number = 1; number <= tinyOutputs; number++) writeFileSync(join(folder, `${number}`), `${number}\n`);
    return lab.costOf(() => send(folder));
  });
  await compare(bench, `A task with ${tinyOutputs} tiny outputs, both hops slow`, own, rsync);

  // Base64 of random bytes is about the least compressible text. The share counts the log's own bytes, from its first.
  for (const [hop, shapes] of [
    ["host to server", [UNSHAPED, slow]],
    ["server to follower", [slow, UNSHAPED]],
  ] as const) {
    lab.shape(...shapes);
    let [bytes, firstAt, lastAt] = [0, 0, 0];
    function onOutput({ data }): void {
      if (firstAt) bytes += data.length;
      firstAt ||= performance.now();
      lastAt = performance.now();
    }
    await lab.run({ action: "text", params: { bytes: logBytes } }, { onOutput });
    const share = (100 * 8000 * bytes) / Math.max(1, lastAt - firstAt) / slow.bitsPerSecond;
    bench.report(`A log's share of a slow link, ${hop}`, { value: share, unit: "%" }, { atLeast: 85 });
  }
};
