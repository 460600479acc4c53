import { randomBytes } from "node:crypto";
import { deflateRawSync } from "node:zlib";
import test from "ava";
import { GridFSBucket, MongoClient } from "mongodb";
import { outputOwner } from "../../../control-plane/storage/file-owners.ts";
import { FileStore } from "../../../control-plane/storage/file-store.ts";
import { FileUploads } from "../../../control-plane/storage/file-uploads.ts";
import { moveFilesOutOfGridFs } from "../../../control-plane/storage/gridfs-migration.ts";
import { piecesPath } from "../../../schemas/protocol/pieces.ts";
import { bytesOf, cutPage, encodeList, pieceId } from "../../../system/pieces/chunking.ts";
import { decodeBody, encodeBody } from "../../../system/pieces/frames.ts";
import { digestOf, http, labOn, sha256Of, upload } from "../../support/raw-host.ts";
import { anotherDatabase } from "../../support/server.ts";
import { sharedServer } from "../../support/shared-server.ts";

const MIB = 2 ** 20;
const NOTHING_NEEDED = new Set();
const server = await sharedServer(test);
const plain = (data) => ({ data, deflated: false });
const soon = () => new Date(Date.now() + 60_000);

async function call(step, fields, { pieces = [], as = undefined, taskId = undefined } = {}) {
  const response = await http(server, "POST", piecesPath(step, taskId), { as, body: await encodeBody(fields, pieces) });
  if (!response.ok) return response.json();
  return JSON.parse((await decodeBody([Buffer.from(await response.arrayBuffer())], MIB)).head);
}

/** The requests that upload one page, under its own digest or another. */
function partsOf(content, digest = digestOf(content)) {
  const page = cutPage(content, 0);
  return {
    digest,
    pages: [{ ...digest, page: 0, offset: 0, list: encodeList(page.pieces).toString("base64") }],
    pieces: page.pieces.map((piece) => plain(bytesOf(page, piece))),
  };
}

async function newStore(t, disk?) {
  const client = new MongoClient(anotherDatabase(server), { ignoreUndefined: true });
  t.teardown(() => client.close());
  const db = client.db();
  const store = await FileStore.open(db, disk);
  return {
    db,
    store,
    put: (owner, content) => store.put(owner, sha256Of(content), [content]),
    async read(owner, content) {
      const [file] = (await store.find(owner, [digestOf(content)])).values();
      const chunks = [];
      for await (const chunk of store.content(file)) chunks.push(chunk);
      return Buffer.concat(chunks);
    },
    async left() {
      const counts = ["files", "file_pages", "file_pieces"].map((name) => db.collection(name).countDocuments());
      const usage = await db.collection("file_usage").find().toArray();
      return [...(await Promise.all(counts)), usage.reduce((sum, { bytes }) => sum + bytes, 0)];
    },
  };
}

test("another owner's pieces are neither revealed nor usable", async (t) => {
  const content = randomBytes(100_000);
  const { digest, pages, pieces } = partsOf(content);
  const lab = labOn(t, server);
  const host = await lab.host();
  await upload(server, content);
  t.deepEqual(await call("offer", { pages }), { missing: [[]] });

  const own = await lab.submit();
  await host.start();
  const asHost = { as: host, taskId: own.task_id };
  t.deepEqual(await call("offer", { pages }, asHost), { missing: [[...pieces.keys()]] });
  t.deepEqual(await call("verify", { files: [digest] }, asHost), { files: [{ state: "incomplete", offset: 0 }] });
  const other = await lab.submit({ files: { image: digest } });
  for (const taskId of [own.task_id, other.task_id]) {
    for (const step of ["list", "fetch"]) {
      const reply = await call(step, { pages: [{ ...digest, page: 0, wanted: [0] }] }, { as: host, taskId });
      t.like(reply, { error: { code: "not_found" } });
    }
  }
  t.like(await call("offer", { pages }, { as: host }), { error: { code: "forbidden" } });
});

test("a piece is refused unless it is listed and within its limit, and a file unless it has its SHA-256", async (t) => {
  const { digest, pages, pieces } = partsOf(randomBytes(50_000), digestOf(randomBytes(50_000)));
  await call("offer", { pages });
  const swollen = { data: deflateRawSync(Buffer.alloc(16 * MIB)), deflated: true };
  for (const piece of [plain(randomBytes(20_000)), swollen, { data: randomBytes(100), deflated: true }])
    t.like(await call("store", { pages }, { pieces: [piece] }), { error: { code: "invalid_request" } });
  t.deepEqual(await call("store", { pages }, { pieces }), {});
  t.regex((await call("verify", { files: [digest] })).error.message, /does not match its SHA-256/);
  t.deepEqual(await server.admin.request("files/keep", digest), { stored: false });
});

test("a piece is refused if it is larger than its list says", async (t) => {
  const piece = randomBytes(10_000);
  const list = encodeList([{ id: pieceId(piece), size: 1 }]).toString("base64");
  const pages = [{ size: 1, sha256: sha256Of(piece), page: 0, offset: 0, list }];
  t.deepEqual(await call("offer", { pages }), { missing: [[0]] });
  t.like(await call("store", { pages }, { pieces: [plain(piece)] }), { error: { code: "invalid_request" } });
});

test("files whose one request unpacks to more than a page are stored whole", async (t) => {
  const block = () => Buffer.concat([randomBytes(16), Buffer.alloc(60_000)]);
  const files = [1, 2].map(() => partsOf(Buffer.concat(Array.from({ length: 60 }, block))));
  const pages = files.flatMap((file) => file.pages);
  const pieces = files
    .flatMap((file) => file.pieces)
    .map(({ data }) => ({ data: deflateRawSync(data), deflated: true }));
  await call("offer", { pages });
  t.deepEqual(await call("store", { pages }, { pieces }), {});
  await call("verify", { files: files.map(({ digest }) => digest) });
  for (const { digest } of files) t.deepEqual(await server.admin.request("files/keep", digest), { stored: true });
});

test("a list of pieces that are too small, or that do not fill their page, is refused", async (t) => {
  const digest = digestOf(randomBytes(100_000));
  for (const sizes of [[], [50_000], [60_000, 60_000], Array(100).fill(1000)]) {
    const list = encodeList(sizes.map((size) => ({ id: "00".repeat(16), size }))).toString("base64");
    const reply = await call("offer", { pages: [{ ...digest, page: 0, offset: 0, list }] });
    t.like(reply, { error: { code: "invalid_request" } });
  }
});

test("a compressed part of a log cannot swell past a request's limit", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host();
  await lab.submit();
  const part = {
    stream: "stdout",
    encoding: "deflate",
    data: deflateRawSync(Buffer.alloc(600_000)).toString("base64"),
  };
  const log = { ...(await host.start()), offset: 0 };
  t.like(await host.link.ask("log", { ...log, parts: [part, part] }), { error: { code: "invalid_request" } });
  t.like(await host.link.call("log", { ...log, parts: [part] }), { offset: 600_000 });
});

test("a piece stays while any file needs it, and then goes", async (t) => {
  const { store, put, read, left } = await newStore(t);
  const shared = randomBytes(300_000);
  const [old, young] = [shared, Buffer.concat([shared, randomBytes(100_000)])];
  await put("k_a", old);
  await put("k_a", young);
  await store.removeUnusedSince(soon(), new Set([sha256Of(young)]));
  t.false(await store.keep("k_a", sha256Of(old)));
  t.true(young.equals(await read("k_a", young)));
  await store.removeUnusedSince(soon(), NOTHING_NEEDED);
  t.deepEqual(await left(), [0, 0, 0, 0]);
});

test("an upload at any step of another server's sweep keeps the pieces that it shares", async (t) => {
  const shared = randomBytes(60_000);
  const young = Buffer.concat([shared, randomBytes(10)]);
  for (let step = 0, reached = true; reached; step++) {
    const { db, put, read } = await newStore(t);
    await put("k_a", shared);
    let calls = 0;
    const interrupting = (collection) =>
      new Proxy(collection, {
        get: (target, name) =>
          /^(update|delete|findOne)/.test(name)
            ? async (...args) => {
                if (calls++ === step) await put("k_a", young);
                return target[name](...args);
              }
            : target[name].bind(target),
      });
    const sweeper = await FileStore.open({ collection: (name) => interrupting(db.collection(name)) });
    await sweeper.removeUnusedSince(soon(), new Set([sha256Of(young)]));
    reached = calls > step;
    if (reached) t.true(young.equals(await read("k_a", young)), `at step ${step}`);
  }
});

test("an unfinished upload outlasts retention, until it has been left for a day", async (t) => {
  const { store, left } = await newStore(t);
  const uploads = new FileUploads(store);
  const { pages, pieces } = partsOf(randomBytes(200_000));
  await uploads.offer("k_a", pages);
  await uploads.store("k_a", pages, pieces.slice(1));
  await store.removeUnusedSince(soon(), NOTHING_NEEDED);
  t.deepEqual(await uploads.offer("k_a", pages), [[0]]);
  await store.records.updateMany({}, { $set: { used_at: new Date(Date.now() - 25 * 3_600_000) } });
  await store.removeUnusedSince(new Date(0), NOTHING_NEEDED);
  t.deepEqual(await left(), [0, 0, 0, 0]);
});

test("an upload's steps can go to different servers", async (t) => {
  const { store, read } = await newStore(t);
  const [one, other] = [new FileUploads(store), new FileUploads(store)];
  const content = randomBytes(200_000);
  const { digest, pages, pieces } = partsOf(content);
  await one.offer("k_a", pages);
  await one.store("k_a", pages, pieces.slice(2));
  t.deepEqual(await one.verify("k_a", [digest]), [{ state: "incomplete", offset: 0 }]);
  await other.store("k_a", pages, pieces.slice(0, 2));
  t.deepEqual(await one.verify("k_a", [digest]), [{ state: "stored", offset: content.length }]);
  t.true(content.equals(await read("k_a", content)));
});

test("what a server remembers of an upload counts for nothing once another has dropped it", async (t) => {
  const { store, read, left } = await newStore(t);
  const [one, other] = [new FileUploads(store), new FileUploads(store)];
  const content = randomBytes(200_000);
  const { digest, pages, pieces } = partsOf(content);
  const drop = async () => store.remove({ _id: (await store.records.findOne())._id });
  await one.offer("k_a", pages);
  await drop();
  await t.throwsAsync(one.store("k_a", pages, pieces), { code: "unavailable" });
  t.deepEqual(await left(), [0, 0, 0, 0]);

  await one.offer("k_a", pages);
  await one.store("k_a", pages, pieces);
  await drop();
  await other.offer("k_a", pages);
  t.deepEqual(await one.verify("k_a", [digest]), [{ state: "incomplete", offset: 0 }]);
  await other.store("k_a", pages, pieces);
  t.like(await one.verify("k_a", [digest]), [{ state: "stored" }]);
  t.true(content.equals(await read("k_a", content)));
});

function diskOf(roomBytes) {
  let written = 0;
  return {
    room: async () => roomBytes - written,
    require: async () => {},
    async write(bytes, _content, write) {
      const result = await write();
      written += bytes;
      return result;
    },
  };
}

test("outputs count against the key of their task, on whichever host, and leave other keys their share", async (t) => {
  const { put } = await newStore(t, diskOf(4 * MIB));
  await put(outputOwner("k_greedy", "h_a"), randomBytes(1.5 * MIB));
  for (const owner of ["k_greedy", outputOwner("k_greedy", "h_b")])
    await t.throwsAsync(put(owner, randomBytes(800_000)), { message: /k_greedy take 1.5 MiB/ });
  await put(outputOwner("k_other", "h_a"), randomBytes(800_000));
});

test("a host's upload is counted for the key that submitted the task", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host();
  await lab.submit();
  await upload(server, randomBytes(1000), host, await host.start());
  t.deepEqual(await server.db.collection("file_usage").distinct("_id"), [server.admin.profile.key_id]);
});

test("uploads that are begun and never sent count against the share", async (t) => {
  const { store, left } = await newStore(t);
  await new FileUploads(store).verify("k_a", [digestOf("one"), digestOf("two")]);
  t.deepEqual(await left(), [2, 0, 0, 1024]);
});

test("of uploads that do not fit together, those that do are admitted and finish", async (t) => {
  const { store } = await newStore(t, diskOf(2 * MIB));
  const uploads = new FileUploads(store);
  const files = Array.from({ length: 8 }, () => partsOf(randomBytes(400_000)));
  const offers = await Promise.allSettled(files.map(({ pages }) => uploads.offer("k_a", pages)));
  const admitted = files.filter((_, index) => offers[index].status === "fulfilled");
  t.is(admitted.length, 2);
  for (const { pages, pieces, digest } of admitted) {
    await uploads.store("k_a", pages, pieces);
    t.like(await uploads.verify("k_a", [digest]), [{ state: "stored" }]);
  }
  await t.notThrowsAsync(uploads.offer("k_a", partsOf(randomBytes(100_000)).pages));
});

test("an owner gets half of the space that it could use, and others still get theirs", async (t) => {
  const { store, put } = await newStore(t, diskOf(4 * MIB));
  await put("k_greedy", randomBytes(1.5 * MIB));
  const tooMuch = randomBytes(800_000);
  const refusal = { code: "conflict", message: /k_greedy take 1.5 MiB.*its share of 2 MiB/ };
  await t.throwsAsync(new FileUploads(store).offer("k_greedy", partsOf(tooMuch).pages), refusal);
  await t.throwsAsync(put("k_greedy", tooMuch), refusal);
  await put("k_other", tooMuch);
  t.is(await store.records.countDocuments(), 2);
});

test("a restore drops a file that lacks a piece, and whatever no file needs", async (t) => {
  const { db, store, put, read, left } = await newStore(t);
  const [whole, holed, recordless] = [randomBytes(100_000), randomBytes(100_000), randomBytes(100_000)];
  await put("k_a", whole);
  const expected = await left();
  await put("k_a", holed);
  await put("k_a", recordless);
  await db.collection("file_pieces").deleteOne({ data: partsOf(holed).pieces[0].data });
  await store.records.deleteOne({ sha256: sha256Of(recordless) });
  await store.repair();
  t.deepEqual(await left(), expected);
  t.true(whole.equals(await read("k_a", whole)));
});

test("files in GridFS are moved whole, with their owners and ages, also by two servers at once", async (t) => {
  const { db, store, read } = await newStore(t);
  const bucket = new GridFSBucket(db, { chunkSizeBytes: 4 * MIB });
  const contents = [randomBytes(4 * MIB + 5), Buffer.alloc(0), Buffer.from("small")];
  const used_at = new Date("2026-01-01");
  for (const content of contents) {
    const stream = bucket.openUploadStream(sha256Of(content), { metadata: { owner: "k_a", used_at } });
    await new Promise((resolve) => stream.end(content, resolve));
  }
  await Promise.all([moveFilesOutOfGridFs(db), moveFilesOutOfGridFs(db)]);
  for (const content of contents) t.true(content.equals(await read("k_a", content)));
  t.deepEqual(await store.records.distinct("used_at"), [used_at]);
  t.deepEqual(await db.listCollections({ name: /^fs\./ }).toArray(), []);
});

test("the move out of GridFS stops before the disk fills, loses nothing, and goes on once there is room", async (t) => {
  const { db, read } = await newStore(t);
  const content = randomBytes(100_000);
  const metadata = { owner: "k_a", used_at: new Date() };
  const stream = new GridFSBucket(db).openUploadStream(sha256Of(content), { metadata });
  await new Promise((resolve) => stream.end(content, resolve));
  const command = db.command.bind(db);
  let freeBytes = 40 * MIB;
  db.command = async (request) =>
    request.dbStats ? { fsTotalSize: 1024 * MIB, fsUsedSize: 1024 * MIB - freeBytes } : command(request);
  await t.throwsAsync(moveFilesOutOfGridFs(db), { message: /only 40 MiB free. Make 544 MiB free/ });
  freeBytes = 544 * MIB;
  await moveFilesOutOfGridFs(db);
  t.true(content.equals(await read("k_a", content)));
});
