import { createHash } from "node:crypto";
import { existsSync } from "node:fs";
import { type FileHandle, open, readFile, rm } from "node:fs/promises";
import { join } from "node:path";
import { BSON, type Db, type Document } from "mongodb";
import { Problem } from "../../schemas/errors.ts";
import { settled } from "../../system/bugs.ts";
import { lockFolder } from "../../system/folder-lock.ts";
import { openDataFolder, RESTORE_MARK, saveFile } from "../data-folder.ts";
import { newId } from "../storage/ids.ts";
import { FORMAT_ID, metaOf } from "../storage/migrate.ts";
import { FORMAT_VERSION, migrations } from "../storage/migrations.ts";
import { type Entry, type Manifest, unpackArchive, unreadable } from "./archive.ts";
import { collectionNames, type StorageLocation, withDatabase, withPrivateDatabase } from "./connect.ts";
import { insertEncoded } from "./insert-encoded.ts";
import { cancelUnspentTokens, reconcileFleet, reconcileTasks } from "./reconcile.ts";
import { restoredDocument } from "./restored-document.ts";

const BATCH_BYTES = 4 * 1024 * 1024;
const BATCH_DOCUMENTS = 10_000;
const FLEET_FILES = ["ca-key.pem", "ca.pem", "server.json", "admin.json", "mongodb"];

export interface Restored {
  backedUpAt: Date;
  /** Missing if an earlier run had restored the whole database, and only the folder was left to finish. */
  cancelled?: { tasks: number; tokens: number } | undefined;
}

interface Source {
  manifest: Manifest;
  entries(): AsyncIterable<Entry[]>;
}

/** Reads the whole file once, so that a bad one is refused before anything is changed. */
async function verify(file: FileHandle, path: string, signal: AbortSignal): Promise<Source> {
  async function* entries(): AsyncIterable<Entry[]> {
    for await (const some of unpackArchive(file, path)) {
      signal.throwIfAborted();
      yield some;
    }
  }
  let manifest: Manifest | undefined;
  for await (const [first] of entries()) if (first?.kind === "manifest") manifest = first.manifest;
  if (manifest && manifest.database_format <= FORMAT_VERSION) return { manifest, entries };
  throw new Problem(
    `${path} holds a database in format ${manifest?.database_format}, and this Muster reads format ${FORMAT_VERSION}. ` +
      "Upgrade Muster.",
  );
}

/** Stores and reconciles all but the format's record, which it returns, with the number of tasks that it cancelled. */
async function load(db: Db, { manifest, entries }: Source): Promise<{ format: Document; tasks: number }> {
  const found = { format: {}, tasks: 0 };
  let name = "";
  let batch: Uint8Array[] = [];
  let bytes = 0;
  let storing: Promise<unknown> | undefined;
  let tasksReconciled: Promise<void> | undefined;
  /** The next batch is read while this one is stored, so its failure shows at the next call. */
  async function flush(): Promise<void> {
    await storing;
    storing = batch.length > 0 ? insertEncoded(db, name, batch) : undefined;
    void settled(storing);
    [batch, bytes] = [[], 0];
  }
  for await (const some of entries()) {
    for (const entry of some) {
      if (entry.kind === "collection") {
        await flush();
        // MongoDB indexes the tasks while this process is busy with the devices and hosts.
        if (name === "tasks") tasksReconciled = Promise.resolve(storing).then(() => reconcileTasks(db));
        void settled(tasksReconciled);
        name = entry.name;
      } else if (entry.kind === "document") {
        const { bson, cancelled } = restoredDocument(name, entry.bson, manifest);
        if (cancelled) found.tasks++;
        const meta = name === "meta" ? BSON.deserialize(bson) : undefined;
        if (meta?._id === FORMAT_ID._id) found.format = meta;
        else batch.push(bson);
        bytes += bson.length;
        if (bytes >= BATCH_BYTES || batch.length === BATCH_DOCUMENTS) await flush();
      }
    }
  }
  await flush();
  await storing;
  await Promise.all([tasksReconciled ?? reconcileTasks(db), reconcileFleet(db)]);
  return found;
}

/**
 * A marker file is written to the folder first and removed last, and the database records the marker's id. So a later
 * run knows what it may overwrite, and no server starts on a folder or a database that is incomplete.
 */
async function restoreLocked(source: Source, location: StorageLocation): Promise<Restored> {
  const { dataDir, mongodbUri } = location;
  const { created_at, authority, admin } = source.manifest;
  const markPath = join(dataDir, RESTORE_MARK);
  const resuming = existsSync(markPath);
  const inTheWay = !resuming && FLEET_FILES.find((name) => existsSync(join(dataDir, name)));
  if (inTheWay) {
    throw new Problem(
      `${dataDir} already holds a server's data (${inTheWay}), and a restore replaces none. ` +
        "Give a new --data-dir, or move this one aside.",
    );
  }
  const runId = resuming ? (await readFile(markPath, "utf8")).trim() : newId("r");
  const restore = `${runId} ${createHash("sha256").update(JSON.stringify(source.manifest)).digest("hex")}`;
  const mark = (): Promise<void> => saveFile(markPath, `${runId}\n`);

  async function fill(db: Db): Promise<Restored["cancelled"]> {
    const earlier = await metaOf(db).findOne(FORMAT_ID);
    if (earlier?.version && earlier.restore === restore) return undefined;
    const unfinished = earlier && !earlier.version;
    const names = await collectionNames(db);
    if (names.length > 0 && !(unfinished && earlier.restore?.startsWith(`${runId} `))) {
      throw new Problem(
        unfinished
          ? `A restore into the database ${db.databaseName}, from another --data-dir, is under way or did not finish. ` +
              "Run it again from there, or drop the database."
          : `The database ${db.databaseName} is not empty, and a restore replaces no data. ` +
              `Give a new ${mongodbUri ? "database in --mongodb-uri" : "--data-dir"}.`,
      );
    }
    await mark();
    // This insert fails if a server or another restore has started since the check above.
    if (!earlier) await metaOf(db).insertOne({ ...FORMAT_ID, restore });
    for (const name of names) if (name !== "meta") await db.dropCollection(name);
    await metaOf(db).deleteMany({ _id: { $ne: FORMAT_ID._id } });

    const { format, tasks } = await load(db, source);
    for (const each of migrations) if (each.format > source.manifest.database_format) await each.convert?.(db);
    const tokens = await cancelUnspentTokens(db, created_at);
    await metaOf(db).replaceOne(FORMAT_ID, { ...format, migrating_from: undefined, version: FORMAT_VERSION, restore });
    return { tasks, tokens };
  }

  if (!mongodbUri) await mark();
  const cancelled = await (mongodbUri ? withDatabase(mongodbUri, fill) : withPrivateDatabase(location, fill));
  await saveFile(join(dataDir, "ca-key.pem"), authority);
  if (admin) await saveFile(join(dataDir, "admin.json"), admin);
  await rm(markPath);
  await openDataFolder(dataDir);
  return { backedUpAt: created_at, cancelled };
}

/** Fills a new data folder and an empty database from a backup. After any failure it can be run again. */
export async function restore(path: string, location: StorageLocation): Promise<Restored> {
  const file = await open(path).catch((cause: unknown) => Promise.reject(unreadable(path, cause)));
  try {
    const source = await verify(file, path, location.signal);
    const lock = lockFolder(location.dataDir, "server", "--data-dir");
    return await restoreLocked(source, location).finally(lock.release);
  } finally {
    await file.close();
  }
}
