import type { Collection, Db, Document } from "mongodb";
import { cancellationOf, type TokenRecord } from "../access/tokens.ts";
import { inherit } from "../devices/label-inheritance.ts";
import { type DeviceRecord, deviceLabels } from "../model/device.ts";
import { type HostRecord, hostIndexes } from "../model/host.ts";
import { sameLabels } from "../model/labels.ts";
import { taskIndexes } from "../model/work.ts";
import { FileStore } from "../storage/file-store.ts";

const BATCH = 1000;

async function inBatches<Item>(items: AsyncIterable<Item>, write: (batch: Item[]) => Promise<unknown>): Promise<void> {
  let batch: Item[] = [];
  for await (const item of items) {
    if (batch.push(item) < BATCH) continue;
    await write(batch);
    batch = [];
  }
  if (batch.length > 0) await write(batch);
}

/** A unique value can move to a newer document while the backup is read, and so appear twice. The newer keeps it. */
async function leaveToNewest(
  collection: Collection,
  field: string,
  within: string[] = [],
  dependents: string[] = [],
): Promise<void> {
  const holders = collection.aggregate<{ ids: Document["_id"][] }>([
    { $match: { [field]: { $exists: true } } },
    { $unwind: `$${field}` },
    {
      $group: { _id: [field, ...within].map((name) => `$${name}`), all: { $push: { at: "$created_at", id: "$_id" } } },
    },
    { $match: { "all.1": { $exists: true } } },
    { $project: { all: { $sortArray: { input: "$all", sortBy: { at: -1 } } } } },
    { $project: { ids: "$all.id" } },
  ]);
  for await (const { ids } of holders) {
    await collection.updateMany({ _id: { $in: ids.slice(1) } }, [{ $unset: [field, ...dependents] }]);
  }
}

/** A host's labels, and so its pool, can change between the reading of its devices and its own. */
async function inheritLabels(db: Db): Promise<void> {
  const devices = db.collection<DeviceRecord>("devices");
  const hosts = db.collection<HostRecord>("hosts");
  const own = { own_labels: 1, operator_labels: 1 };
  const layers = await hosts.find({ state: { $exists: true } }, { projection: { ...own, token_labels: 1 } }).toArray();
  const layersById = new Map(layers.map((host) => [host._id, host]));
  for await (const { _id, host_id, ...device } of devices.find({}, { projection: { ...own, labels: 1, host_id: 1 } })) {
    const host = layersById.get(host_id);
    if (!host || sameLabels(deviceLabels(host, device).labels, device.labels)) continue;
    const change = inherit(host, (await devices.findOne({ _id })) as DeviceRecord);
    await devices.updateOne({ _id }, { $set: { ...change }, $inc: { revision: 1 } });
  }
}

/** Repairs what changed while the backup was read. Building the unique indexes proves that a server will start. */
export async function reconcileTasks(db: Db): Promise<void> {
  await leaveToNewest(db.collection("tasks"), "idempotency_key", ["submitter"]);
  await leaveToNewest(db.collection("tasks"), "held_devices", [], ["stop"]);
  await db.collection("tasks").createIndexes(taskIndexes);
}

/** The same for every other collection. */
export async function reconcileFleet(db: Db): Promise<void> {
  await leaveToNewest(db.collection("hosts"), "instance_id");
  await leaveToNewest(db.collection("keys"), "unique_name");
  await Promise.all([
    db.collection("hosts").createIndexes(hostIndexes),
    FileStore.open(db).then((files) => files.repair()),
    inheritLabels(db),
  ]);
}

/** Any of them may have been spent since the backup. Returns how many there were. */
export async function cancelUnspentTokens(db: Db, backedUpAt: Date): Promise<number> {
  const unspent = db
    .collection("tokens")
    .aggregate<Pick<TokenRecord, "_id">>([
      { $match: { expires_at: { $gt: backedUpAt } } },
      { $lookup: { from: "hosts", localField: "_id", foreignField: "tokens", as: "spender" } },
      { $match: { spender: [] } },
      { $project: { _id: true } },
    ]);
  let count = 0;
  await inBatches(unspent, (tokens) => {
    count += tokens.length;
    return db.collection<{ _id: string }>("hosts").insertMany(tokens.map(({ _id }) => cancellationOf(_id, "server")));
  });
  return count;
}
