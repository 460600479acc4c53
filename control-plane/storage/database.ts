import {
  type AnyClientBulkWriteModel,
  type ChangeStream,
  type ClientBulkWriteResult,
  type Collection,
  type Db,
  type Document,
  type IndexDescription,
  MongoClient,
  MongoClientBulkWriteError,
  MongoServerError,
} from "mongodb";
import { messageOf, Problem } from "../../schemas/errors.ts";
import { type Audience, BULK, formatWriter } from "./audience.ts";
import { batched } from "./batcher.ts";
import { merged } from "./entity.ts";
import { digestOf, newId } from "./ids.ts";
import { connectedServers, migrate, serverAppName } from "./migrate.ts";
import { isOutage, reportUnlessOutage } from "./outages.ts";

const OLDEST_MONGODB = 8;
const TIMEOUT_MS = 8000;
export const LONG_RUNNING_TIMEOUT_MS = 600_000;
const DUPLICATE_KEY = 11000;

/** `duplicate`: a unique index refused the write. `stale`: its filter matched no document. */
export type WriteOutcome = "written" | "duplicate" | "stale";

type Refusals = MongoClientBulkWriteError["writeErrors"];

function outcomeOf(index: number, result: ClientBulkWriteResult | undefined, refusals: Refusals): WriteOutcome | Error {
  const updated = result?.updateResults?.get(index);
  if (updated) return updated.matchedCount > 0 ? "written" : "stale";
  if (result?.insertResults?.has(index)) return "written";
  // After some kinds of refusal MongoDB skips the writes that remain, and says nothing of them.
  const code = (refusals.get(index) ?? [...refusals.values()].find(({ code }) => code !== DUPLICATE_KEY))?.code;
  // MongoDB's own message may quote the values. The code says whether this is an outage, such as a full disk.
  return code === DUPLICATE_KEY
    ? "duplicate"
    : new MongoServerError({ message: `MongoDB refused a write with code ${code}`, code });
}

/**
 * The driver's `timeoutMS` has no effect, so each way to wait has a limit of its own. A standalone MongoDB 8 answers a
 * `majority` write before its journal has it, even with `journal: true`, so there a write asks for `w: 1`.
 */
export function clientFor(uri: string, appName: string, socketTimeoutMS: number, standalone = false): MongoClient {
  return new MongoClient(uri, {
    appName,
    writeConcern: { w: standalone ? 1 : "majority", journal: true },
    readConcern: { level: "majority" },
    readPreference: "primary",
    socketTimeoutMS,
    connectTimeoutMS: TIMEOUT_MS,
    serverSelectionTimeoutMS: TIMEOUT_MS,
    waitQueueTimeoutMS: TIMEOUT_MS,
    heartbeatFrequencyMS: 2000,
    minHeartbeatFrequencyMS: 100,
    maxPoolSize: 16,
    ignoreUndefined: true,
  });
}

/** Asks on a connection of its own, since the answer decides how the others write. */
export async function isStandalone(client: MongoClient): Promise<boolean> {
  try {
    return (await client.db("admin").command({ hello: 1 })).setName === undefined;
  } finally {
    await client.close();
  }
}

export function databaseNameIn(uri: string): string {
  return decodeURIComponent(/^[^/]*\/\/[^/]*\/([^?]+)/.exec(uri)?.[1] ?? "muster");
}

export async function refuseUnfitMongo(db: Db): Promise<void> {
  const [{ version }, hello] = await Promise.all([db.admin().serverInfo(), db.command({ hello: 1 })]);
  if (Number.parseInt(version, 10) < OLDEST_MONGODB) {
    throw new Problem(`This is MongoDB ${version}, and Muster needs ${OLDEST_MONGODB}.0 or later. Upgrade it.`);
  }
  if (hello.msg === "isdbgrid") {
    throw new Problem("This is a sharded cluster, whose unique indexes hold only within a shard. Use a replica set.");
  }
}

/** MongoDB, set up so that an acknowledged write is journaled on a majority, and no operation waits for ever. */
export class Database {
  /** The same database on separate connections with a long timeout, for work that grows with the data. */
  readonly longRunning: Db;
  /** How many group commits an outage has failed. */
  failures = 0;
  /** Whether other servers may be using it too. That takes a replica set, whose change streams they follow. */
  readonly shared: boolean;
  /** The address of the replica set's last known primary. */
  primary: string | undefined;
  /** Names this run of this server. */
  readonly serverId = newId("s");
  /** Identifies this server's machine and data folder across restarts. It is stored as `place`. */
  readonly installationId: string;
  #stamps = 0;
  readonly #client: MongoClient;
  readonly #longRunningClient: MongoClient;
  readonly #db: Db;
  /** Joins the next group commit, which spans collections so that they share one journal flush. */
  readonly #submit = batched<AnyClientBulkWriteModel<Document>, WriteOutcome>((...batch) => this.#commit(...batch), 2);

  /** `installation` tells this server from any other: its machine and its data folder. */
  static async open(uri: string, installation: string): Promise<Database> {
    let database: Database | undefined;
    let probe: MongoClient | undefined;
    try {
      probe = clientFor(uri, "muster-probe", TIMEOUT_MS);
      database = new Database(uri, installation, await isStandalone(probe));
      await database.#check();
      return database;
    } catch (cause) {
      await database?.close();
      if (cause instanceof Problem) throw cause;
      // The driver's complaints about a URI can quote it, password and all.
      const reason = probe ? messageOf(cause) : "it is not a valid mongodb:// or mongodb+srv:// URI";
      throw new Problem(`Cannot use MongoDB (${reason}). Check --mongodb-uri, and that the database is running.`);
    }
  }

  private constructor(uri: string, installation: string, standalone: boolean) {
    this.shared = !standalone;
    const name = databaseNameIn(uri);
    this.installationId = digestOf(installation);
    const appName = serverAppName(name, this.installationId);
    this.#client = clientFor(uri, appName, TIMEOUT_MS, standalone);
    this.#client.on("serverDescriptionChanged", ({ address, newDescription }) => {
      if (newDescription.type === "RSPrimary") this.primary = address;
    });
    this.#longRunningClient = clientFor(uri, appName, LONG_RUNNING_TIMEOUT_MS, standalone);
    this.#db = this.#client.db(name);
    this.longRunning = this.#longRunningClient.db(this.#db.databaseName);
  }

  /** The collection, with its indexes in place. */
  async collection<Doc extends Document>(name: string, indexes: IndexDescription[]): Promise<Collection<Doc>> {
    const collection = this.#db.collection<Doc>(name);
    if (indexes.length > 0) await this.longRunning.collection(name).createIndexes(indexes);
    return collection;
  }

  /** Says who made a write, and which servers' change streams are to have it. */
  stamped<Fields extends object>(fields: Fields, audience: Audience, { bulk = false } = {}): Fields {
    if (!this.shared) return fields;
    const writer = formatWriter(bulk ? BULK + this.serverId : this.serverId, this.#stamps++, audience);
    return merged<Document>(fields, { writer }) as Fields;
  }

  watch(pipeline: Document[], resumeAfter?: unknown): ChangeStream<Document, Document> {
    return this.#db.watch(pipeline, { resumeAfter, maxAwaitTimeMS: 200, batchSize: 5000 });
  }

  insert({ namespace }: { namespace: string }, document: Document): Promise<WriteOutcome> {
    return this.#submit({ namespace, name: "insertOne", document });
  }

  /** With a `revision`, it changes only that version of the document. */
  update(
    { namespace }: { namespace: string },
    _id: string,
    update: Document,
    revision?: number,
  ): Promise<WriteOutcome> {
    return this.#submit({ namespace, name: "updateOne", filter: { _id, revision } as Document, update });
  }

  async reachable(): Promise<boolean> {
    const answer = await this.#db.command({ ping: 1 }, { signal: AbortSignal.timeout(2000) }).catch(reportUnlessOutage);
    return answer !== undefined;
  }

  async close(): Promise<void> {
    await Promise.all([this.#client.close(), this.#longRunningClient.close()]);
  }

  async #commit(models: AnyClientBulkWriteModel<Document>[], signal: AbortSignal): Promise<(WriteOutcome | Error)[]> {
    let result: ClientBulkWriteResult | undefined;
    let refusals: Refusals = new Map();
    try {
      // The driver obeys a signal here, though its types do not say so.
      const options = { ordered: false, verboseResults: true, signal };
      result = await this.#client.bulkWrite(models, options);
    } catch (error) {
      const onlyRefusals =
        error instanceof MongoClientBulkWriteError && !error.cause && error.writeConcernErrors.length === 0;
      if (!onlyRefusals) {
        if (isOutage(error)) this.failures++;
        throw error;
      }
      result = error.partialResult;
      refusals = error.writeErrors;
    }
    return models.map((_, index) => outcomeOf(index, result, refusals));
  }

  async #refuseSecondServer(): Promise<void> {
    const [other] = await connectedServers(this.#db, this.installationId);
    if (!other) return;
    throw new Problem(
      `Another Muster server${other.client ? `, at ${other.client},` : ""} is using the database ${this.#db.databaseName}, ` +
        "and a standalone MongoDB has no change streams to tell each of the other's changes. Stop it, or use a replica set.",
    );
  }

  async #check(): Promise<void> {
    await refuseUnfitMongo(this.#db);
    if (!this.shared) await this.#refuseSecondServer();
    await migrate(this.longRunning, this.installationId);
  }
}
