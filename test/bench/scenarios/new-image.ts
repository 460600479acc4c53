import { randomBytes } from "node:crypto";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { tempDir } from "../../support/process.ts";
import type { Bench, Scenario } from "../harness/bench.ts";
import { type Figure, measure } from "../harness/meter.ts";
import { startMuster } from "../harness/muster.ts";
import type { Scope } from "../harness/scope.ts";
import { startAgent } from "../load/real-agent.ts";
import { earlierBuild } from "../peers/earlier-build.ts";
import { twoScpHops } from "../peers/scp.ts";
import { command } from "./cli.ts";

const IMAGES = 3;

async function send(bench: Bench, scope: Scope, images: string[]): Promise<Figure> {
  const muster = await startMuster(bench, scope);
  const { program, devices } = await startAgent(scope, muster, 1);
  const pids = { muster: muster.program.child.pid, mongod: bench.mongod.pid, agent: program.child.pid };
  const figures: Figure[] = [];
  for (const image of images) {
    const run = () => command(muster, "run", "take", "--device", devices[0].device_id, `--file=image=${image}`);
    const { value, cpu } = await muster.phase("new-image", () => measure(pids, { count: 1 }, run));
    figures.push({ value: 1000 / value, unit: "ms", cpu });
  }
  return figures.sort((one, other) => one.value - other.value)[(images.length - 1) / 2];
}

/** From `muster run` to an action's folder, where the link is no limit. */
export const newImage: Scenario = async (bench, scope) => {
  const { fileBytes } = bench.sizes;
  const images = Array.from({ length: IMAGES }, () => join(tempDir(), "image"));
  for (const image of images) writeFileSync(image, randomBytes(fileBytes), { flush: true });
  bench.report(
    `\`muster run\` with a new image of ${fileBytes / 2 ** 20} MiB, on loopback`,
    await send(bench, scope, images),
    { with: await bench.peer(twoScpHops(images)), atMost: 1 },
    { with: await bench.peer(earlierBuild((earlier, own) => send(earlier, own, images))), atMost: 1 },
  );
};
