import { setTimeout as sleep } from "node:timers/promises";
import { type Collection, type Db, type Document, MongoServerError } from "mongodb";
import { Problem } from "../../schemas/errors.ts";
import { FORMAT_VERSION, type Migration, migrations } from "./migrations.ts";

const BATCH = 1000;
/** The collection, or the index, does not exist. */
const NOT_THERE = [26, 27];
/** A live server rewrites its record several times in this long. */
const REPORT_MS = 1000;

export interface FormatRecord {
  _id: string;
  /** A restore writes its id first and the version last, so no server takes an unfinished one for a fleet. */
  version?: number;
  restore?: string;
  /** While a migration is unfinished: the format that some documents may still be in. */
  migrating_from?: number;
}

export const FORMAT_ID = { _id: "format" };

export function metaOf(db: Db): Collection<FormatRecord> {
  return db.collection("meta");
}

/** How a server names itself to MongoDB, where the others can see it. Format 1's servers name no format. */
export function serverAppName(databaseName: string, installationId: string): string {
  return `muster ${databaseName} ${installationId} format-${FORMAT_VERSION}`;
}

/** The other servers that are connected to this database. Leftover connections of this installation are ignored. */
export async function connectedServers(
  db: Db,
  ownInstallationId: string,
): Promise<{ installationId: string; format: number; client?: string }[]> {
  const prefix = `muster ${db.databaseName} `;
  const stages = [
    { $currentOp: { idleConnections: true } },
    { $match: { appName: { $gt: prefix, $lt: `${prefix}~` } } },
    { $group: { _id: "$appName", client: { $first: "$client" } } },
  ];
  const found = await db.client.db("admin").aggregate(stages, { readConcern: "local" }).toArray();
  return found
    .map(({ _id, client }) => {
      const [installationId = "", format = 1] = (_id as string).slice(prefix.length).split(" format-");
      return { installationId, format: Number(format), client: client ?? undefined };
    })
    .filter(({ installationId }) => installationId !== ownInstallationId);
}

/** The oldest format that any document may be in. Throws if this Muster cannot read the database. */
export function readableFormat({ databaseName }: Db, record: FormatRecord | null): number {
  if (record?.version === undefined)
    throw new Problem(`A restore into the database ${databaseName} has not finished. If it has stopped, run it again.`);
  if (record.version <= FORMAT_VERSION) return record.migrating_from ?? record.version;
  throw new Problem(
    `The database ${databaseName} is in format ${record.version}, and this Muster reads ` +
      `format ${FORMAT_VERSION}. Upgrade Muster.`,
  );
}

/** A server is visible by its connections, unless it logs in as another user, and on a replica set by its record. */
async function refuseOlderServers(db: Db, ownInstallationId: string): Promise<void> {
  const records = (): Promise<Document[]> => db.collection("servers").find().toArray();
  const before = await records();
  if (before.length > 0) await sleep(REPORT_MS);
  const [after, connected] = await Promise.all([records(), connectedServers(db, ownInstallationId)]);
  const isCurrent = (id: string): boolean =>
    connected.some((each) => each.installationId === id && each.format >= FORMAT_VERSION);
  const reporting = after.filter(
    ({ _id, beat }) => !before.some((record) => record._id === _id && record.beat === beat),
  );
  const ids = new Set([...connected.map((each) => each.installationId), ...reporting.map((record) => record.place)]);
  const nameOf = (id: string): string =>
    after.find((record) => record.place === id)?.urls[0] ??
    connected.find((each) => each.installationId === id)?.client ??
    "this machine";
  const names = [...ids].filter((id) => !isCurrent(id)).map(nameOf);
  if (names.length === 0) return;
  throw new Problem(
    `The database ${db.databaseName} must be migrated to format ${FORMAT_VERSION}, and an older Muster server is using it: ` +
      `${names.join(", ")}. Stop every older server, then start this one again. Running tasks carry on.`,
  );
}

/** Every step can be repeated, also while another server takes the same steps or has begun to serve. */
async function run(db: Db, { droppedIndexes, documents, convert }: Migration): Promise<void> {
  await convert?.(db);
  for (const [name, { filter, upgrade }] of Object.entries(documents)) {
    const collection = db.collection(name);
    const next = (): Promise<Document[]> => collection.find(filter, { limit: BATCH }).toArray();
    for (let batch = await next(); batch.length > 0; batch = await next()) {
      await collection.bulkWrite(
        batch.map((doc) => ({ replaceOne: { filter: { ...filter, _id: doc._id }, replacement: upgrade(doc) } })),
      );
    }
  }
  for (const [name, indexes] of Object.entries(droppedIndexes)) {
    for (const index of indexes) {
      await db
        .collection(name)
        .dropIndex(index)
        .catch((error: unknown) => {
          if (!(error instanceof MongoServerError && NOT_THERE.includes(error.code as number))) throw error;
        });
    }
  }
}

/**
 * Brings the database to today's format. The new version is stored first, which keeps older servers out, and
 * `migrating_from` is removed last, so a start that is killed at any point is finished by the next.
 */
export async function migrate(db: Db, ownInstallationId: string): Promise<void> {
  const meta = metaOf(db);
  const first = { $setOnInsert: { version: FORMAT_VERSION } };
  const record = await meta.findOneAndUpdate(FORMAT_ID, first, { upsert: true, returnDocument: "after" });
  const from = readableFormat(db, record);
  if (from === FORMAT_VERSION) return;
  await refuseOlderServers(db, ownInstallationId);
  await meta.updateOne(
    { ...FORMAT_ID, version: { $lt: FORMAT_VERSION } },
    { $set: { version: FORMAT_VERSION, migrating_from: from } },
  );
  // An older server may have started between the first check and the write.
  await refuseOlderServers(db, ownInstallationId);
  for (const migration of migrations) if (migration.format > from) await run(db, migration);
  await meta.updateOne({ ...FORMAT_ID, version: FORMAT_VERSION }, { $unset: { migrating_from: true } });
}
