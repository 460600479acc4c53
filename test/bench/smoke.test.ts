import { readFileSync } from "node:fs";
import { join } from "node:path";
import anyTest from "ava";
import { finished, spawnProgram, tempDir } from "../support/process.ts";
import { startMongod } from "./harness/mongod.ts";
import { startMuster } from "./harness/muster.ts";
import { benchPath } from "./harness/programs.ts";
import { runScenarios } from "./harness/run.ts";
import { Scope } from "./harness/scope.ts";
import { formatTable } from "./harness/table.ts";
import { newFleet } from "./load/fleet.ts";
import { scenarioGroups } from "./scenarios/index.ts";
import { smokeSizes as sizes } from "./sizes.ts";

const test = process.platform === "linux" ? anyTest.serial : anyTest.skip;
const scope = new Scope();
const bench = (...args) => finished(spawnProgram(process.execPath, ["--import=tsx", benchPath("main.ts"), ...args]));
let mongod;

anyTest.before(async () => {
  if (process.platform === "linux") mongod = await startMongod(scope);
});
anyTest.after.always(() => scope.close());

// `consoles` needs Python and `dashboard` needs Chromium, so test/e2e/tools and test/dashboard run them.
for (const { dashboard: _, ...group } of scenarioGroups.filter((group) => !group.consoles)) {
  test(`the checks of these scenarios hold: ${Object.keys(group).join(", ")}`, async (t) => {
    const options = { sizes, mongod, peers: false, profileDir: undefined, onRow() {} };
    const { rows, failed } = await runScenarios([Object.entries(group)], options);
    t.deepEqual(failed, []);
    t.true(rows.length >= Object.keys(group).length);
    t.deepEqual(
      rows.filter(({ figure }) => !Number.isFinite(figure.value)),
      [],
    );
  });
}

test("a stage fails if the server has lost a host or refuses a heartbeat", async (t) => {
  const muster = await startMuster({ mongod }, scope);
  const refused = newFleet(muster, sizes, 3);
  await refused.attach();
  refused.hosts[0].deviceIds.push("d_unknown");
  await t.throwsAsync(refused.heartbeats, { code: "not_found" });

  const lost = newFleet(muster, sizes, 3);
  await lost.connect();
  await muster.db.collection("hosts").deleteOne({ _id: lost.hosts[0].id });
  await t.throwsAsync(lost.checkOnline, { message: /hosts are not stored/ });
});

test("the generator reads replies that span TLS records", async (t) => {
  const fleet = newFleet(await startMuster({ mongod }, scope), sizes, 1);
  await fleet.connect();
  const [host] = fleet.hosts;
  await Promise.all(Array.from({ length: 100 }, (_, slot) => host.enrollDevice(slot)));
  const pages = await Promise.all([1, 2, 3].map(() => host.caller.request("devices/list", { limit: 100 })));
  t.deepEqual(
    pages.map(({ items }) => items.length),
    [100, 100, 100],
  );
});

test("the table says whether each kind of target is met", (t) => {
  const figure = { value: 300, unit: "/s", cpu: { muster: 20, mongod: 10 } };
  const peer = { name: "Peer", figure: { value: 100, unit: "/s", cpu: { peer: 20 } } };
  const comparisons = [{ with: peer, atLeast: 2 }, { with: peer, byCpu: true, atMost: 1 }, { atMost: 250 }];
  t.deepEqual(
    formatTable([{ work: "Work", figure, comparisons }], true)
      .split("\n")
      .slice(2),
    [
      "| Work | 300/s | 30 (muster 20 + mongod 10) |  | Peer | 100/s | 20 | 3× | ≥ 2× | yes |",
      "|  |  |  |  | Peer | 100/s | 20 | 1.5× CPU | ≤ 1× CPU | NO |",
      "|  |  |  |  |  |  |  |  | ≤ 250/s | NO |",
    ],
  );
});

test("the command runs a scenario by name, and profiles its measured phase alone", async (t) => {
  const folder = tempDir();
  const run = await bench("enroll", "--smoke", "--no-peers", "--markdown", "--profile", folder);
  t.is(run.code, 0, run.stderr);
  t.deepEqual(run.stdout.match(/^\| [^|]+/gm), ["| Work ", "| --- ", "| 20 hosts enroll "]);
  const path = join(folder, "enroll-20.cpuprofile");
  const { nodes, samples } = JSON.parse(readFileSync(path, "utf8"));
  const sampled = nodes.filter(({ id }) => samples.includes(id)).map(({ callFrame }) => callFrame);
  t.not(sampled.length, 0);
  t.false(
    sampled.some(({ url }) => url.includes("@peculiar/x509")),
    "making the CA is part of the start",
  );
  t.regex((await bench("--top", path)).stdout, /^ *\d+\.\d% +\d+ ms +\S/m);
});
