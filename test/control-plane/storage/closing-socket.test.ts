import { setImmediate as nextTurn } from "node:timers/promises";
import test from "ava";
import { MongoError } from "mongodb";
import { Database } from "../../../control-plane/storage/database.ts";
import { startMongo } from "../../support/mongo.ts";
import { startMongoRelay } from "../../support/mongo-relay.ts";
import { until } from "../../support/process.ts";

test("a write to a socket that is just closing fails, and blocks no later write", async (t) => {
  const mongo = await startMongo();
  const relay = await startMongoRelay(mongo.uri);
  const database = await Database.open(relay.uri, "a test");
  t.teardown(() => database.close().finally(relay.close).finally(mongo.stop));
  const notes = await database.collection("notes", []);
  await database.insert(notes, {});
  await database.reachable();
  relay.stop();
  // The driver has now read the end of the stream, and has yet to hear that the socket closed.
  await nextTurn();
  await t.throwsAsync(database.insert(notes, {}), { instanceOf: MongoError });
  relay.resume();
  await until(() => database.reachable());
  t.is(await database.insert(notes, {}), "written");
});
