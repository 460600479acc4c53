import { type Db, type MongoClient, MongoError } from "mongodb";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { startPrivateMongod } from "../mongod/index.ts";
import type { MongodSettings } from "../mongod/settings.ts";
import {
  clientFor,
  databaseNameIn,
  isStandalone,
  LONG_RUNNING_TIMEOUT_MS,
  refuseUnfitMongo,
} from "../storage/database.ts";

/** Where a fleet is kept, or is to be: a server's `--data-dir` and `--mongodb-uri`. */
export interface StorageLocation extends Required<MongodSettings> {
  mongodbUri?: string | undefined;
}

export type DatabaseJob<Result> = (db: Db) => Promise<Result>;

/** How many documents each collection has. */
export type Counts = Record<string, number>;

export async function collectionNames(db: Db): Promise<string[]> {
  const collections = await db.listCollections({ type: "collection" }, { nameOnly: true }).toArray();
  return collections.map(({ name }) => name).filter((name) => !name.startsWith("system."));
}

/** Connects without registering as a server, and without writing anything. */
export async function withDatabase<Result>(uri: string, work: DatabaseJob<Result>): Promise<Result> {
  let client: MongoClient | undefined;
  let name: string | undefined;
  try {
    const probe = clientFor(uri, "muster-backup", LONG_RUNNING_TIMEOUT_MS);
    name = probe.db(databaseNameIn(uri)).databaseName;
    client = clientFor(uri, "muster-backup", LONG_RUNNING_TIMEOUT_MS, await isStandalone(probe));
    const db = client.db(name);
    await refuseUnfitMongo(db);
    return await work(db);
  } catch (cause) {
    // The driver's complaints about a URI can quote it, password and all.
    if (!name) throw new Problem("--mongodb-uri is not a valid mongodb:// or mongodb+srv:// URI. Correct it.");
    if (!(cause instanceof MongoError)) throw cause;
    throw new Problem(`MongoDB failed (${messageOf(cause)}). Check that it is running and has room, then try again.`);
  } finally {
    await client?.close();
  }
}

/** Runs the private mongod for as long as the work takes. The caller holds the folder's lock. */
export async function withPrivateDatabase<T>(location: StorageLocation, work: DatabaseJob<T>): Promise<T> {
  const mongod = await startPrivateMongod(location);
  return withDatabase(mongod.uri, work).finally(mongod.stop);
}
