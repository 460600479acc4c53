import { cpSync, readFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { MongoClient } from "mongodb";
import { migrate } from "../../../control-plane/storage/migrate.ts";
import { startMongo } from "../../support/mongo.ts";
import { asHost, codeOf, ready } from "../../support/raw-client.ts";
import { startServer } from "../../support/server.ts";
import {
  anotherDatabase,
  databaseAt,
  FIXTURES,
  loadDatabase,
  muster,
  newFile,
  newFolder,
  succeeds,
} from "../../support/stored.ts";

const FIXTURE = join(FIXTURES, "in-flight-1");
const { host, devices, leases, queued, waiting } = JSON.parse(readFileSync(join(FIXTURE, "expected.json"), "utf8"));
const mongo = await startMongo();
test.after.always(() => mongo.stop());

async function formatOne(t) {
  const uri = anotherDatabase(mongo.uri);
  const db = await loadDatabase(t, uri, FIXTURE);
  await db
    .collection("tasks")
    .updateOne({ _id: leases.held.task_id }, { $set: { hold_until: new Date("2100-01-01") } });
  return { uri, db };
}

function cutOff() {
  throw new Error("cut off");
}

async function contentOf(db) {
  const read = async (name) => [await db.collection(name).find().toArray(), await db.collection(name).indexes()];
  return Promise.all(["meta", "hosts", "devices", "tasks"].map(read));
}

test("tasks and reservations that were in flight in format 1 carry on under their locks", async (t) => {
  const { uri, db } = await formatOne(t);
  const server = await startServer({ mongoUri: uri });
  t.teardown(() => server.dispose());
  const statesOf = async ({ task_id }) => (await server.admin.request("fleet/inspect", { reference: task_id })).states;
  for (const name of ["running", "stopping", "held", "ending"]) t.deepEqual(await statesOf(leases[name]), [name]);
  t.like(await server.admin.request("tasks/get", leases.stopping), { state: "running", stopping: true });
  t.like(await server.admin.request("reservations/get", leases.held), { state: "held", device_id: devices[2] });
  t.like(await server.admin.request("reservations/get", { task_id: waiting }), { state: "waiting" });
  const { history } = await server.admin.request("devices/get", { device_id: devices[5] });
  t.like(history.at(-1), { event: "lose_host", from: "faulty" });
  const secondHolder = db.collection("tasks").updateOne({ _id: queued }, { $set: { held_devices: [devices[0]] } });
  await t.throwsAsync(secondHolder, { code: 11000 });

  const link = await asHost(server, host);
  t.teardown(link.end);
  await link.call("heartbeat", ready(...devices));
  t.is(codeOf(await link.ask("claim", { device_id: devices[0] })), "conflict");
  t.like(await link.call("renew", leases.stopping), { cancel: true });
  const end = async (lease, outcome) => (await link.call("result", { ...lease, outcome })).state;
  t.is(await end(leases.stopping, "cancelled"), "cancelled");
  t.is(await end(leases.ending, "cancelled"), "succeeded");
  for (const name of ["running", "inside"]) t.is(await end(leases[name], "succeeded"), "succeeded");
  // An offer stands for only a few seconds after the server's start, so on a slow machine the task is queued again.
  const answer = await link.ask("result", { ...leases.offered, outcome: "succeeded" });
  const lapsed = codeOf(answer) === "lease_lost";
  const offered = { task_id: leases.offered.task_id };
  t.like(await server.admin.request("tasks/get", offered), { state: lapsed ? "queued" : "succeeded" });
  if (lapsed) await server.admin.request("tasks/cancel", offered);
  t.is((await link.call("claim", { device_id: devices[0] })).assignment.task_id, queued);
  await server.admin.request("reservations/release", { ...leases.held, take_back: true });
  t.is(await end(leases.held, "cancelled"), "cancelled");
  t.is((await link.call("claim", { device_id: devices[2] })).assignment.task_id, waiting);
});

test("a migration that is cut off after any command is finished by the next, with the same result", async (t) => {
  const whole = await formatOne(t);
  await migrate(whole.db, "here");
  const expected = await contentOf(whole.db);
  let commands = 1;
  for (let finished = false; !finished; commands++) {
    const { uri, db } = await formatOne(t);
    const client = await MongoClient.connect(uri, { monitorCommands: true });
    let done = 0;
    // From here on, no command leaves this client.
    client.on("commandSucceeded", () => ++done === commands && client.on("commandStarted", cutOff));
    [{ value: finished = false }] = await Promise.allSettled([migrate(client.db(), "here").then(() => true)]);
    await client.off("commandStarted", cutOff).close();
    await migrate(db, "here");
    t.deepEqual(await contentOf(db), expected, `after ${commands} commands`);
  }
  t.true(commands > 10);
});

test("servers that migrate at the same time agree", async (t) => {
  const [alone, together] = await Promise.all([formatOne(t), formatOne(t)]);
  await Promise.all([migrate(alone.db, "one"), ...["one", "two", "three"].map((place) => migrate(together.db, place))]);
  t.deepEqual(await contentOf(together.db), await contentOf(alone.db));
});

test("nothing is migrated while an older server is connected or reporting, and the refusal names it", async (t) => {
  const { uri, db } = await formatOne(t);
  const before = await contentOf(db);
  const record = { _id: "s_old", place: "elsewhere", urls: ["mqtts://old.lab.example:8883"], beat: 0 };
  await db.collection("servers").insertOne(record);
  const refusal = { message: /older Muster server is using it: mqtts:\/\/old.lab.example:8883. Stop every/ };

  const older = await MongoClient.connect(uri, { appName: `muster ${db.databaseName} elsewhere` });
  await t.throwsAsync(migrate(db, "here"), refusal);
  await older.close();
  let reporting = true;
  const reports = (async () => {
    while (reporting) await db.collection("servers").updateOne({ _id: "s_old" }, { $inc: { beat: 1 } });
  })();
  await t.throwsAsync(migrate(db, "here"), refusal);
  reporting = false;
  await reports;
  t.deepEqual(await contentOf(db), before);
  await t.notThrowsAsync(migrate(db, "here"));
});

test("a database in format 1 is backed up as it is, and migrated on restore", async (t) => {
  const place = { dataDir: newFolder(), uri: anotherDatabase(mongo.uri) };
  cpSync(join(FIXTURES, "format-1/server"), place.dataDir, { recursive: true });
  const db = await loadDatabase(t, place.uri, FIXTURE);
  const { key_id } = JSON.parse(readFileSync(join(place.dataDir, "admin.json"), "utf8"));
  await db.collection("keys").insertOne({ _id: key_id });
  const file = newFile();
  await succeeds(muster("backup", file, place));
  t.like(await db.collection("meta").findOne({ _id: "format" }), { version: 1 });

  const target = { dataDir: newFolder(), uri: anotherDatabase(mongo.uri) };
  await succeeds(muster("restore", file, target));
  const restored = databaseAt(t, target.uri);
  t.like(await restored.collection("meta").findOne({ _id: "format" }), { version: 2 });
  t.deepEqual(await restored.collection("tasks").distinct("state"), ["cancelled"]);
  t.like(await restored.collection("tasks").findOne({ _id: leases.held.task_id }), {
    held_devices: [devices[2]],
    held_device: undefined,
  });
});
