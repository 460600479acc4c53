import test from "ava";
import fc from "fast-check";
import { ChangeFeed } from "../../../control-plane/cluster/change-feed.ts";
import { Database } from "../../../control-plane/storage/database.ts";
import { lacksHistory } from "../../../control-plane/storage/entity.ts";
import { EntityStore } from "../../../control-plane/storage/entity-store.ts";
import { newId } from "../../../control-plane/storage/ids.ts";
import { limits } from "../../../schemas/limits.ts";
import { logBugsWith } from "../../../system/bugs.ts";
import { until } from "../../support/process.ts";
import { times } from "../../support/raw-client.ts";
import { startReplicaSet } from "../../support/replica-set.ts";

const mongo = await startReplicaSet();
const entries = (count, cause = "") => Array.from({ length: count }, (_, index) => ({ event: `e${index}`, cause }));
const defined = ({ writer: _, ...doc }) => Object.fromEntries(Object.entries(doc).filter(([, v]) => v !== undefined));

/** The store of one server. */
async function openStore(place) {
  const database = await Database.open(mongo.uri, place);
  return { database, store: new EntityStore(database, await database.collection("hosts", []), "host") };
}
const [{ database, store }, { database: other, store: elsewhere }] = await Promise.all([
  openStore("one"),
  openStore("other"),
]);
test.after.always(() => Promise.all([database.close(), other.close()]).then(mongo.stop));

/** A store whose unconfirmed writes are not left to be settled during a later test. */
function ownStore(t) {
  const own = new EntityStore(database, store.collection, "host");
  t.teardown(() => own.close());
  return own;
}

async function stored(terms = {}) {
  const state = { admission: "active", presence: "online" };
  const doc = { _id: newId("h"), state, created_at: new Date(), revision: 1, history: entries(1), ...terms };
  await store.insert(doc);
  return doc;
}

test.serial("what a change makes in memory is what MongoDB stores, whatever the values look like", async (t) => {
  const text = fc.constantFrom("", "plain", "$state", "$$REMOVE", "$$ROOT", "$");
  const value = fc.oneof(
    fc.constantFrom(undefined, null, 0, true, new Date(0), {}, []),
    text,
    fc.array(text),
    fc.dictionary(fc.constantFrom("a", "a.b", "$set", "$each", "$ref", "$id", "$db"), text, { noNullPrototype: true }),
  );
  const change = fc.record({ note: value, history: fc.tuple(fc.nat(12), text).map((terms) => entries(...terms)) });
  const agree = async (changes) => {
    let doc = await stored();
    for (const each of changes) doc = await store.update(doc._id, () => each, doc);
    t.deepEqual(defined(await store.get(doc._id)), defined(doc));
    t.true(doc.history.length <= limits.historyEntries);
  };
  await fc.assert(fc.asyncProperty(fc.array(change, { maxLength: 6 }), agree), { seed: 1, numRuns: 60 });
});

test.serial("two servers that change one entity from stale copies lose no change", async (t) => {
  const doc = await stored({ note: 0 });
  await times(40, (index) => [store, elsewhere][index % 2].update(doc._id, ({ note }) => ({ note: note + 1 }), doc));
  t.like(await store.get(doc._id), { note: 40, revision: 41 });
});

test.serial("in one commit, a change to a removed entity fails and the others are each stored once", async (t) => {
  const docs = await times(5, () => stored({ note: 0 }));
  await store.removeAll({ _id: docs[2]._id });
  const change = (doc) => store.update(doc._id, ({ note }) => ({ note: note + 1 }), doc);
  const outcomes = await Promise.allSettled(docs.map(change));
  t.deepEqual(
    outcomes.map(({ value, reason }) => value?.note ?? reason.code),
    [1, 1, "not_found", 1, 1],
  );
  t.deepEqual(await times(5, async (index) => (await store.find(docs[index]._id))?.note), [1, 1, undefined, 1, 1]);
});

test.serial(
  "a change to an entity held without its history keeps its stored history, and is announced whole if asked",
  async (t) => {
    const [watched, unwatched] = await times(2, () => stored({ history: entries(3) }));
    const announced = new Map();
    store.onChange((doc) => announced.set(doc._id, doc));
    store.includeHistoryFor((id) => id === watched._id);
    for (const { _id } of [watched, unwatched]) {
      const [known] = await store.lookupWithoutHistory("_id")(_id);
      await store.update(_id, () => ({ history: entries(1) }), known);
      t.is((await store.get(_id)).history.length, 4);
    }
    t.deepEqual(announced.get(watched._id), await store.get(watched._id));
    t.true(lacksHistory(announced.get(unwatched._id)));
  },
);

test.serial("a change that waits behind one to a copy without history still returns the whole history", async (t) => {
  const whole = await stored({ note: 0, history: entries(3) });
  const [known] = await store.lookupWithoutHistory("_id")(whole._id);
  const change = (doc) => store.update(doc._id, ({ note }) => ({ note: note + 1, history: entries(1) }), doc);
  const [, second] = await Promise.all([change(known), change(whole)]);
  t.is(second.history.length, 5);
  t.deepEqual(defined(second), defined(await store.get(whole._id)));
});

test.serial("when MongoDB gives up partway through a commit, no write that it skipped counts as stored", async (t) => {
  const writer = ownStore(t);
  const [taken, ...docs] = await times(4, () => stored({ note: 0 }));
  // MongoDB stops once its list of refusals is over this size.
  const limit = (bulkWriteMaxRepliesSize) => mongo.members[0].command({ setParameter: 1, bulkWriteMaxRepliesSize });
  const { was } = await limit(1);
  const fresh = docs.map((doc) => ({ ...doc, _id: newId("h"), note: 1 }));
  const outcomes = await Promise.allSettled([
    writer.insert(taken),
    ...docs.map((doc) => writer.update(doc._id, () => ({ note: 1 }), doc)),
    ...fresh.map((doc) => writer.insert(doc)),
  ]);
  await limit(was);
  const notes = await Promise.all([...docs, ...fresh].map(async ({ _id }) => (await store.find(_id))?.note));
  t.deepEqual(notes, [0, 0, 0, undefined, undefined, undefined]);
  t.deepEqual(
    outcomes.slice(1).map(({ status }) => status),
    notes.map(() => "rejected"),
  );
});

test.serial("a change is still announced if the read that fetches its history lags behind it", async (t) => {
  const lagging = ownStore(t);
  const before = await stored({ note: 0 });
  const [known] = await lagging.lookupWithoutHistory("_id")(before._id);
  // A newly elected primary answers a majority read like this, until its own first write is committed.
  const answers = [before];
  lagging.find = async (id) => answers.pop() ?? store.find(id);
  const announced = [];
  lagging.onChange(({ note }) => announced.push(note));
  lagging.includeHistoryFor(() => true);
  await lagging.update(before._id, () => ({ note: 1 }), known);
  await until(() => announced.length > 0);
  t.deepEqual(announced, [1]);
});

test.serial(
  "the feed shows each foreign change and marks a revocation, in every form that MongoDB reports",
  async (t) => {
    const heard = [];
    const reader = {
      handlers: { hosts: (change) => void heard.push(change) },
      changes: "addressed",
      catchUp: async () => {},
    };
    const feed = new ChangeFeed(database, reader, (error) => t.fail(error.message));
    await feed.start();
    t.teardown(() => feed.stop());
    const raw = database.watch([{ $match: { operationType: { $ne: "insert" } } }]);
    t.teardown(() => raw.close());
    await raw.tryNext();

    // Removing this makes the difference larger than the document, which is then reported whole.
    const long = "x".repeat(1000);
    const full = { [long]: 1 };
    const docs = [await stored(), await stored({ state: "active" }), await stored(full)];
    const revoke = { state: { admission: "revoked", presence: "online" }, [long]: "$$REMOVE" };
    const forms = [];
    for (const { _id } of docs) {
      await elsewhere.collection.updateOne({ _id }, [{ $set: other.stamped(revoke, "*") }]);
      const { operationType, updateDescription } = await raw.next();
      forms.push(
        Object.keys(updateDescription?.updatedFields ?? {}).find((key) => key.startsWith("state")) ?? operationType,
      );
    }
    t.deepEqual(forms, ["state.admission", "state", "replace"]);

    docs.push(await elsewhere.update((await stored())._id, () => ({ state: revoke.state })));
    const ownLast = await stored();
    await elsewhere.updateAll({ _id: ownLast._id }, { "state.presence": "offline" });
    await until(() => heard.length === 5);
    t.deepEqual(
      heard.map(({ id, revokes }) => [id, revokes]),
      [...docs.map(({ _id }) => [_id, true]), [ownLast._id, false]],
    );
  },
);

test.serial("a listener that throws neither fails the write nor hides it from the others", async (t) => {
  const [own, bugs, heard] = [ownStore(t), [], []];
  logBugsWith((report) => bugs.push(report));
  own.onChange((doc) => doc.missing.field);
  own.onChange(async (doc) => doc.missing.field);
  own.onChange(({ revision }) => heard.push(revision));
  const doc = { ...(await stored()), _id: newId("h") };
  t.true(await own.insert(doc));
  t.like(await own.update(doc._id, () => ({ note: "kept" })), { note: "kept" });
  t.deepEqual(heard, [1, 2]);
  t.is(bugs.length, 2);
});

test.serial("a write that MongoDB will always refuse is not repeated, and listeners get what is stored", async (t) => {
  const [own, bugs, heard] = [ownStore(t), [], []];
  logBugsWith((report) => bugs.push(report));
  own.onChange(({ note }) => heard.push(note));
  const { _id } = await stored({ note: "before" });
  const allowOnly = (validator) => database.longRunning.command({ collMod: "hosts", validator });
  await allowOnly({ _id: { $ne: _id } });
  t.teardown(() => allowOnly({}));
  await t.throwsAsync(own.update(_id, () => ({ note: "after" })));
  await until(() => heard.length > 0);
  t.deepEqual(heard, ["before"]);
  t.regex(bugs[0].stack, /^MongoServerError 121/);
  t.like(await own.update(_id, () => undefined), { revision: 1 });
});
