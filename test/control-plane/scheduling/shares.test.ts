import test from "ava";
import { connect } from "../../../client/index.ts";
import { formatProfile } from "../../../client/profile.ts";
import { asKey, post } from "../../support/callers.ts";
import { runMuster, until } from "../../support/process.ts";
import { fill, heapOf, newRunner, shapes } from "../../support/queue.ts";
import { codeOf, random, tally, times } from "../../support/raw-client.ts";
import { labOn, leaseOf } from "../../support/raw-host.ts";
import { startReplicaSet } from "../../support/replica-set.ts";
import { controllerServerCaughtUp } from "../../support/replication.ts";
import { startServer } from "../../support/server.ts";
import { sharedServer } from "../../support/shared-server.ts";
import { siblingOf, untilAllListed } from "../cluster/support.ts";

// The queue is 20 MiB, and a large task takes 0.6% of it.
const env = heapOf(128);
const server = await sharedServer(test, { env });
const large = shapes["64 KB of two-byte parameters"];
const small = { action: "fill", selector: "" };
const queued = (filter = {}) => server.db.collection("tasks").countDocuments({ state: "queued", ...filter });
const cliAs = ({ profile }, ...words) => runMuster(words, { env: { MUSTER_PROFILE: formatProfile(profile) } });

test.serial.afterEach.always(() => server.admin.cancelMatching({ selector: "pool" }));

test.serial("a burst stops at its key's share, while other keys and its own retries are served", async (t) => {
  const [greedy, other] = await times(2, () => newRunner(t, server));
  const first = { ...small, idempotency_key: "first" };
  const { task_id } = await greedy.call("tasks/submit", first);
  const { accepted, refusal } = await fill(greedy, large, 100);
  t.is(accepted, 16);
  t.is(refusal.code, "rate_limited");
  t.regex(refusal.message, /share of the queue, 10% of 20 MiB, with 17 unfinished.*muster tasks cancel.*--queue-share/);
  t.is(codeOf(await greedy.ask("reservations/create", { selector: "", for_ms: 1000 })), "rate_limited");
  t.like(await greedy.call("tasks/submit", first), { task_id });
  t.like(await other.call("tasks/submit", small), { state: "queued" });
  t.regex((await server.cli("keys", "list")).stdout, new RegExp(`${greedy.key_id}.* up to 100 +10\\.\\d% of 10%`));

  await greedy.call("tasks/cancel-matching", { key_id: greedy.key_id });
  t.like(await greedy.call("tasks/submit", small), { state: "queued" });
});

test.serial("bursts on several servers at once keep to one share", async (t) => {
  const mongo = await startReplicaSet();
  t.teardown(() => mongo.stop());
  const first = await startServer({ env, mongoUri: mongo.uri, sibling: server });
  t.teardown(() => first.dispose());
  const servers = [first, await siblingOf(t, first, { env })];
  await untilAllListed(...servers);
  const { profile } = await newRunner(t, first, { queue_share: 30 });
  const links = await Promise.all(servers.map((each) => asKey(each, profile)));
  for (const link of links) t.teardown(link.end);
  const bursts = await Promise.all(links.map((link) => fill(link, large, 60)));
  for (const { refusal } of bursts) t.regex(refusal.message, /its share/);
  // One server alone accepts 48.
  const accepted = bursts[0].accepted + bursts[1].accepted;
  t.true(accepted >= 48 && accepted < 72, `${accepted}`);
});

test.serial("simultaneous copies of the submission that uses up a share all get its task", async (t) => {
  const runner = await newRunner(t, server, { queue_share: 1 });
  await runner.call("tasks/submit", { ...small, ...large() });
  const request = { ...small, ...large(), idempotency_key: "last" };
  const replies = await times(5, () => runner.ask("tasks/submit", request));
  t.deepEqual(Object.values(tally(replies.map(({ result }) => result.task_id))), [5]);
  t.is(codeOf(await runner.ask("tasks/submit", small)), "rate_limited");
});

test.serial("reservations, and runs inside one, count towards the share", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host({ device: { actions: ["fill", "reserve"] } });
  const [holder, waiter] = await times(2, () => newRunner(t, server, { queue_share: 1 }));
  const terms = { device_id: host.ids[0], for_ms: 600_000 };
  const { task_id: reservation } = await holder.call("reservations/create", terms);
  await host.link.call("reservations/claim", leaseOf(await host.start()));
  await controllerServerCaughtUp(server);
  t.regex((await fill(holder, () => ({ ...large(), reservation }), 5)).refusal.message, /its share/);
  t.regex((await fill(waiter, () => terms, 50, "reservations/create")).refusal.message, /its share/);
  await server.admin.request("hosts/revoke", { host_id: host.host_id });
});

test.serial("keys whose shares add up to more than the queue leave room for a key that takes little", async (t) => {
  const refusals = [];
  for (const runner of await times(3, () => newRunner(t, server, { queue_share: 50 })))
    refusals.push((await fill(runner, large)).refusal.message);
  t.regex(refusals[0], /its share/);
  for (const message of refusals.slice(1)) t.regex(message, /over 80% full, and the rest is kept for keys/);
  const { accepted } = await fill(await newRunner(t, server), () => small);
  t.true(accepted > 50);
});

test.serial("a burst of parameters that are large once parsed does not exhaust the heap", async (t) => {
  const fields = shapes["64 KB of empty objects"]();
  const { accepted } = await fill(await newRunner(t, server, { queue_share: 80 }), () => fields, 150);
  t.true(accepted > 100);
});

test.serial("a key has a highest priority, for tasks and reservations", async (t) => {
  const runner = await newRunner(t, server);
  t.like(await runner.call("tasks/submit", { ...small, priority: 100 }), { priority: 100 });
  const { error } = await runner.ask("tasks/submit", { ...small, priority: 101 });
  t.is(error.code, "forbidden");
  t.regex(error.message, /highest priority of key \w+ is 100\..*a higher limit/);
  t.is(codeOf(await runner.ask("reservations/create", { selector: "", for_ms: 1000, priority: 101 })), "forbidden");
  t.like(await server.admin.request("tasks/submit", { ...small, priority: 1_000_000 }), { priority: 1_000_000 });

  const flags = ["--role", "runner", "--max-priority", "500", "--queue-share", "25", "--json"];
  const { key, profile } = JSON.parse((await server.cli("keys", "create", "release", ...flags)).stdout);
  t.like(key, { max_priority: 500, queue_share: 25 });
  t.like(await post(server, profile, "tasks/submit", { ...small, priority: 500 }), { status: 200 });
  t.like(await post(server, profile, "tasks/submit", { ...small, priority: 501 }), { status: 403 });
});

test.serial("`tasks cancel` takes a selector or a key, and a runner reaches only its own", async (t) => {
  const [one, other] = await times(2, () => newRunner(t, server));
  for (const runner of [one, other])
    await times(6, (index) => runner.call("tasks/submit", { ...small, labels: { build: `${index % 2}` } }));
  const cancel = (...words) => cliAs(one, "tasks", "cancel", ...words);
  const [unconfirmed, empty, foreign] = await Promise.all([
    cancel("-l", "build=0"),
    cancel("-l", " ", "--yes"),
    cancel("--key", other.key_id, "--yes"),
  ]);
  t.regex(unconfirmed.stderr, /would cancel 3 tasks. Add --yes/);
  t.regex(empty.stderr, /selector is empty/);
  t.regex(foreign.stderr, /Only an admin/);
  for (const [fields, status] of [
    [{}, 400],
    [{ selector: " " }, 400],
    [{ key_id: other.key_id }, 403],
  ])
    t.like(await post(server, one.profile, "tasks/cancel-matching", fields), { status });
  t.is(await queued(), 12);

  t.is((await cancel("-l", "build=0", "--yes")).stdout, "Cancelled 3 tasks.\n");
  t.is(await queued({ submitter: other.key_id }), 6);
  const { stdout } = await server.cli("tasks", "cancel", "--key", other.name, "--yes", "--json");
  t.deepEqual(JSON.parse(stdout), { cancelled: 6 });

  const controller = await connect(one.profile);
  t.teardown(() => controller.close());
  const { cursor } = await one.call("tasks/cancel-matching", { key_id: one.key_id, dry_run: true });
  const newer = await one.call("tasks/submit", small);
  t.is(await controller.cancelMatching({ key_id: one.key_id, cursor }), 3);
  t.is(await queued({ _id: newer.task_id }), 1);
});

test.serial("a server starts with more queued than its heap holds, serves other keys, and loses no task", async (t) => {
  const lab = labOn(t, server);
  const [greedy, other] = await times(2, () => newRunner(t, server));
  const { task_id } = await greedy.call("tasks/submit", { ...small, ...large(), labels: { kind: "bulk" } });
  const last = await greedy.call("tasks/submit", { ...small, action: lab.action });
  await server.stop();
  const tasks = server.db.collection("tasks");
  const stored = await tasks.findOne({ _id: task_id });
  await tasks.insertMany(Array.from({ length: 1200 }, () => ({ ...stored, _id: `t_0${random(8)}` })));
  await server.start();

  t.like(await post(server, other.profile, "tasks/submit", small), { status: 200 });
  t.like(await post(server, greedy.profile, "tasks/submit", small), { status: 429 });
  const listed = await server.cli("tasks", "list", "--selector", "kind=bulk", "--limit", "2000");
  t.is(listed.stdout.match(/^t_/gm).length, 1201);
  const host = await lab.host();
  t.is(await host.claim(), null);
  t.is(await server.admin.cancelMatching({ selector: "kind=bulk" }), 1201);
  t.like(await until(() => host.claim(1000)), { task_id: last.task_id });
});
