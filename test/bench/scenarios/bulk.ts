import assert from "node:assert/strict";
import { join } from "node:path";
import { runMuster, tempDir } from "../../support/process.ts";
import type { Scenario } from "../harness/bench.ts";
import { medianOf, timed } from "../harness/meter.ts";
import { whole } from "../harness/table.ts";
import { sharedLargeFleet } from "../load/large-fleet.ts";
import { DEVICES_PER_HOST } from "../sizes.ts";
import { command } from "./cli.ts";

async function count<Item>(items: AsyncIterable<Item>, isLast = (_item: Item) => false): Promise<number> {
  let seen = 0;
  for await (const item of items) {
    if (isLast(item)) break;
    seen++;
  }
  return seen;
}

async function succeed(...words: string[]): Promise<void> {
  const { code, stderr } = await runMuster(words);
  assert.equal(code, 0, stderr);
}

/** Whatever reads or changes much of a large fleet at once. Commands are timed as whole processes. */
export const bulk: Scenario = async (bench, scope) => {
  const { muster, hosts } = await sharedLargeFleet(bench);
  const { admin, db } = muster;
  const { tokens, processRuns } = bench.sizes;
  const devices = hosts.length * DEVICES_PER_HOST;
  async function time(title: string, work: () => Promise<unknown>, runs = Math.min(processRuns, 3)): Promise<void> {
    const phase = title.replace(/\W+/g, "-").replace(/^-|-$/g, "");
    bench.report(title, await muster.phase(phase, () => medianOf(runs, () => timed(work))));
  }

  await time("The library lists every device", async () =>
    assert.equal(await count(admin.list("devices/list")), devices),
  );
  await time("The library watches hosts and devices, until `synced`", async () => {
    const seen = await count(admin.watch(["hosts", "devices"]), ({ kind }) => kind === "synced");
    assert.equal(seen, hosts.length + devices);
  });
  await time("`muster status`", () => command(muster, "status"));
  await time("`muster inspect HOST`", () => command(muster, "inspect", hosts[0].id));
  await time("`muster tasks list`", async () => assert.match(await command(muster, "tasks", "list"), /^t_/m));
  for (const [noun, rows] of Object.entries({ hosts: hosts.length, devices })) {
    await time(`\`muster ${noun} list\``, async () => {
      assert.equal((await command(muster, noun, "list")).match(/^[hd]_/gm).length, rows);
    });
  }
  await time("`muster devices list --json`", async () => {
    assert.equal((await command(muster, "devices", "list", "--json")).match(/"device_id"/g).length, devices);
  });

  const label = () => command(muster, "hosts", "label", "--selector=site=lab", "--yes", "checked=yes");
  await time("`muster hosts label` of every host, which its devices inherit", label, 1);
  assert.equal(await db.collection("devices").countDocuments({ tags: "checked=yes" }), devices);
  const tokensBefore = await db.collection("tokens").countDocuments();
  await time(
    `\`muster token create\` of ${whole(tokens)}`,
    () => command(muster, "token", "create", `--count=${tokens}`),
    1,
  );
  assert.equal(await db.collection("tokens").countDocuments(), tokensBefore + tokens);

  const file = join(tempDir(), "fleet.backup");
  const copy = bench.mongod.newDatabase(scope);
  await time(
    "`muster backup`",
    () => succeed("backup", file, `--data-dir=${muster.dataDir}`, `--mongodb-uri=${muster.uri}`),
    1,
  );
  await time(
    "`muster restore`",
    () => succeed("restore", file, `--data-dir=${tempDir()}`, `--mongodb-uri=${copy.uri}`),
    1,
  );
  for (const name of ["hosts", "devices", "tasks"]) {
    const ofEntities = (from) => from.collection(name).countDocuments({ state: { $exists: true } });
    assert.equal(await ofEntities(copy.db), await ofEntities(db));
  }
};
