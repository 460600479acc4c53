import { execFileSync, spawnSync } from "node:child_process";
import { createHash } from "node:crypto";
import { once } from "node:events";
import * as fs from "node:fs";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { dirname, join } from "node:path";
import ava, { type ExecutionContext } from "ava";
import { MongoClient } from "mongodb";
import { cacheDir } from "../../../cli/options.ts";
import { startPrivateMongod } from "../../../control-plane/mongod/index.ts";
import { findProgram } from "../../../control-plane/mongod/program.ts";
import { DEFAULT_VERSION } from "../../../control-plane/mongod/version.ts";
import { Problem } from "../../../schemas/errors.ts";
import { runMuster, spawnMuster, tempDir, until } from "../../support/process.ts";

// These tests change PATH and the environment.
const test = ava.serial;
const originalEnv = { ...process.env };
const real = await findProgram(DEFAULT_VERSION, { dataDir: "", cacheDir, report: console.error });

test.afterEach.always(() => {
  for (const name of Object.keys(process.env)) delete process.env[name];
  Object.assign(process.env, originalEnv);
});

async function start(t: ExecutionContext, settings = {}) {
  const lines: string[] = [];
  const all = { dataDir: tempDir(), cacheDir, report: (line: string) => void lines.push(line), ...settings };
  const mongod = await startPrivateMongod(all);
  t.teardown(mongod.stop);
  return { ...mongod, ...all, lines };
}

async function notes(t: ExecutionContext, uri: string) {
  const client = new MongoClient(uri, { writeConcern: { j: true } });
  t.teardown(() => client.close());
  return client.db("muster").collection("notes");
}

const socketOf = (uri: string) => decodeURIComponent(/@([^/]+)/.exec(uri)[1]);
/** mongod keeps its process id here, and empties the file when it stops cleanly. */
const mongodPid = (dataDir: string) => Number(fs.readFileSync(join(dataDir, "mongodb/data/mongod.lock"), "utf8"));

/** The live processes in a mongod's group: itself and its watcher. */
function groupOf(pid: number) {
  const rows = execFileSync("/bin/ps", ["-A", "-o", "pid=,pgid=,stat="], { encoding: "utf8" }).trim().split("\n");
  return rows
    .map((row) => row.trim().split(/\s+/))
    .filter(([, group, state]) => Number(group) === pid && !state?.startsWith("Z"))
    .map(([member]) => Number(member));
}

const script = (body: string) => `#!/bin/sh\nPATH='${originalEnv.PATH}'\n${body}\n`;
const realMongod = `exec '${real.path}' "$@"`;
const claiming = (version: string, otherwise: string) =>
  `[ "$1" = --version ] && echo "db version v${version}" && exit\n${otherwise}`;

/** Leaves only these shell scripts on PATH. */
function setPath(programs: Record<string, string>) {
  const folder = tempDir();
  for (const [name, body] of Object.entries(programs)) {
    fs.writeFileSync(join(folder, name), script(body), { mode: 0o755 });
  }
  process.env.PATH = folder;
}

/** A download site on loopback. Its archive holds a script that runs the real mongod. */
async function startMirror(t: ExecutionContext, mongod = realMongod) {
  const folder = tempDir();
  fs.mkdirSync(join(folder, "mongodb/bin"), { recursive: true });
  fs.writeFileSync(join(folder, "mongodb/bin/mongod"), script(mongod), { mode: 0o755 });
  const archive = spawnSync("tar", ["-czf", "-", "-C", folder, "mongodb"], { env: originalEnv }).stdout;
  const mirror = { behaviour: "serve" as "serve" | "refuse" | "stall" | "corrupt", downloads: [] as string[] };
  const server = createServer(({ url = "" }, response) => {
    if (url.endsWith(".md5")) return void response.end(createHash("md5").update(archive).digest("hex"));
    mirror.downloads.push(url);
    if (mirror.behaviour === "refuse") response.writeHead(404).end();
    else if (mirror.behaviour === "corrupt") response.end("<html>Sign in to this network</html>");
    else if (mirror.behaviour === "serve") response.end(archive);
    else response.writeHead(200, { "content-length": archive.length }).write(archive.subarray(0, 50));
  }).listen(0, "127.0.0.1");
  await once(server, "listening");
  t.teardown(() => void server.close().closeAllConnections());
  for (const name of Object.keys(process.env)) if (/proxy$|^MONGOMS_/i.test(name)) delete process.env[name];
  process.env.MONGOMS_DOWNLOAD_MIRROR = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
  process.env.MONGOMS_USE_HTTP = "true";
  return mirror;
}

async function startRealServer(t: ExecutionContext, dataDir: string) {
  const server = spawnMuster(serverArgs(dataDir));
  t.teardown(() => server.stop());
  await server.waitFor(/ready/i);
  return server;
}

const serverArgs = (dataDir: string) => ["server", "--data-dir", dataDir, "--port", "0", "--http-port", "0"];

for (const [kind, name] of Object.entries({
  plain: "Plain",
  "too long for a socket": "long".repeat(40),
  "full of spaces and signs": "my données, 100% $HOME 'a' #1",
})) {
  test(`data lasts across a clean restart, behind a private socket, in a folder whose path is ${kind}`, async (t) => {
    const dataDir = join(tempDir(), name);
    const first = await start(t, { dataDir });
    const collection = await notes(t, first.uri);
    await collection.insertOne({ text: "kept" });
    t.is(fs.statSync(dirname(socketOf(first.uri))).mode & 0o777, 0o700);
    await collection.db.client.close();
    await first.stop();
    t.is(mongodPid(dataDir), 0);
    t.false(fs.existsSync(socketOf(first.uri)));

    const second = await start(t, { dataDir });
    t.like(await (await notes(t, second.uri)).findOne(), { text: "kept" });
  });
}

test("mongod listens on its socket and nowhere else", async (t) => {
  const { uri, dataDir, stop } = await start(t);
  await (await new MongoClient(uri).connect()).close();
  await stop();
  const log = fs.readFileSync(join(dataDir, "mongodb/mongod.log"), "utf8").trim().split("\n");
  const listening = log.map((line) => JSON.parse(line)).filter(({ msg }) => msg === "Listening on");
  t.deepEqual(
    listening.map(({ attr }) => attr.address),
    [socketOf(uri)],
  );
});

test("whoever reaches the socket without the password can neither read, write nor make a user", async (t) => {
  const { uri } = await start(t);
  const stranger = await notes(t, `mongodb://${encodeURIComponent(socketOf(uri))}`);
  const refused = { message: /requires authentication/ };
  await t.throwsAsync(stranger.findOne(), refused);
  await t.throwsAsync(stranger.insertOne({}), refused);
  await t.throwsAsync(stranger.db.admin().command({ createUser: "me", pwd: "x", roles: ["root"] }), refused);
});

test("data opens whether its password never existed, was damaged or was left open to others", async (t) => {
  const { uri, dataDir, stop } = await start(t, { passwordless: true });
  const collection = await notes(t, uri);
  await collection.insertOne({ text: "kept" });
  await collection.db.client.close();
  await stop();
  const file = join(dataDir, "mongodb/password");
  for (const harm of [
    () => t.false(fs.existsSync(file)),
    () => fs.writeFileSync(file, ""),
    () => fs.chmodSync(file, 0o644),
  ]) {
    harm();
    const again = await start(t, { dataDir });
    const reopened = await notes(t, again.uri);
    t.like(await reopened.findOne(), { text: "kept" });
    await reopened.db.client.close();
    await again.stop();
  }
});

test("a password in --mongodb-uri does not stay in the server's command line", async (t) => {
  const { uri } = await start(t);
  const server = spawnMuster([...serverArgs(tempDir()), "--mongodb-uri", uri]);
  t.teardown(() => server.stop());
  await server.waitFor(/ready/i);
  const command = execFileSync("/bin/ps", ["-ww", "-o", "command=", "-p", `${server.child.pid}`], { encoding: "utf8" });
  t.regex(command, /--data-dir/);
  t.notRegex(command, /mongodb:/);
});

test("a killed mongod comes back on the same socket, with every acknowledged write", async (t) => {
  const { uri, dataDir, lines } = await start(t);
  const collection = await notes(t, uri);
  await collection.insertOne({ text: "kept" });
  const pid = mongodPid(dataDir);
  process.kill(pid, "SIGKILL");
  await until(async () => lines.length === 2);
  t.regex(lines.join("\n"), /stopped unexpectedly \(SIGKILL\).*\nMongoDB is running again/);
  t.like(await collection.findOne(), { text: "kept" });
  t.deepEqual(groupOf(pid), []);
});

test("a mongod that cannot come back is tried at growing intervals, until it is stopped", async (t) => {
  setPath({ mongod: realMongod });
  const { dataDir, lines, stop } = await start(t);
  setPath({ mongod: claiming(real.version, "echo 'No space left on device'; exit 1") });
  process.kill(mongodPid(dataDir), "SIGKILL");
  await until(async () => lines.length >= 3);
  await stop();
  t.regex(lines[1] ?? "", /No space left on device.*again in 0.2 s/);
  t.regex(lines[2] ?? "", /again in 0.4 s/);
});

test("damaged data gets mongod's own reason and the path of its log", async (t) => {
  const { dataDir, stop } = await start(t);
  await stop();
  fs.writeFileSync(join(dataDir, "mongodb/data/WiredTiger.turtle"), "damaged");
  await t.throwsAsync(start(t, { dataDir }), { instanceOf: Problem, message: /WiredTiger.*mongod\.log/ });
});

test("an overgrown log is set aside", async (t) => {
  const dataDir = tempDir();
  const log = join(dataDir, "mongodb/mongod.log");
  fs.mkdirSync(dirname(log));
  fs.writeFileSync(log, Buffer.alloc(9_000_000));
  await start(t, { dataDir });
  t.is(fs.statSync(`${log}.1`).size, 9_000_000);
  t.true(fs.statSync(log).size < 1_000_000);
});

test("a mongod 8 on PATH is used, and nothing is installed", async (t) => {
  const mirror = await startMirror(t);
  setPath({ mongod: realMongod });
  const mongod = await start(t, { cacheDir: tempDir() });
  t.deepEqual([mongod.lines, mirror.downloads, fs.readdirSync(mongod.cacheDir)], [[], [], []]);
});

test("servers that start together on an empty cache download once, passing over a mongod 7 on PATH", async (t) => {
  const mirror = await startMirror(t);
  setPath({ mongod: claiming("7.0.14", "exit 1") });
  const cacheDir = tempDir();
  const started = await Promise.all([1, 2, 3].map(() => start(t, { cacheDir })));
  t.is(mirror.downloads.length, 1);
  t.true(mirror.downloads[0]?.endsWith(`-${DEFAULT_VERSION}.tgz`));
  t.is(started.flatMap(({ lines }) => lines).filter((line) => line.startsWith("Installed MongoDB 8.0")).length, 1);
});

test("data stays with the series that made it when PATH changes", async (t) => {
  const mirror = await startMirror(t, claiming("8.2.1", realMongod));
  setPath({ mongod: claiming("8.2.1", realMongod) });
  const { dataDir, stop } = await start(t);
  await stop();
  setPath({ mongod: claiming("8.3.0", "exit 62") });
  await start(t, { dataDir, cacheDir: tempDir() });
  t.regex(mirror.downloads.join(), /-8\.2\.1\.tgz$/);
});

test("data from a newer Muster, or of unknown version, is refused", async (t) => {
  const { dataDir, stop } = await start(t);
  await stop();
  fs.writeFileSync(join(dataDir, "mongodb/version.json"), '{"format":2}');
  await t.throwsAsync(start(t, { dataDir }), { instanceOf: Problem, message: /newer Muster/ });
  fs.writeFileSync(join(dataDir, "mongodb/version.json"), "");
  await t.throwsAsync(start(t, { dataDir }), { instanceOf: Problem, message: /version\.json is unreadable/ });
});

for (const tool of ["micromamba", "conda"]) {
  test(`${tool} is asked for the 8.0 series from conda-forge alone`, async (t) => {
    const mirror = await startMirror(t);
    const record = join(tempDir(), "arguments");
    setPath({ mongod: realMongod });
    const program = join(process.env.PATH ?? "", "mongod");
    setPath({ [tool]: `echo "$*" > '${record}'; mkdir -p "$5/bin"; cp '${program}' "$5/bin"` });
    await start(t, { cacheDir: tempDir() });
    t.regex(fs.readFileSync(record, "utf8"), /--override-channels --channel conda-forge mongodb=8\.0\n$/);
    t.deepEqual(mirror.downloads, []);
  });
}

test("a failed install gives one message, with each cause and the ways out", async (t) => {
  (await startMirror(t)).behaviour = "refuse";
  setPath({ micromamba: "echo 'nothing provides mongodb' >&2; exit 1" });
  await t.throwsAsync(start(t, { cacheDir: tempDir() }), {
    instanceOf: Problem,
    message: /^Cannot install MongoDB 8\.0\..*nothing provides mongodb.*404.*on PATH.*--mongodb-uri\.$/,
  });
});

test("neither an interrupted nor a corrupt download poisons the cache", async (t) => {
  const mirror = await startMirror(t);
  setPath({});
  const cacheDir = tempDir();

  mirror.behaviour = "stall";
  const interrupt = new AbortController();
  const interrupted = t.throwsAsync(start(t, { cacheDir, signal: interrupt.signal }), { message: "Interrupted" });
  await until(async () => mirror.downloads.length === 1);
  interrupt.abort(new Error("Interrupted"));
  await interrupted;

  const killed = spawnMuster(serverArgs(tempDir()), { env: { XDG_CACHE_HOME: cacheDir, HOME: cacheDir } });
  t.teardown(() => killed.stop("SIGKILL"));
  await until(async () => mirror.downloads.length === 2);
  await killed.stop("SIGKILL");
  const itsCache = join(cacheDir, process.platform === "darwin" ? "Library/Caches/muster" : "muster");
  t.true(fs.existsSync(join(itsCache, "mongodb-8.0.partial")));

  mirror.behaviour = "corrupt";
  await t.throwsAsync(start(t, { cacheDir: itsCache }), { instanceOf: Problem, message: /MD5/ });

  mirror.behaviour = "serve";
  await start(t, { cacheDir: itsCache });
  t.deepEqual(fs.readdirSync(itsCache).sort(), ["code", "mongodb-8.0", "mongodb-8.0.lock"]);
});

test("a processor that cannot run MongoDB is named as the cause, and costs one download", async (t) => {
  const mirror = await startMirror(t, "ulimit -c 0; kill -ILL $$");
  setPath({});
  const cacheDir = tempDir();
  const expected = { instanceOf: Problem, message: /processor cannot run MongoDB.*AVX.*--mongodb-uri/ };
  await t.throwsAsync(start(t, { cacheDir }), expected);
  await t.throwsAsync(start(t, { cacheDir }), expected);
  t.is(mirror.downloads.length, 1);

  setPath({ mongod: claiming(real.version, "ulimit -c 0; kill -ILL $$") });
  await t.throwsAsync(start(t, { cacheDir }), expected);
});

test("a second server is refused by name, and the first stops its mongod cleanly on SIGINT", async (t) => {
  const dataDir = tempDir();
  const first = await startRealServer(t, dataDir);
  const pid = mongodPid(dataDir);
  const second = await runMuster(serverArgs(dataDir));
  t.not(second.code, 0);
  t.true(second.stderr.includes(`(process ${first.child.pid}) is using ${dataDir}`), second.stderr);
  t.is(mongodPid(dataDir), pid);
  // A terminal sends Ctrl-C to the server's process group, so mongod must lead one of its own.
  t.true(groupOf(pid).includes(pid));

  await first.stop("SIGINT");
  t.is(await first.exited, 0);
  t.is(mongodPid(dataDir), 0);
});

test("after kill -9 of the server its mongod stops cleanly", async (t) => {
  const dataDir = tempDir();
  const server = await startRealServer(t, dataDir);
  const pid = mongodPid(dataDir);
  await server.stop("SIGKILL");
  await until(async () => groupOf(pid).length === 0);
  t.is(mongodPid(dataDir), 0);
});

for (const [victims, choose] of Object.entries({
  "the server": () => [],
  "the server and mongod": (pid: number) => [pid],
  "the server and mongod's watcher": (pid: number) => groupOf(pid).filter((member) => member !== pid),
})) {
  test(`straight after kill -9 of ${victims}, the next start works`, async (t) => {
    const dataDir = tempDir();
    const server = await startRealServer(t, dataDir);
    const pid = mongodPid(dataDir);
    server.child.kill("SIGSTOP");
    for (const victim of choose(pid)) process.kill(victim, "SIGKILL");
    await server.stop("SIGKILL");

    await startRealServer(t, dataDir);
    t.false(groupOf(pid).includes(pid));
    t.true(groupOf(mongodPid(dataDir)).length > 0);
  });
}
