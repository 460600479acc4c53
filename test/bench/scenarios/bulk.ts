import assert from "node:assert/strict";
import { join } from "node:path";
import { tempDir } from "../../support/process.ts";
import type { Bench, Scenario, Target } from "../harness/bench.ts";
import { type Figure, medianOf, timed } from "../harness/meter.ts";
import type { Muster } from "../harness/muster.ts";
import { type Scope, scoped } from "../harness/scope.ts";
import { whole } from "../harness/table.ts";
import { sharedLargeFleet, startLargeFleet } from "../load/large-fleet.ts";
import { earlierBuild } from "../peers/earlier-build.ts";
import { DEVICES_PER_HOST } from "../sizes.ts";
import { command, node } from "./cli.ts";

const BACKUP = "`muster backup`";
const LIMIT_MS = 240_000;

async function count<Item>(items: AsyncIterable<Item>, isLast = (_item: Item) => false): Promise<number> {
  let seen = 0;
  for await (const item of items) {
    if (isLast(item)) break;
    seen++;
  }
  return seen;
}

/** Gives a way to time work on a server. Commands are timed as whole processes. */
function timerFor(bench: Bench, muster: Muster) {
  return (title: string, work: () => Promise<unknown>, runs = Math.min(bench.sizes.processRuns, 3)): Promise<Figure> =>
    muster.phase(title.replace(/\W+/g, "-").replace(/^-|-$/g, ""), () => medianOf(runs, () => timed(work)));
}

async function timeLongCommands(bench: Bench, scope: Scope): Promise<Map<string, Figure>> {
  const { muster, hosts } = await startLargeFleet(bench, scope);
  const { db, main } = muster;
  const devices = hosts.length * DEVICES_PER_HOST;
  const timer = timerFor(bench, muster);
  const figures = new Map<string, Figure>();
  const time = async (title: string, work: () => Promise<unknown>, runs?: number) =>
    figures.set(title, await timer(title, work, runs));

  await time("`muster devices list`", async () => {
    assert.equal((await command(muster, "devices", "list")).match(/^d_/gm).length, devices);
  });
  const label = () => command(muster, "hosts", "label", "--selector=site=lab", "--yes", "checked=yes");
  await time("`muster hosts label` of every host, which its devices inherit", label, 1);
  assert.equal(await db.collection("devices").countDocuments({ tags: "checked=yes" }), devices);

  const [file, copy] = [join(tempDir(), "fleet.backup"), bench.mongod.newDatabase(scope)];
  await time(
    BACKUP,
    () => node([main, "backup", file, `--data-dir=${muster.dataDir}`, `--mongodb-uri=${muster.uri}`]),
    1,
  );
  await time(
    "`muster restore`",
    () => node([main, "restore", file, `--data-dir=${tempDir()}`, `--mongodb-uri=${copy.uri}`]),
    1,
  );
  for (const name of ["hosts", "devices", "tasks"]) {
    const ofEntities = (from) => from.collection(name).countDocuments({ state: { $exists: true } });
    assert.equal(await ofEntities(copy.db), await ofEntities(db));
  }
  return figures;
}

/** Whatever reads or changes much of a large fleet at once. */
export const bulk: Scenario = async (bench) => {
  const { muster, hosts } = await sharedLargeFleet(bench);
  const { admin, db } = muster;
  const { tokens, searched } = bench.sizes;
  const devices = hosts.length * DEVICES_PER_HOST;
  const timer = timerFor(bench, muster);
  const time = async (title: string, work: () => Promise<unknown>, ...targets: Target[]) =>
    bench.report(title, await timer(title, work), ...targets);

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
  await time("`muster hosts list`", async () => {
    assert.equal((await command(muster, "hosts", "list")).match(/^h_/gm).length, hosts.length);
  });
  await time("`muster devices list --json`", async () => {
    assert.equal((await command(muster, "devices", "list", "--json")).match(/"device_id"/g).length, devices);
  });
  for (const by of ["action", "device"]) {
    async function stats(): Promise<void> {
      const { total } = JSON.parse(await command(muster, "stats", "--by", by, "--json"));
      assert.ok(total.runs >= searched.finishedTasks);
    }
    await time(`\`muster stats --by ${by}\``, stats, { atMost: 1000 });
  }

  const tokensBefore = await db.collection("tokens").countDocuments();
  const title = `\`muster token create\` of ${whole(tokens)}`;
  bench.report(title, await timer(title, () => command(muster, "token", "create", `--count=${tokens}`), 1));
  assert.equal(await db.collection("tokens").countDocuments(), tokensBefore + tokens);
};

/** Beside an earlier build. Each has a fleet of its own, one after the other, since both would take too many open files. */
export const longCommands: Scenario = async (bench) => {
  let earlier: Promise<Map<string, Figure>> | undefined;
  for (const [title, figure] of await scoped(LIMIT_MS, (scope) => timeLongCommands(bench, scope))) {
    const peer = earlierBuild(async (...given) => {
      earlier ??= timeLongCommands(...given);
      return (await earlier).get(title);
    });
    bench.report(title, figure, { with: await bench.peer(peer), ...(title !== BACKUP && { atMost: 0.5 }) });
  }
};
