import { once } from "node:events";
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { open } from "node:fs/promises";
import { connect, createServer } from "node:net";
import { dirname, join } from "node:path";
import { buffer } from "node:stream/consumers";
import { fileURLToPath } from "node:url";
import test from "ava";
import fc from "fast-check";
import { BSON } from "mongodb";
import { packArchive, unpackArchive } from "../../../control-plane/backup/archive.ts";
import { backUp } from "../../../control-plane/backup/backup.ts";
import { restore } from "../../../control-plane/backup/restore.ts";
import { openDataFolder } from "../../../control-plane/data-folder.ts";
import { Database } from "../../../control-plane/storage/database.ts";
import { lockFolder } from "../../../system/folder-lock.ts";
import { cacheDir } from "../../../system/user-folders.ts";
import { startMongo } from "../../support/mongo.ts";
import { dump } from "../../support/raw-client.ts";
import { fileWith } from "../../support/real-host.ts";
import { anotherDatabase, databaseAt, newFile, newFolder, spawnAt } from "../../support/stored.ts";

const BACKUP = fileURLToPath(new URL("../../fixtures/stored/format-1/fleet.backup", import.meta.url));
const whole = readFileSync(BACKUP);
const mongo = await startMongo();
test.after.always(() => mongo.stop());

const newPlace = (fields = {}) => ({
  dataDir: newFolder(),
  mongodbUri: anotherDatabase(mongo.uri),
  cacheDir,
  report: console.error,
  signal: new AbortController().signal,
  ...fields,
});
const refused = (t, promise, message) => t.throwsAsync(promise, { name: "Problem", message });

async function restored(t, file = BACKUP) {
  const place = newPlace();
  await restore(file, place);
  return { place, db: databaseAt(t, place.mongodbUri) };
}

async function entriesIn(path) {
  const file = await open(path);
  try {
    const entries = [];
    for await (const some of unpackArchive(file, path)) entries.push(...some);
    return entries;
  } finally {
    await file.close();
  }
}

const fileOf = async (entries) => fileWith(await buffer(packArchive(entries)));

test("a backup that is cut anywhere is refused, and one with a changed bit is refused or reads the same", async (t) => {
  const [path, original] = [newFile(), await entriesIn(BACKUP)];
  const position = fc.oneof(
    fc.nat(40),
    fc.nat(whole.length - 1),
    fc.nat(12).map((back) => whole.length - 1 - back),
  );
  const property = fc.asyncProperty(position, fc.nat(7), async (at, bit) => {
    writeFileSync(path, whole.subarray(0, at));
    await refused(t, entriesIn(path), /damaged or cut short|not a Muster backup/);
    writeFileSync(path, whole.with(at, whole[at] ^ (1 << bit)));
    await entriesIn(path).then(
      (entries) => t.deepEqual(entries, original),
      (error) => t.is(error.name, "Problem"),
    );
  });
  await fc.assert(property, { seed: 1, numRuns: 150 });
});

test("a file that cannot be restored is refused before anything is changed", async (t) => {
  const [{ manifest }, ...rest] = await entriesIn(BACKUP);
  const newerDatabase = await fileOf([{ kind: "manifest", manifest: { ...manifest, database_format: 99 } }, ...rest]);
  const place = newPlace();
  for (const [file, message] of [
    [fileWith(whole.subarray(0, -1)), /damaged or cut short/],
    [await fileOf(rest), /damaged or cut short/],
    [fileWith("muster-backup 2\nanything"), /format 2.*Upgrade Muster/],
    [newerDatabase, /format 99.*Upgrade Muster/],
    [fileWith(""), /not a Muster backup/],
    [newFile(), /Cannot read.*ENOENT/],
    [dirname(BACKUP), /Cannot read/],
  ]) {
    await refused(t, restore(file, place), message);
  }
  t.false(existsSync(place.dataDir));
  t.deepEqual(await databaseAt(t, place.mongodbUri).collections(), []);
});

test("a restore replaces no fleet and no other data, and is refused beside a server", async (t) => {
  const { place, db } = await restored(t);
  const before = await dump({ db });
  await refused(t, restore(BACKUP, place), /already holds a server's data/);
  await refused(t, restore(BACKUP, { ...place, mongodbUri: undefined }), /already holds a server's data/);
  const elsewhere = newPlace({ mongodbUri: place.mongodbUri });
  await refused(t, restore(BACKUP, elsewhere), /is not empty/);
  t.deepEqual(readdirSync(elsewhere.dataDir), ["server.lock"]);
  t.is(await dump({ db }), before);

  const shop = newPlace();
  await databaseAt(t, shop.mongodbUri).collection("orders").insertOne({});
  await refused(t, restore(BACKUP, shop), /is not empty/);
  const busy = newPlace();
  t.teardown(lockFolder(busy.dataDir, "server", "--data-dir").release);
  await refused(t, restore(BACKUP, busy), /Another Muster server/);
});

/** Runs `muster restore`, and kills it as it sends MongoDB a command that holds this text. */
async function killRestoreAt(text, place) {
  const [, address, database] = /^mongodb:\/\/([^/]+)\/(.*)$/.exec(place.mongodbUri);
  const [host, port] = decodeURIComponent(address).split(/:(?=\d+$)/);
  const relay = createServer((client) => {
    const server = port ? connect(Number(port), host) : connect(host);
    server.on("error", () => {}).pipe(client);
    client.on("error", () => {}).on("close", () => server.destroy());
    client.on("data", (bytes) => (bytes.includes(text) ? program.child.kill("SIGKILL") : server.write(bytes)));
  }).listen(0, "127.0.0.1");
  await once(relay, "listening");
  const uri = `mongodb://127.0.0.1:${relay.address().port}/${database}`;
  const program = spawnAt({ dataDir: place.dataDir, uri }, ["restore", BACKUP]);
  return program.exited.finally(() => relay.close());
}

test("a restore that was killed is taken for a fleet by nothing, and can be run again", async (t) => {
  const place = newPlace();
  const db = databaseAt(t, place.mongodbUri);
  for (const text of ["fs.chunks", "cancelled_by"]) {
    t.is(await killRestoreAt(text, place), null);
    t.not(await db.collection("tasks").countDocuments(), 0);
    await refused(t, openDataFolder(place.dataDir), /restore into .* did not finish/);
    await refused(t, Database.open(place.mongodbUri, "another server"), /restore into .* has not finished/);
    await refused(t, backUp(newFile(), place), /did not finish/);
    await refused(t, restore(BACKUP, newPlace({ mongodbUri: place.mongodbUri })), /from another --data-dir/);
  }

  // This run fills the database, and then cannot write the CA. Another server may use the database from here on.
  mkdirSync(join(place.dataDir, "ca-key.pem"));
  await refused(t, restore(BACKUP, place), /Cannot write .*ca-key.pem/);
  await refused(t, openDataFolder(place.dataDir), /did not finish/);
  rmSync(join(place.dataDir, "ca-key.pem"), { recursive: true });
  const filled = await dump({ db });
  await restore(BACKUP, place);
  t.is(await dump({ db }), filled);

  const clean = await restored(t);
  for (const collection of await clean.db.collections()) {
    const name = collection.collectionName;
    // A file that is moved out of GridFS gets a new id each time.
    const field = { files: "sha256", file_pages: "refs" }[name] ?? "_id";
    t.deepEqual(await db.collection(name).distinct(field), await collection.distinct(field));
  }
  const [one, other] = await Promise.all([place, clean.place].map(({ dataDir }) => openDataFolder(dataDir)));
  t.is(one.authorities[0].fingerprint, other.authorities[0].fingerprint);
});

test("a backup of the wrong place, or one that cannot finish, leaves no file", async (t) => {
  const { place } = await restored(t);
  const [file, stranger] = [newFile(), newPlace()];
  await refused(t, backUp(file, stranger), /no server's data/);
  await refused(t, backUp(file, { ...place, mongodbUri: undefined }), /no private database/);
  await refused(t, backUp(file, { ...place, mongodbUri: stranger.mongodbUri }), /holds no fleet/);
  const badUri = await refused(t, backUp(file, { ...place, mongodbUri: "mongo://me:hunter2@" }), /not a valid/);
  t.notRegex(badUri.message, /hunter2/);
  mkdirSync(stranger.dataDir);
  await (await openDataFolder(stranger.dataDir)).saveAdminProfile(["mqtts://127.0.0.1:1"]);
  await refused(t, backUp(file, { ...stranger, mongodbUri: place.mongodbUri }), /does not know the key/);
  await refused(t, backUp(join(file, "file"), place), /Cannot write/);
  await t.throwsAsync(backUp(file, { ...place, signal: AbortSignal.abort() }));
  t.deepEqual(readdirSync(dirname(file)), []);

  const precious = fileWith("precious");
  await refused(t, backUp(precious, place), /replaces no file/);
  t.is(readFileSync(precious, "utf8"), "precious");
});

test("a collection that the backup has never heard of comes back exactly", async (t) => {
  const { place, db } = await restored(t);
  const documents = Array.from({ length: 3000 }, (_, index) => ({
    _id: index,
    numbers: [new BSON.Double(1), BSON.Long.fromNumber(1), new BSON.Int32(1)],
    bytes: Buffer.alloc(index === 7 ? 6_000_000 : index, index),
  }));
  await db.collection("novel").insertMany(documents);
  const file = newFile();
  await backUp(file, place);
  const bytesIn = async (each) =>
    Buffer.concat(await each.collection("novel").find({}, { raw: true }).sort("_id").toArray());
  t.true((await bytesIn(db)).equals(await bytesIn((await restored(t, file)).db)));
});

test("what changed while a backup was being read is made good", async (t) => {
  const { place, db } = await restored(t);
  const [hosts, tasks] = [db.collection("hosts"), db.collection("tasks")];
  await Promise.all([hosts.dropIndexes(), tasks.dropIndexes()]);
  const host = await hosts.findOne({ "state.admission": "active" });
  const task = await tasks.findOne({ state: "succeeded" });
  const later = new Date(task.created_at.getTime() + 1000);
  // Each of these pairs was never in the database at one time, but a reader can meet both halves.
  await hosts.updateOne({ _id: host._id }, { $set: { "operator_labels.pool": "secure" } });
  await hosts.insertOne({ ...host, _id: "h_later", tokens: ["tk_later"], created_at: later });
  await tasks.updateOne({ _id: task._id }, { $set: { idempotency_key: "nightly" } });
  await tasks.insertOne({ ...task, _id: "t_later", idempotency_key: "nightly", created_at: later });
  await tasks.updateMany({ state: "cancelled" }, { $set: { state: "queued", held_devices: ["d_1"] } });
  const [removed, ...kept] = await db.collection("files").distinct("_id", { size: { $gt: 0 } });
  await db.collection("file_pages").deleteOne({ _id: `${removed}/0` });

  const file = newFile();
  await backUp(file, place);
  const { db: after } = await restored(t, file);
  t.deepEqual(await after.collection("devices").distinct("labels.pool"), ["secure"]);
  t.deepEqual(await after.collection("hosts").distinct("_id", { instance_id: host.instance_id }), ["h_later"]);
  t.deepEqual(await after.collection("tasks").distinct("_id", { idempotency_key: "nightly" }), ["t_later"]);
  t.deepEqual(await after.collection("tasks").distinct("held_devices"), []);
  t.not(kept.length, 0);
  t.deepEqual(await after.collection("files").distinct("_id", { size: { $gt: 0 } }), kept);
});

test("a finished task whose host had not reported, or was still uploading, is not waited for", async (t) => {
  const { place, db } = await restored(t);
  const tasks = db.collection("tasks");
  const task = await tasks.findOne({ state: "succeeded" });
  await tasks.insertMany([
    { ...task, _id: "t_unreported", idempotency_key: "a", state: "failed", held_devices: ["d_unreported"] },
    { ...task, _id: "t_uploading", idempotency_key: "b", upload_expires_at: new Date() },
  ]);
  const file = newFile();
  await backUp(file, place);
  const after = (await restored(t, file)).db.collection("tasks");
  t.like(await after.findOne({ _id: "t_unreported" }), { stop: { cause: "cancelled" } });
  t.is(await after.countDocuments({ upload_expires_at: { $exists: true } }), 0);
  t.deepEqual(await after.findOne({ _id: task._id }), task);
});

test("a document that MongoDB refuses fails the restore", async (t) => {
  const entries = await entriesIn(BACKUP);
  const twice = entries.flatMap((entry) => (entry.kind === "document" ? [entry, entry] : entry));
  await refused(t, restore(await fileOf(twice), newPlace()), /MongoDB failed \(E11000/);
});
