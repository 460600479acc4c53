import { once } from "node:events";
import { readFileSync, rmSync, statSync, writeFileSync } from "node:fs";
import { request } from "node:http";
import { join } from "node:path";
import test from "ava";
import { limits } from "../../../schemas/limits.ts";
import {
  asKey,
  bearer,
  httpUrl,
  logIn,
  loginCodeIn,
  newKey,
  newSession,
  overWebSocket,
  post,
} from "../../support/callers.ts";
import { runMuster, tempDir, until } from "../../support/process.ts";
import { asHost, codeOf, connack, dump, enrollHost, random } from "../../support/raw-client.ts";
import { apart } from "../../support/replication.ts";
import { ownServer, sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test, { env: { MUSTER_LOG_LEVEL: "debug" } });
const json = async (...words) => JSON.parse((await server.cli(...words, "--json")).stdout);
const statusWith = (value) => runMuster(["status"], { env: { MUSTER_PROFILE: value } });

test("keys create prints one line, which works in a variable or a file until the key is revoked", async (t) => {
  const { stdout } = await server.cli("keys", "create", "nightly", "--role", "runner", "--pool", "ci,lab");
  t.regex(stdout, /^musterprofile_[\w-]+\n$/);
  const file = join(tempDir(), "profile");
  writeFileSync(file, Buffer.from(`\uFEFF${stdout.replace(/.{76}/g, "$&\r\n")}`, "utf16le"));
  const forms = [stdout, `"${stdout.trim()}"`, file, readFileSync(server.profilePath, "utf8")];
  for (const { code, stderr } of await Promise.all(forms.map(statusWith))) t.is(code, 0, stderr);
  t.regex((await server.cli("keys", "list")).stdout, /nightly +runner +ci,lab/);
  t.truthy((await json("keys", "revoke", "nightly")).revoked_at);
  const refused = await statusWith(stdout);
  t.is(refused.code, 1);
  t.regex(refused.stderr, /^muster: This credential has been revoked.*\.\n$/);
});

test("a damaged profile in the variable is refused, and never quoted", async (t) => {
  const { line, profile } = await json("keys", "create", "damaged");
  const values = [
    line.slice(0, 200),
    line.slice(5),
    `export X=${line}`,
    profile.secret,
    JSON.stringify(profile).slice(1),
  ];
  for (const [index, { code, stderr }] of (await Promise.all(values.map(statusWith))).entries()) {
    t.is(code, 1);
    t.regex(stderr, /MUSTER_PROFILE names no file/);
    for (const piece of [line.slice(20, 40), profile.secret.slice(10, 30)]) t.false(stderr.includes(piece), `${index}`);
  }
});

test("a key cannot be a confined admin, have the pool *, or revoke itself", async (t) => {
  const ask = async (...request) => codeOf(await post(server, server.admin.profile, ...request));
  t.is(await ask("keys/create", { name: "a", role: "admin", pools: ["ci"] }), "invalid_request");
  t.is(await ask("keys/create", { name: "a", role: "viewer", pools: ["*"] }), "invalid_request");
  t.is(await ask("keys/create", { name: "a", role: "viewer", pools: [] }), "invalid_request");
  t.is(await ask("keys/revoke", server.admin.profile), "conflict");
});

test("revoking a key closes its MQTT, WebSocket and HTTP connections and its dashboard's, and no others", async (t) => {
  const [key, other] = [await newKey(server, "runner"), await newKey(server, "runner")];
  const session = await newSession(server, key);
  const links = [
    await asKey(server, key),
    await asKey(overWebSocket(server), key),
    await asKey(overWebSocket(server), session),
  ];
  const unaffected = await asKey(server, other);
  // The server asks for the body once it has admitted the request.
  const headers = { ...bearer(key), expect: "100-continue" };
  const upload = request(httpUrl(server, `/v1/files/${"0".repeat(64)}`), { method: "PUT", headers });
  upload.flushHeaders();
  await once(upload, "continue");
  const cut = once(upload, "error");
  await server.admin.request("keys/revoke", key);
  await Promise.all(links.map(({ closed }) => closed));
  t.is((await cut)[0].code, "ECONNRESET");
  t.is((await unaffected.call("keys/self")).key_id, other.key_id);
  await unaffected.end();
});

test("a login link works once, even in a race, and not after its time or its key's end", async (t) => {
  const { stdout } = await server.cli("dashboard");
  t.regex(stdout, new RegExp(`^http://127.0.0.1:${server.httpPort}/#login=\\S+\n$`));
  const tries = await Promise.all([1, 2, 3, 4].map(() => logIn(server, loginCodeIn(stdout))));
  t.deepEqual(tries.map(({ status }) => status).sort(), [200, 401, 401, 401]);

  const key = await newKey(server, "viewer");
  const newCode = async () => loginCodeIn((await post(server, key, "dashboard/link")).result.path);
  const [stale, session] = [await newCode(), await newSession(server, key)];
  await server.db.collection("logins").updateMany({ key_id: key.key_id }, { $set: { expires_at: new Date() } });
  t.is((await logIn(server, stale)).status, 401);
  t.is((await post(server, session, "keys/self")).status, 401);
  const orphan = await newCode();
  await server.admin.request("keys/revoke", key);
  t.is((await logIn(server, orphan)).status, 401);
});

test("logging out ends the session and its connections, and leaves the key", async (t) => {
  const key = await newKey(server, "viewer");
  const session = await newSession(server, key);
  const link = await asKey(overWebSocket(server), session);
  await post(server, session, "dashboard/logout");
  await link.closed;
  t.deepEqual([await connack(asKey(server, session)), await connack(asKey(server, key))], [4, 0]);
});

test("no key's secret, login code, session secret or token is in MongoDB or the log", async (t) => {
  const key = await newKey(server, "admin");
  const unusedCode = loginCodeIn((await post(server, key, "dashboard/link")).result.path);
  const session = await newSession(server, key);
  const token = random();
  t.true((await post(server, session, "tokens/import", { tokens: [{ token }] })).ok);
  await post(server, { key_id: "k_unknown", secret: key.secret }, "keys/self");
  const { host_id } = await enrollHost(server);
  await server.process.waitFor(host_id);
  const kept = (await dump(server)) + server.process.output();
  t.true(kept.includes(session.key_id));
  for (const secret of [key.secret, server.admin.profile.secret, unusedCode, session.secret, token]) {
    t.false(kept.includes(secret.slice(-24)));
  }
});

test("a flapping host pushes an operator's action out of its history, but not out of the audit log", async (t) => {
  const host = await enrollHost(server);
  const { host_id } = host;
  const { key_id } = server.admin.profile;
  await server.admin.request("hosts/drain", { host_id });
  const presence = async () => (await server.admin.request("hosts/get", { host_id })).online;
  for (let flap = 0; flap < limits.historyEntries / 2 + 1; flap++) {
    await (await asHost(server, host)).end();
    await until(async () => !(await presence()));
  }
  const { host: now, timeline } = await server.admin.request("fleet/inspect", { reference: host_id });
  t.false(now.history.some(({ event }) => event === "drain"));
  t.like(timeline[1], { event: "drain", by: key_id });
  const entries = await json("audit", "--target", host_id);
  t.is(entries.length, 1);
  t.like(entries[0], { operation: "hosts/drain", by: key_id, address: "127.0.0.1", outcome: "ok" });
});

test("the audit log has actions, submissions and refusals, in order, across pages", async (t) => {
  const key = await newKey(server, "runner");
  const expected = [];
  for (const _ of [1, 2]) {
    const { task_id } = (await post(server, key, "tasks/submit", { action: "flash", selector: "" })).result;
    await post(server, key, "tasks/cancel", { task_id });
    expected.unshift(["tasks/cancel", task_id, "ok"], ["tasks/submit", task_id, "ok"]);
  }
  await post(server, key, "hosts/revoke", { host_id: "h_any" });
  expected.unshift(["hosts/revoke", "h_any", "forbidden"]);
  const found = [];
  let cursor;
  do {
    const page = await server.admin.request("audit/list", { by: key.key_id, limit: 2, cursor });
    found.push(...page.items.map(({ operation, target, outcome }) => [operation, target, outcome]));
    cursor = page.cursor;
  } while (cursor);
  t.deepEqual(found, expected);
  t.regex(
    (await server.cli("audit", "--by", key.key_id, "--limit", "1")).stdout,
    /\(runner-\w+\) .* hosts\/revoke +h_any +forbidden/,
  );
});

test("keys recover gives a running server a new admin, and says how to revoke the lost one", async (t) => {
  const own = await ownServer(t, server);
  await until(async () => !apart(own) || (await own.admin.request("server/info", {})).servers.length > 1);
  const lost = own.admin.profile;
  rmSync(own.profilePath);
  const { code, stdout, stderr } = await runMuster([
    "keys",
    "recover",
    "--data-dir",
    own.dataDir,
    "--port",
    new URL(own.controllerUrl).port,
  ]);
  t.is(code, 0, stderr);
  t.is(statSync(own.profilePath).mode & 0o777, 0o600);
  t.true(stdout.includes(lost.key_id));
  // With several servers, a line that could be pasted whole would revoke the others' keys too.
  const line = /^ {2}muster (.*)$/m.exec(stdout)[1];
  t.is(line.includes("KEY..."), apart(own));
  t.is((await runMuster(line.replace("KEY...", lost.key_id).split(" "))).code, 0);
  t.is(await connack(asKey(own, lost)), 5);

  await own.stop();
  t.like(await runMuster(["keys", "recover", "--data-dir", own.dataDir]), { code: 3 });
  const { key_id } = JSON.parse(readFileSync(own.profilePath, "utf8"));
  await own.start();
  t.like(await own.admin.request("keys/self", {}), { key_id, role: "admin" });
});
