import { existsSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { type Db, MongoError } from "mongodb";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { writeDurably } from "../../system/durable-file.ts";
import { lockFolder } from "../../system/folder-lock.ts";
import { openDataFolder, refuseUnfinishedRestore } from "../data-folder.ts";
import { readPassword } from "../mongod/password.ts";
import { isListening, prepareSocket, uriOf } from "../mongod/socket.ts";
import { FORMAT_ID, metaOf, readableFormat } from "../storage/format.ts";
import { type Entry, type Manifest, packArchive } from "./archive.ts";
import { type Counts, collectionNames, type Place, withDatabase, withPrivateDatabase } from "./place.ts";

/** Live servers and dashboard sessions mean nothing after a restore. */
const LEFT_OUT = ["servers", "logins"];

/**
 * Each is read before what it refers to, so that whatever it refers to is already there. Collections that are not
 * listed go first. A snapshot would not do: a standalone MongoDB has none, and a replica set keeps one for five minutes.
 */
const ORDER = ["audit", "tasks", "logs", "fs.files", "fs.chunks", "devices", "hosts", "tokens", "keys"];

const SAME_FLAGS = "Give the --data-dir, and any --mongodb-uri, that the server has.";

async function* entriesOf(db: Db, manifest: Manifest, counts: Counts, signal: AbortSignal): AsyncIterable<Entry> {
  yield { kind: "manifest", manifest };
  const others = (await collectionNames(db)).filter((name) => !ORDER.includes(name) && !LEFT_OUT.includes(name));
  for (const name of [...others.sort(), ...ORDER]) {
    yield { kind: "collection", name };
    let count = 0;
    // In the order of the ids, a document is met once however it changes meanwhile, and a log has no gap.
    for await (const bson of db.collection(name).find<Uint8Array>({}, { sort: { _id: 1 }, raw: true })) {
      signal.throwIfAborted();
      count++;
      yield { kind: "document", bson };
    }
    counts[name] = count;
  }
}

async function withFleetDatabase<Result>(place: Place, work: (db: Db) => Promise<Result>): Promise<Result> {
  const { dataDir, mongodbUri } = place;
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
    throw new Problem(
      `A server is using ${dataDir}, and its private database is not running. If it is starting or stopping, try again. ` +
        "If it has --mongodb-uri, give that here too.",
    );
  }
  return withPrivateDatabase(place, work).finally(release);
}

/** Writes a private file that comes to exist only once it is whole. A server may be running. */
export async function backUp(path: string, place: Place): Promise<Counts> {
  const { dataDir, signal } = place;
  if (existsSync(path)) throw new Problem(`${path} exists, and a backup replaces no file. Give a new name.`);
  refuseUnfinishedRestore(dataDir);
  const [authorityPath, adminPath] = [join(dataDir, "ca-key.pem"), join(dataDir, "admin.json")];
  if (!existsSync(authorityPath)) throw new Problem(`Found no server's data in ${dataDir}. ${SAME_FLAGS}`);
  const admin = await (await openDataFolder(dataDir)).localAdmin();

  return withFleetDatabase(place, async (db) => {
    const format = await metaOf(db).findOne(FORMAT_ID);
    if (!format) throw new Problem(`The database ${db.databaseName} holds no fleet. ${SAME_FLAGS}`);
    const database_format = readableFormat(db, format);
    // With another fleet's CA, the backup would look sound and no host could use it.
    if (admin && !(await db.collection<{ _id: string }>("keys").findOne({ _id: admin.key_id }))) {
      throw new Problem(`The database ${db.databaseName} does not know the key in ${adminPath}. ${SAME_FLAGS}`);
    }
    const manifest: Manifest = {
      created_at: new Date(),
      database_format,
      authority: await readFile(authorityPath, "utf8"),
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
