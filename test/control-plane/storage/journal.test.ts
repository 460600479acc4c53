import { randomUUID } from "node:crypto";
import { closeSync, openSync, readSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { cacheDir } from "../../../cli/options.ts";
import { startPrivateMongod } from "../../../control-plane/mongod/index.ts";
import { Database } from "../../../control-plane/storage/database.ts";
import { tempDir } from "../../support/process.ts";

test("a standalone MongoDB's journal has each write by the time that it is acknowledged", async (t) => {
  const dataDir = tempDir();
  const mongod = await startPrivateMongod({ dataDir, cacheDir, report: t.log });
  t.teardown(mongod.stop);
  const database = await Database.open(mongod.uri, "test");
  t.teardown(() => database.close());
  const notes = await database.collection("notes", []);
  const journal = openSync(join(dataDir, "mongodb/data/journal/WiredTigerLog.0000000001"), "r");
  t.teardown(() => closeSync(journal));
  const content = Buffer.alloc(2 ** 20);
  const writers = [
    (note) => database.insert(notes, note),
    (note) => database.longRunning.collection("notes").insertOne(note),
  ];
  let missing = 0;
  for (let count = 0; count < 100; count++) {
    // A record this short is not compressed.
    const _id = randomUUID().slice(-12);
    await writers[count % 2]({ _id });
    readSync(journal, content, 0, content.length, 0);
    if (!content.includes(_id)) missing++;
  }
  t.is(missing, 0);
});
