import { existsSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { type Db, MongoError } from "mongodb";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { writeDurably } from "../../system/durable-file.ts";
import { lockFolder } from "../../system/folder-lock.ts";
import { parseAuthorities } from "../access/certificate-authority.ts";
import { ROTATIONS, type RotationRecord, retiredCaProblem } from "../ca/authorities.ts";
import { openDataFolder, refuseUnfinishedRestore } from "../data-folder.ts";
import { fullDisk } from "../mongod/disk.ts";
import { readPassword } from "../mongod/password.ts";
import { isListening, prepareSocket, uriOf } from "../mongod/socket.ts";
import { FORMAT_ID, metaOf, readableFormat } from "../storage/migrate.ts";
import { type Entry, type Manifest, packArchive } from "./archive.ts";
import {
  type Counts,
  collectionNames,
  type DatabaseJob,
  type StorageLocation,
  withDatabase,
  withPrivateDatabase,
} from "./connect.ts";

/** Live servers, when they heard their hosts, and dashboard sessions mean nothing after a restore. */
const LEFT_OUT = ["servers", "heard", "logins"];
/** Only a database that has not been migrated from format 1 has these. */
const GRIDFS = ["fs.files", "fs.chunks"];

/**
 * Each collection is read before those that it refers to, so no reference dangles. Unlisted collections go first. A
 * snapshot read would not do: a standalone MongoDB has none, and a replica set keeps one for only five minutes.
 */
const ORDER = [
  "audit",
  "tasks",
  "logs",
  ...GRIDFS,
  "files",
  "file_pages",
  "file_pieces",
  "devices",
  "hosts",
  "tokens",
  "keys",
];

const SAME_FLAGS = "Give the --data-dir, and any --mongodb-uri, that the server has.";

async function* entriesOf(db: Db, manifest: Manifest, counts: Counts, signal: AbortSignal): AsyncIterable<Entry> {
  yield { kind: "manifest", manifest };
  const names = await collectionNames(db);
  const listed = ORDER.filter((name) => !GRIDFS.includes(name) || names.includes(name));
  const others = names.filter((name) => !ORDER.includes(name) && !LEFT_OUT.includes(name));
  for (const name of [...others.sort(), ...listed]) {
    yield { kind: "collection", name };
    let count = 0;
    // Reading in id order returns each document once even if it changes meanwhile, and leaves no gap in a log.
    for await (const bson of db.collection(name).find<Uint8Array>({}, { sort: { _id: 1 }, raw: true })) {
      signal.throwIfAborted();
      count++;
      yield { kind: "document", bson };
    }
    counts[name] = count;
  }
}

async function withFleetDatabase<Result>(location: StorageLocation, work: DatabaseJob<Result>): Promise<Result> {
  const { dataDir, mongodbUri } = location;
  if (mongodbUri) return withDatabase(mongodbUri, work);
  const folder = join(dataDir, "mongodb");
  if (!existsSync(folder)) throw new Problem(`${dataDir} has no private database. ${SAME_FLAGS}`);
  const socket = await prepareSocket(folder);
  if (await isListening(socket)) return withDatabase(uriOf(socket, await readPassword(folder)), work);
  let release: () => void;
  try {
    ({ release } = lockFolder(dataDir, "server", "--data-dir"));
  } catch (error) {
    if ((error as Error).cause) throw error;
    const full = fullDisk(folder);
    if (full) throw full;
    throw new Problem(
      `A server is using ${dataDir}, and its private database is not running. If it is starting or stopping, try again. ` +
        "If it has --mongodb-uri, give that here too.",
    );
  }
  return withPrivateDatabase(location, work).finally(release);
}

/** Writes a private file, which appears only once it is complete. A server may be running. */
export async function backUp(path: string, location: StorageLocation): Promise<Counts> {
  const { dataDir, signal } = location;
  if (existsSync(path)) throw new Problem(`${path} exists, and a backup replaces no file. Give a new name.`);
  refuseUnfinishedRestore(dataDir);
  const [authorityPath, adminPath] = [join(dataDir, "ca-key.pem"), join(dataDir, "admin.json")];
  if (!existsSync(authorityPath)) throw new Problem(`Found no server's data in ${dataDir}. ${SAME_FLAGS}`);
  // A running server may be changing ca.pem.
  const admin = await (await openDataFolder(dataDir, { publishCa: false })).localAdmin();

  return withFleetDatabase(location, async (db) => {
    const format = await metaOf(db).findOne(FORMAT_ID);
    if (!format) throw new Problem(`The database ${db.databaseName} holds no fleet. ${SAME_FLAGS}`);
    const database_format = readableFormat(db, format);
    // With another fleet's CA, the backup would look sound and no host could use it.
    if (admin && !(await db.collection<{ _id: string }>("keys").findOne({ _id: admin.key_id }))) {
      throw new Problem(`The database ${db.databaseName} does not know the key in ${adminPath}. ${SAME_FLAGS}`);
    }
    const authority = await readFile(authorityPath, "utf8");
    const newest = { _id: parseAuthorities(authority).at(-1)?.fingerprint, retired_at: { $exists: true } };
    if (await db.collection<RotationRecord>(ROTATIONS).findOne(newest)) throw retiredCaProblem();
    const manifest: Manifest = {
      created_at: new Date(),
      database_format,
      authority,
      admin: admin && (await readFile(adminPath, "utf8")),
    };
    const counts: Counts = {};
    await writeDurably(path, packArchive(entriesOf(db, manifest, counts, signal))).catch((cause: unknown) => {
      if (cause instanceof MongoError) throw cause;
      throw new Problem(`Cannot write ${path} (${messageOf(cause)}). Give a writable folder with room.`, { cause });
    });
    return counts;
  });
}
