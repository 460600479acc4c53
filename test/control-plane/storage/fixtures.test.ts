import { cpSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { newMachine } from "../../support/agent.ts";
import { startMongo } from "../../support/mongo.ts";
import { until } from "../../support/process.ts";
import {
  anotherDatabase,
  databaseAt,
  FIXTURES,
  loadDatabase,
  muster,
  newFolder,
  resultsOf,
  serve,
  spawnAt,
  succeeds,
} from "../../support/stored.ts";
import { fakeMachine } from "../../support/sysfs.ts";

const mongo = await startMongo();
test.after.always(() => mongo.stop());

const newPlace = () => ({ dataDir: newFolder(), uri: anotherDatabase(mongo.uri) });

async function copyOf(t, fixture) {
  const place = newPlace();
  cpSync(join(fixture, "server"), place.dataDir, { recursive: true });
  await loadDatabase(t, place.uri, fixture);
  return place;
}

/** Starts a server and the fixture's agent, and checks all that a restore leaves as it was. */
async function reopen(t, fixture, place) {
  const expected = JSON.parse(readFileSync(join(fixture, "expected.json"), "utf8"));
  const { admin } = await serve(t, place);
  const machine = newMachine(t, fakeMachine().env);
  cpSync(join(fixture, "agent"), machine.stateDir, { recursive: true });
  // This join string has no token. It only brings the new port.
  const { join: joinString } = await admin.request("server/info", {});
  t.is(await machine.start("--join", joinString, "--config", join(fixture, "agent.yaml")).online(), expected.host_id);

  for (const kind of ["hosts", "devices", "keys"]) {
    const { items } = await admin.request(`${kind}/list`, {});
    t.is(items.length, expected[kind].length);
    t.like(items, expected[kind]);
  }
  for (const { task, ...results } of expected.finished) {
    t.like(await admin.request("tasks/get", { task_id: task.task_id }), task);
    t.deepEqual(await resultsOf(admin, task.task_id), results);
  }
  const taskOnce = (task_id, condition) =>
    until(async () => {
      const task = await admin.request("tasks/get", { task_id });
      return !task.attempts.some(({ uploading }) => uploading) && condition(task) && task;
    });
  return { admin, expected, taskOnce };
}

const formats = readdirSync(FIXTURES).filter((name) => name.startsWith("format-"));
for (const format of formats) {
  const fixture = join(FIXTURES, format);

  test(`a database, data folder and state folder in ${format} carry on where they left off`, async (t) => {
    const { admin, expected, taskOnce } = await reopen(t, fixture, await copyOf(t, fixture));
    for (const id of [expected.unreported, expected.queued]) {
      t.is((await taskOnce(id, ({ ended_at }) => ended_at)).state, "succeeded");
    }
    t.deepEqual(await resultsOf(admin, expected.unreported), { log: "late\n", files: { "late.txt": btoa("late\n") } });
  });

  test(`a backup in ${format} is restored whole, and a result that comes after it is kept`, async (t) => {
    const place = newPlace();
    await succeeds(muster("restore", join(fixture, "fleet.backup"), place));
    const { expected, taskOnce } = await reopen(t, fixture, place);
    const task = await taskOnce(expected.unreported, ({ attempts }) => attempts[0].late);
    t.like(task, { state: "cancelled", attempts: [{ outcome: "lost", late: { outcome: "succeeded" } }] });
    t.like(await taskOnce(expected.queued, () => true), { state: "cancelled" });
  });
}

test("a server refuses a database in a newer format, and so does a backup", async (t) => {
  const place = await copyOf(t, join(FIXTURES, formats[0]));
  await databaseAt(t, place.uri)
    .collection("meta")
    .updateOne({ _id: "format" }, { $set: { version: 99 } });
  for (const words of [
    ["server", "--port", "0", "--http-port", "0"],
    ["backup", join(place.dataDir, "file")],
  ]) {
    const program = spawnAt(place, words);
    t.is(await program.exited, 1);
    t.regex(program.stderr(), /is in format 99.*Upgrade Muster/);
  }
});
