import { randomBytes } from "node:crypto";
import { mkdirSync, readdirSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { request } from "node:http";
import { join } from "node:path";
import test from "ava";
import { tempDir, until } from "../../support/process.ts";
import { codeOf, random } from "../../support/raw-client.ts";
import { digestOf, http, labOn, logOf, part, sha256Of, upload } from "../../support/raw-host.ts";
import { ownServer, sharedServer } from "../../support/shared-server.ts";

const MIB = 1024 * 1024;
const server = await sharedServer(test);
const fetchFile = ({ task_id }, { sha256 }, as?, from = server) =>
  http(from, "GET", `/v1/tasks/${task_id}/files/${sha256}`, { as });
const count = (name, of = server) => of.db.collection(name).countDocuments();

/** A finished task whose host produced these files. */
async function producing(t, contents) {
  const lab = labOn(t, server);
  const host = await lab.host();
  const task = await lab.submit();
  const lease = await host.start();
  const files = [];
  for (const [path, content] of Object.entries(contents))
    files.push({ path, ...(await upload(server, content, host, lease)) });
  await host.link.call("result", { ...lease, outcome: "succeeded", files });
  return lab.get(task);
}

test.serial("an upload that does not match its name, or breaks off, leaves nothing", async (t) => {
  const body = randomBytes(9 * MIB);
  const wrong = await http(server, "PUT", `/v1/files/${sha256Of("other")}`, { body });
  t.like([wrong.status, await wrong.json()], [400, { error: { code: "invalid_request" } }]);
  t.is(await count("file_pieces"), 0);

  const { key_id, secret } = server.admin.profile;
  const headers = { authorization: `Bearer ${key_id}.${secret}`, "content-length": 2 * body.length };
  const cut = request(`http://127.0.0.1:${server.httpPort}/v1/files/${sha256Of(body)}`, { method: "PUT", headers });
  cut.on("error", () => {}).write(body);
  await until(() => count("file_pieces"));
  cut.destroy();
  await until(async () => (await count("files")) === 0);
  t.deepEqual([await count("file_pieces"), await count("file_pages")], [0, 0]);
  t.notRegex(server.process.stderr(), /unexpected/);
});

test("inputs of any size arrive whole, and are uploaded once", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host();
  for (const size of [0, 1, 4 * MIB, 8 * MIB + 1]) {
    const path = join(tempDir(), "app.bin");
    const content = randomBytes(size);
    writeFileSync(path, content);
    const image = await server.admin.upload(path);
    t.deepEqual(image, { ...digestOf(content), filename: "app.bin" });
    await server.admin.upload(path, { onProgress: () => t.fail("It was sent again.") });
    const task = await lab.submit({ files: { image } });
    t.deepEqual((await host.claim(60_000)).files, { image });
    t.true(content.equals(Buffer.from(await (await fetchFile(task, image, host)).arrayBuffer())), `${size} bytes`);
    await host.work();
  }
});

test("a host reads only the inputs of a task that it holds, and a hash grants nothing", async (t) => {
  const lab = labOn(t, server);
  const [holder, stranger] = [await lab.host(), await lab.host()];
  const image = await upload(server, random());
  const task = await lab.submit({ files: { image } });
  const answer = (...target) => fetchFile(...target).then(async (response) => [response.status, await response.text()]);
  const none = await answer({ task_id: "t_none" }, image, stranger);
  t.is(none[0], 404);
  t.deepEqual(await answer(task, image, holder), none);
  const lease = await holder.start();
  t.is((await answer(task, image, holder))[0], 200);

  const own = await lab.submit();
  const ownLease = await stranger.start();
  t.deepEqual(await answer(task, image, stranger), none);
  t.deepEqual(await answer(own, image, stranger), none);
  t.is(codeOf(await stranger.finish(ownLease, { files: [{ path: "stolen", ...image }] })), "invalid_request");
  await t.throwsAsync(upload(server, "planted", stranger, lease), { message: /not_found/ });
  await t.throwsAsync(upload(server, "planted", stranger), { message: /forbidden/ });
  t.is((await fetchFile(task, image, { ...holder, secret: stranger.secret })).status, 401);

  await holder.finish(lease);
  t.deepEqual(await answer(task, image, holder), none);
  await t.throwsAsync(upload(server, "afterwards", holder, lease), { message: /not_found/ });
});

test("outputs are saved under their paths", async (t) => {
  const contents = { "report.xml": random(), "deep/er/ü b.txt": random(), empty: "" };
  const out = join(tempDir(), "new");
  await server.admin.download(await producing(t, contents), out);
  for (const [path, content] of Object.entries(contents)) t.is(readFileSync(join(out, path), "utf8"), content);
  t.deepEqual(readdirSync(out), ["deep", "empty", "report.xml"]);
});

test("a name that could leave the folder is refused by the server, and again by the client", async (t) => {
  const task = await producing(t, { fine: "content" });
  const lab = labOn(t, server);
  const host = await lab.host();
  await lab.submit();
  const lease = await host.start();
  const file = await upload(server, "content", host, lease);
  const root = tempDir();
  for (const path of ["../x", "a/../../x", join(root, "x"), "..\\x", "C:\\x", "a//b", ".", ".. ", "a\0b", "a\nb", ""]) {
    t.is(codeOf(await host.finish(lease, { files: [{ path, ...file }] })), "invalid_request", path);
    task.attempts[0].files[0].path = path;
    await t.throwsAsync(server.admin.download(task, join(root, "out")), { message: /could lead out/ });
  }
  t.deepEqual(readdirSync(root), []);
});

test("a link in the folder is never written through", async (t) => {
  const [out, outside] = [tempDir(), tempDir()];
  writeFileSync(join(outside, "precious"), "mine");
  symlinkSync(join(outside, "precious"), join(out, "file"));
  mkdirSync(join(out, "real"));
  symlinkSync(outside, join(out, "real/folder"));
  const task = await producing(t, { file: "theirs", "real/folder/sub/precious": "theirs" });
  await t.throwsAsync(server.admin.download(task, out), { message: /is a link/ });
  t.deepEqual([readdirSync(outside), readFileSync(join(outside, "precious"), "utf8")], [["precious"], "mine"]);
});

test("a download that does not match its SHA-256 is discarded", async (t) => {
  const task = await producing(t, { report: "as sent" });
  await server.db
    .collection("file_pieces")
    .updateOne({ data: Buffer.from("as sent") }, { $set: { data: Buffer.from("damaged") } });
  const out = tempDir();
  await t.throwsAsync(server.admin.download(task, out), { message: /does not match/ });
  t.deepEqual(readdirSync(out), []);
});

test("old logs and files go, a waiting task's inputs stay, and history stays unless the operator says", async (t) => {
  const own = await ownServer(t, server, "--keep-files", "3s");
  const lab = labOn(t, own);
  const host = await lab.host();
  const needed = await upload(own, "needed");
  const waiting = await lab.submit({ selector: "board=rare", files: { needed } });
  const spent = await upload(own, "spent");
  const done = await lab.submit({ files: { spent } });
  const lease = await host.start();
  await host.link.call("log", { ...lease, offset: 0, parts: [part("words")] });
  await host.finish(lease);
  await until(async () => (await count("logs", own)) === 0 && (await count("file_pieces", own)) === 1);
  t.regex(await logOf(own, done), /no longer keeps/);
  t.regex(await (await fetchFile(done, spent, undefined, own)).text(), /no longer keeps/);
  t.is(await (await fetchFile(waiting, needed, undefined, own)).text(), "needed");
  t.like(await lab.get(done), { state: "succeeded" });

  await own.stop();
  await own.start(["--keep-tasks", "1s"]);
  await until(async () => (await count("tasks", own)) === 1);
  t.like(await lab.get(waiting), { state: "queued" });
});
