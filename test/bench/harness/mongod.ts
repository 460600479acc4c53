import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { MongoClient } from "mongodb";
import { cacheDir } from "../../../cli/options.ts";
import { startPrivateMongod } from "../../../control-plane/mongod/index.ts";
import { tempDir } from "../../support/process.ts";
import { startReplicaSet } from "../../support/replica-set.ts";
import type { Scope } from "./scope.ts";

export type Mongod = Awaited<ReturnType<typeof startMongod>>;

/** The mongod that a server would start for itself, and never a container, whose CPU could not be read. */
export async function startMongod(scope: Scope) {
  const dataDir = tempDir();
  const mongod = await startPrivateMongod({ dataDir, cacheDir, report: console.error, passwordless: true });
  scope.defer(mongod.stop);
  return describe(scope, mongod.uri, Number(readFileSync(join(dataDir, "mongodb/data/mongod.lock"), "utf8")));
}

/** A replica set of one member, on loopback. */
export async function startReplicated(scope: Scope): Promise<Mongod> {
  const { members, stop } = await startReplicaSet();
  scope.defer(stop);
  return describe(scope, `mongodb://127.0.0.1:${members[0].port}`, members[0].process.child.pid);
}

async function describe(scope: Scope, uri: string, pid: number) {
  const client = new MongoClient(uri);
  scope.defer(() => client.close());
  return {
    version: (await client.db().admin().serverInfo()).version as string,
    pid,
    /** Writes out what earlier work left in the cache, so that the next phase does not pay for it. */
    checkpoint: () => client.db("admin").command({ fsync: 1 }),
    newDatabase(owner: Scope) {
      const db = client.db(`bench_${randomUUID().slice(0, 8)}`);
      owner.defer(() => db.dropDatabase());
      return { db, uri: `${uri}/${db.databaseName}` };
    },
  };
}
