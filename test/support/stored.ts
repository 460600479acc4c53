import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { BSON, MongoClient } from "mongodb";
import { downloadOutputs } from "../../client/files/task-files.ts";
import { connect } from "../../client/index.ts";
import { freePort, runMuster, spawnMuster, tempDir } from "./process.ts";

export const FIXTURES = fileURLToPath(new URL("../fixtures/stored", import.meta.url));

export const newFolder = () => join(tempDir(), "server");
export const newFile = () => join(tempDir(), "fleet.backup");
export const anotherDatabase = (uri) => `${uri}_${Math.random().toString(36).slice(2, 8)}`;

const flagsOf = ({ dataDir, uri }) => ["--data-dir", dataDir, ...(uri ? ["--mongodb-uri", uri] : [])];

/** Runs `backup` or `restore` at a place: a data folder, and a database unless it is the private one. */
export const muster = (command, file, place) => runMuster([command, file, ...flagsOf(place)]);
export const spawnAt = (place, words, options?) => spawnMuster([...words, ...flagsOf(place)], options);

export async function succeeds(running) {
  const { code, stdout, stderr } = await running;
  if (code !== 0) throw new Error(`It exited with ${code}:\n${stderr}`);
  return stdout;
}

/** A server on what a place already holds. */
export async function serve(t, place, { port = 0, env = {} } = {}) {
  const ports = ["--port", `${port || (await freePort())}`, "--http-port", `${await freePort()}`];
  // The fixtures grow older than the default retention.
  const process = spawnAt(place, ["server", ...ports, "--keep-files", "500y"], { env });
  t.teardown(() => process.stop());
  await process.waitFor("is ready");
  const admin = await connect(join(place.dataDir, "admin.json"));
  t.teardown(() => admin.close());
  return { admin, process, port: Number(ports[1]) };
}

export function databaseAt(t, uri) {
  const client = new MongoClient(uri);
  t.teardown(() => client.close());
  return client.db();
}

/** Fills a database from a fixture. */
export async function loadDatabase(t, uri, fixture) {
  const db = databaseAt(t, uri);
  for (const line of readFileSync(join(fixture, "database.jsonl"), "utf8").trim().split("\n")) {
    const { name, documents } = BSON.EJSON.parse(line, { relaxed: false });
    await db.collection(name).createIndexes(BSON.EJSON.parse(line).indexes);
    if (documents.length > 0) await db.collection(name).insertMany(documents);
  }
  return db;
}

/** What a task printed, and the files that it made. */
export async function resultsOf(admin, task_id) {
  let log = "";
  for await (const { data } of admin.logs(task_id)) log += data;
  const task = await admin.request("tasks/get", { task_id });
  const folder = tempDir();
  await downloadOutputs(admin, task, folder);
  const paths = (task.attempts.at(-1)?.files ?? []).map(({ path }) => path);
  return { log, files: Object.fromEntries(paths.map((path) => [path, readFileSync(join(folder, path), "base64")])) };
}

export const textOf = (path) => (existsSync(path) ? readFileSync(path, "utf8") : "");
