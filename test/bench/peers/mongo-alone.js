// The driver and MongoDB with nothing in front of them.
import { randomUUID } from "node:crypto";
import { createReadStream, createWriteStream } from "node:fs";
import { pipeline } from "node:stream/promises";
import { GridFSBucket } from "mongodb";
import { serveSteps, settings } from "../harness/steps.js";
import { times } from "../harness/times.js";
import { db } from "./database.js";

const MIB = 2 ** 20;
const POOL = 100;

const devices = db.collection("devices");
await devices.createIndex({ host_id: 1, local_ref: 1 }, { unique: true });
// Each chunk waits for the journal, so chunks as large as Muster's are far faster than the default of 255 KiB.
const bucket = new GridFSBucket(db, { chunkSizeBytes: 4 * MIB });

/** The four writes of a task, a batch at a time, with no index but the one that locks a device. */
async function runTasks({ count, atOnce }) {
  const tasks = db.collection("tasks");
  await tasks.createIndex({ held_devices: 1 }, { unique: true, sparse: true });
  await times(Math.ceil(count / atOnce), 2, async (batch) => {
    const ids = Array.from({ length: Math.min(atOnce, count - batch * atOnce) }, () => randomUUID());
    const move = (from, update) =>
      tasks.bulkWrite(
        ids.map((_id) => ({ updateOne: { filter: { _id, state: from }, update: update(_id) } })),
        { ordered: false },
      );
    await tasks.insertMany(ids.map((_id) => ({ _id, state: "queued" })));
    await move("queued", (device) => ({ $set: { state: "offered", held_devices: [device] } }));
    await move("offered", () => ({ $set: { state: "running" } }));
    await move("running", () => ({ $set: { state: "succeeded" }, $unset: { held_devices: true } }));
  });
}

serveSteps({
  runTasks,
  insert: (count) => times(count, POOL, () => devices.insertOne({ ...settings.device, host_id: randomUUID() })),
  upload: (path) => pipeline(createReadStream(path, { highWaterMark: MIB }), bucket.openUploadStream("file")),
  download: (path) =>
    pipeline(bucket.openDownloadStreamByName("file"), createWriteStream(path, { highWaterMark: MIB })),
});
