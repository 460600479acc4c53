import { readFileSync } from "node:fs";
import test from "ava";
import { reconcileFleet } from "../../../control-plane/backup/reconcile.ts";
import { asKey, newSession, overWebSocket, post } from "../../support/callers.ts";
import { newKey, watched } from "../../support/consoles.ts";
import { runMuster, tempDir, until } from "../../support/process.ts";
import { codeOf, connack, random, times } from "../../support/raw-client.ts";
import { digestOf, http, labOn, logOf, part, upload } from "../../support/raw-host.ts";
import { newLab } from "../../support/real-host.ts";
import { controllerServerCaughtUp } from "../../support/replication.ts";
import { ownServer, sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);
const { admin } = server;
const cliAs = ({ profilePath }, ...words) => runMuster([...words, "--profile", profilePath]);
const runner = (t, terms = {}) => newKey(t, server, random(), "runner", terms);
const inPool = (pool) => ({ terms: { labels: { pool } } });

test("runners of its pools read a sharing key's logs and outputs, but not its parameters or inputs", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host(inPool("ci"));
  const [ci, quiet, developer, everywhere, outsider, viewer] = await Promise.all([
    runner(t, { pools: ["ci"], share_logs: true }),
    runner(t, { pools: ["ci"] }),
    runner(t, { pools: ["ci", "desk"] }),
    runner(t),
    runner(t, { pools: ["desk"] }),
    newKey(t, server, random(), "viewer"),
  ]);
  const fetchAs = ({ id, profile }, method, path, body?) =>
    http(server, method, path, { as: { host_id: id, secret: profile.secret }, body });
  const input = digestOf("signing key");
  async function failedRun(key) {
    await fetchAs(key, "PUT", `/v1/files/${input.sha256}`, "signing key");
    const job = { action: lab.action, selector: "pool=ci", params: { token: "hidden" }, files: { input } };
    const { task_id } = await key.client.request("tasks/submit", job);
    const lease = await host.start();
    await host.link.call("log", { ...lease, offset: 0, parts: [part("assertion failed\n")] });
    const files = [{ path: "report.xml", ...(await upload(server, "<failure/>", host, lease)) }];
    await host.finish(lease, { outcome: "failed", output: { failures: 1 }, files });
    await controllerServerCaughtUp(server);
    return task_id;
  }
  const [shared, kept] = [await failedRun(ci), await failedRun(quiet)];
  const reaches = async (key, task_id) => [
    codeOf(await post(server, key.profile, "tasks/logs", { task_id })),
    (await fetchAs(key, "GET", `/v1/tasks/${task_id}/files/${digestOf("<failure/>").sha256}`)).status,
    (await fetchAs(key, "GET", `/v1/tasks/${task_id}/files/${input.sha256}`)).status,
  ];
  t.deepEqual(await reaches(ci, shared), ["ok", 200, 200]);
  for (const key of [developer, everywhere]) t.deepEqual(await reaches(key, shared), ["ok", 200, 404]);
  t.deepEqual(await reaches(outsider, shared), ["not_found", 404, 404]);
  t.deepEqual(await reaches(viewer, shared), ["forbidden", 404, 404]);
  t.deepEqual(await reaches(developer, kept), ["forbidden", 404, 404]);

  const { task } = await developer.client.request("fleet/inspect", { reference: shared });
  t.like(task, { share_logs: true, params: undefined, files: undefined, attempts: [{ output: { failures: 1 } }] });
  t.is((await viewer.client.request("tasks/get", { task_id: shared })).attempts[0].output, undefined);
  t.is(codeOf(await post(server, developer.profile, "tasks/cancel", { task_id: shared })), "forbidden");
  const saved = await cliAs(developer, "tasks", "download", shared, "--out", tempDir());
  t.is(readFileSync(saved.stdout.trim(), "utf8"), "<failure/>");
  t.regex((await cliAs(developer, "tasks", "logs", kept)).stderr, /--share-logs/);
});

test("a runner quarantines the board that it holds, with a reason, and its teammate reads the console", async (t) => {
  const { deviceId: device_id } = await newLab(t, server);
  const [holder, teammate] = await Promise.all([runner(t, { share_logs: true }), runner(t)]);
  const quarantine = async ({ profile }, reason?) =>
    codeOf(await post(server, profile, "devices/quarantine", { device_id, reason }));
  t.is(await quarantine(holder, "not mine yet"), "forbidden");
  const group = await holder.client.reserve({ roles: { dut: { device_id } } });
  t.is(await quarantine(teammate, "not mine"), "forbidden");
  t.is(await quarantine(holder), "invalid_request");
  const { code, stderr } = await cliAs(holder, "devices", "quarantine", device_id, "--reason", "USB drops out");
  t.is(code, 0, stderr);
  t.like(await admin.request("devices/get", { device_id }), { quarantine: { reason: "USB drops out", by: holder.id } });
  t.is(codeOf(await post(server, holder.profile, "devices/release", { device_id })), "forbidden");
  t.is((await group.role("dut").run({ action: "power-cycle" })).state, "succeeded");
  await group.release();
  t.is(await quarantine(holder, "no longer mine"), "forbidden");
  const log = await logOf({ admin: teammate.client }, group.info.members[0], { follow: true });
  t.regex(log, /boot: ok.*The action power-cycle/s);
});

test("of many who ask for one name at once, one gets it, and a revocation frees it", async (t) => {
  const create = (index) =>
    asKey({ ...server, controllerUrl: index % 2 ? server.url : server.controllerUrl }, admin.profile).then((link) =>
      link.ask("keys/create", { name: "contested", role: "viewer" }).finally(link.end),
    );
  const replies = await times(8, create);
  t.deepEqual(replies.map(codeOf).sort(), [...Array(7).fill("conflict"), "ok"]);
  t.regex(replies.find(({ ok }) => !ok).error.message, /already named contested/);
  t.is((await server.cli("keys", "revoke", "contested")).code, 0);
  t.is(codeOf(await create(0)), "ok");
});

test("keys that were stored with one name still work, keep it from a third, and are restored", async (t) => {
  const own = await ownServer(t, server);
  const keys = own.db.collection("keys");
  const create = (name) => own.admin.request("keys/create", { name, role: "viewer" });
  const [one, two] = [await create("one"), await create("two")];
  await own.stop();
  await keys.updateMany({ role: "viewer" }, { $set: { name: "ci" }, $unset: { unique_name: true } });
  await own.start();
  for (const { profile } of [one, two]) t.is(codeOf(await post(own, profile, "keys/self")), "ok");
  await t.throwsAsync(create("ci"), { code: "conflict" });

  // A backup that is read while a name passes from one key to another has it twice.
  await own.stop();
  await keys.dropIndexes();
  await keys.updateMany({ name: "ci" }, { $set: { unique_name: "ci" } });
  await reconcileFleet(own.db);
  await own.start();
  t.is(await keys.countDocuments({ name: "ci" }), 2);
});

test("a selector that matches only in another pool is refused with that pool, if the key may use it", async (t) => {
  const lab = labOn(t, server);
  const device = { labels: { board: lab.action }, actions: [lab.action, "reserve"] };
  const [, , gone] = await Promise.all(
    ["bench", "hidden", "gone"].map((pool) => lab.host({ ...inPool(pool), device })),
  );
  await admin.request("hosts/revoke", { host_id: gone.host_id });
  const [confined, elsewhere] = await Promise.all([
    runner(t, { pools: ["default", "bench"] }),
    runner(t, { pools: ["default"] }),
  ]);
  const selector = `board=${lab.action}`;
  const refusal = async (client, operation, fields) =>
    (await t.throwsAsync(client.request(operation, { require_match: true, ...fields }))).message;
  const job = { action: lab.action, selector };
  t.regex(await refusal(admin, "tasks/submit", job), /matches in the pools bench, hidden: use pool=bench/);
  t.regex(await refusal(confined.client, "tasks/submit", job), /matches in the pool bench: use pool=bench/);
  t.notRegex(await refusal(elsewhere.client, "tasks/submit", job), /bench|hidden/);
  const group = { roles: { tx: { selector } }, for_ms: 1000 };
  t.regex(await refusal(confined.client, "reservations/create", group), /role tx: It matches in the pool bench/);
  t.regex((await cliAs(confined, "run", lab.action, "--on", selector)).stderr, /use pool=bench/);
  const { waiting } = await lab.get(await lab.submit({ selector }));
  t.regex(waiting.message, /matches in the pools/);
  const noDefault = await runner(t, { pools: ["desk", "bench"] });
  t.regex(await refusal(noDefault.client, "tasks/submit", job), /confined to .* matches in the pool bench/);
});

test("status warns of a key that will expire, and its expiry cuts everything off and frees its name and board", async (t) => {
  const { deviceId: device_id } = await newLab(t, server);
  const flags = ["--role", "runner", "--ttl", "2d", "--json"];
  const { key, profile } = JSON.parse((await server.cli("keys", "create", "contractor", ...flags)).stdout);
  t.is(Date.parse(key.expires_at) - Date.parse(key.created_at), 2 * 86_400_000);
  await admin.request("keys/create", { name: "distant", role: "viewer", ttl_seconds: 30 * 86_400 });
  const { stdout } = await server.cli("status");
  t.regex(stdout, new RegExp(`contractor.*expires at ${key.expires_at}`));
  t.notRegex(stdout, /distant/);
  const warned = async (credential) =>
    JSON.stringify((await post(server, credential, "fleet/status")).result).includes("contractor");
  t.deepEqual([await warned(profile), await warned((await runner(t)).profile)], [true, false]);

  // These connect while the key has days left, as under a clock that then jumps.
  const holder = await newKey(t, server, "holder", "runner", { ttl_seconds: 86_400 });
  const board = await holder.client.reserve({ device_id, for_ms: 3_600_000 });
  const session = await newSession(server, holder.profile);
  const { closed } = await watched(board);
  const links = await Promise.all([
    asKey({ ...server, controllerUrl: server.url }, holder.profile),
    asKey(overWebSocket(server), session),
  ]);
  await server.db.collection("keys").updateOne({ _id: holder.id }, { $set: { expires_at: new Date() } });
  for (const credential of [holder.profile, session]) t.is(await connack(asKey(server, credential)), 5);
  await Promise.all([closed, ...links.map((link) => link.closed)]);
  await until(async () => (await admin.request("reservations/get", { task_id: board.id })).state === "ended");
  t.regex((await server.cli("keys", "list", "--all")).stdout, /holder .* expired/);
  t.truthy(await admin.request("keys/create", { name: "holder", role: "viewer" }));
});

test("a connection is closed at its key's expiry by its own timer", async (t) => {
  const { id, profile } = await runner(t);
  // With `expiry_handled`, the periodic check passes the key over.
  const connectBefore = async (ms) => {
    const $set = { expires_at: new Date(Date.now() + ms), expiry_handled: true };
    await server.db.collection("keys").updateOne({ _id: id }, { $set });
    return asKey(server, profile).catch(() => connectBefore(2 * ms));
  };
  await (await connectBefore(1500)).closed;
  t.is(await until(async () => (await post(server, profile, "keys/self")).error?.code), "revoked");
});
