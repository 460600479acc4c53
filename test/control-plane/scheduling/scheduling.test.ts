import test from "ava";
import { until } from "../../support/process.ts";
import {
  asController,
  asHost,
  board,
  codeOf,
  connack,
  deviceOf,
  ready,
  tally,
  times,
  watching,
} from "../../support/raw-client.ts";
import { labOn, leaseOf } from "../../support/raw-host.ts";
import { controllerServerCaughtUp, hostServerCaughtUp } from "../../support/replication.ts";
import { ownServer, sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);
const admin = (operation, fields) => server.admin.request(operation, fields);

test("a task goes from submission to its result, and keeps its history", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host();
  const [device_id] = host.ids;
  const task = await lab.submit({ device_id, params: { suite: "smoke", "a.$b": [1] } });
  const assignment = await host.claim();
  t.like(assignment, { task_id: task.task_id, attempt: 1, lease_ms: 60_000, device_id, timeout_ms: null });
  t.deepEqual(assignment.params, { suite: "smoke", "a.$b": [1] });
  t.deepEqual(await host.link.call("renew", leaseOf(assignment)), { lease_ms: 60_000, cancel: false });
  t.deepEqual((await host.finish(leaseOf(assignment), { exit_code: 0, output: { n: 1 } })).result, {
    state: "succeeded",
  });
  const { attempts, history } = await lab.get(task);
  t.like(attempts, [{ attempt: 1, host_id: host.host_id, device_id, outcome: "succeeded", output: { n: 1 } }]);
  t.deepEqual(
    history.map(({ event }) => event),
    ["submit", "offer", "start", "succeed"],
  );
});

test("higher priority goes first, then the oldest, however the device was asked for", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host({ device: { labels: { board: "esp32" } } });
  const targets = [{ device_id: host.ids[0] }, { selector: "board=esp32" }, { selector: "board!=pico" }];
  const tasks = await times(12, (index) => lab.submit({ ...targets[index % 3], priority: [0, 5, -1, 0][index % 4] }));
  for (const { task_id } of tasks.toSorted((a, b) => b.priority - a.priority)) t.is(await host.work(), task_id);
});

test("a waiting claim is answered when work arrives, and with null when its time is up", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host();
  t.is(await host.claim(), null);
  t.is(await host.claim(50), null);
  const superseded = host.claim(300_000);
  const waiting = host.claim(300_000);
  t.is(await superseded, null);
  const { task_id } = await lab.submit();
  t.like(await waiting, { task_id });
});

test("a task that nothing can serve blocks no other, and runs once a label makes it match", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host();
  const stuck = await lab.submit({ selector: "board=rare", priority: 9 });
  await lab.submit({ device_id: host.ids[0], action: "unheard-of", priority: 9 });
  const plain = await lab.submit();
  t.is(await host.work(), plain.task_id);
  const waiting = host.claim(300_000);
  await host.link.call("devices/enroll", board("usb-0", { actions: [lab.action], labels: { board: "rare" } }));
  t.like(await waiting, { task_id: stuck.task_id });
});

test("a selector keeps to the default pool, and a host cannot label its way into another", async (t) => {
  const lab = labOn(t, server);
  const secure = await lab.host({ terms: { labels: { pool: "secure" } } });
  const plain = await lab.host();
  await plain.link.ask("devices/enroll", board("usb-0", { actions: [lab.action], labels: { pool: "secure" } }));
  const confined = await lab.submit({ selector: "pool=secure" });
  t.is(await plain.claim(), null);
  const open = await lab.submit({ priority: 1 });
  t.is(await secure.work(), confined.task_id);
  t.is(await secure.claim(), null);
  t.is(await plain.work(), open.task_id);
});

test("a queued task says why it waits, and its device gets no work until that is mended", async (t) => {
  const lab = labOn(t, server);
  const task = await lab.submit();
  const reason = async () => (await lab.get(task)).waiting.reason;
  t.is(await reason(), "no_match");
  await t.throwsAsync(lab.submit({ require_match: true }), { code: "not_found" });

  const host = await lab.host({ pending: true });
  const {
    host_id,
    ids: [device_id],
  } = host;
  const report = (status) => host.link.call("heartbeat", { devices: [{ device_id, status }] });
  const isRefused = async (why) => t.deepEqual([await reason(), await host.claim()], [why, null]);
  await isRefused("host_pending");
  await admin("hosts/approve", { host_id });
  await report("absent");
  await isRefused("offline");
  await report("fault");
  await isRefused("fault");
  await report("ready");
  await admin("devices/quarantine", { device_id });
  await isRefused("quarantined");
  await admin("devices/release", { device_id });
  await admin("hosts/drain", { host_id });
  await isRefused("host_draining");
  await admin("hosts/resume", { host_id });
  await lab.submit({ priority: 1 });
  const lease = await host.start();
  t.is(await reason(), "busy");
  await host.finish(lease);
  await host.link.end();
  await until(async () => (await reason()) === "offline");
  await admin("hosts/revoke", { host_id });
  t.is(await reason(), "no_match");
});

test("approval wakes a pending host's claim, and open registration needs none", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host({ pending: true });
  const { task_id } = await lab.submit();
  const waiting = host.claim(300_000);
  await admin("hosts/approve", { host_id: host.host_id });
  t.like(await waiting, { task_id });

  const open = labOn(t, await ownServer(t, server, "--registration", "open"));
  const task = await open.submit();
  t.is(await (await open.host({ pending: true })).work(), task.task_id);
});

test("a draining host finishes what it runs, starts no offer, and works again once resumed", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host({ count: 2 });
  const [, second] = await times(2, () => lab.submit());
  const lease = await host.start();
  const offer = await host.claim(0, host.ids[1]);
  t.is((await server.cli("hosts", "drain", host.host_id)).code, 0);
  await hostServerCaughtUp(server);
  t.is(codeOf(await host.link.ask("renew", leaseOf(offer))), "lease_lost");
  t.is(codeOf(await host.link.ask("renew", lease)), "ok");
  t.is(codeOf(await host.finish(lease)), "ok");
  t.is(await host.claim(), null);
  const waiting = host.claim(300_000);
  t.is((await server.cli("hosts", "resume", host.host_id)).code, 0);
  t.like(await waiting, { task_id: second.task_id, attempt: 1 });
});

test("a revoked host is refused, its running task is lost, and its history stays", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host();
  const done = await lab.submit();
  await host.work();
  const running = await lab.submit({ lease_ms: 1000 });
  await host.start();
  await admin("hosts/revoke", { host_id: host.host_id });
  await host.link.closed;
  t.is(await connack(asHost(server, host)), 5);
  await lab.reaches(running, "lost");
  t.like((await admin("tasks/list", { host_id: host.host_id })).items, [
    { task_id: running.task_id, attempts: [{ outcome: "lost" }] },
    { task_id: done.task_id, attempts: [{ outcome: "succeeded", device_id: host.ids[0] }] },
  ]);
});

test("50 identical submissions make one task, and another request under the key is a conflict", async (t) => {
  const lab = labOn(t, server);
  const controllers = await times(5, () => asController(server));
  const fields = { action: lab.action, selector: "", idempotency_key: lab.action, labels: { job: lab.action } };
  const params = (index) => (index % 2 ? { a: 1, b: 2 } : { b: 2, a: 1 });
  const tasks = await times(50, (index) =>
    controllers[index % 5].call("tasks/submit", { ...fields, params: params(index) }),
  );
  t.is(new Set(tasks.map(({ task_id }) => task_id)).size, 1);
  t.is((await admin("tasks/list", { selector: `job=${lab.action}` })).items.length, 1);
  t.is(codeOf(await controllers[0].ask("tasks/submit", { ...fields, params: { a: 2 } })), "conflict");
  await lab.cancel(tasks[0]);
  t.like(await lab.submit({ ...fields, params: params(0) }), { task_id: tasks[0].task_id, state: "cancelled" });
  await Promise.all(controllers.map(({ end }) => end()));
});

test("a submission that makes no sense is refused", async (t) => {
  const lab = labOn(t, server);
  await t.throwsAsync(lab.submit({ device_id: "d_none" }), { code: "not_found" });
  for (const fields of [
    { selector: undefined },
    { selector: "a=b", device_id: "d_none" },
    { selector: "a=(" },
    { lease_ms: 999 },
    { max_attempts: 0 },
    { params: { big: "x".repeat(70_000) } },
    { files: { image: { sha256: "0".repeat(64), size: 1 } } },
  ]) {
    await t.throwsAsync(lab.submit(fields), { code: "invalid_request" }, Object.keys(fields).join());
  }
});

test("of many claims for one task, one wins", async (t) => {
  const lab = labOn(t, server);
  const hosts = await times(4, () => lab.host({ count: 10 }));
  await lab.submit();
  const answers = await Promise.all(hosts.flatMap((host) => host.ids.map((id) => host.claim(0, id))));
  t.is(answers.filter(Boolean).length, 1);
});

test("many claims for one device get one offer, however many tasks want it", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host();
  const tasks = await times(20, () => lab.submit());
  const answers = await times(20, () => host.claim());
  t.is(new Set(answers.map(({ lease_id }) => lease_id)).size, 1);
  t.deepEqual(tally((await Promise.all(tasks.map(lab.get))).map(({ state }) => state)), { offered: 1, queued: 19 });
});

test("a burst of tasks reaches every waiting claim", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host({ count: 30 });
  const waiting = host.ids.map((id) => host.claim(300_000, id));
  await times(30, () => lab.submit());
  t.is(new Set((await Promise.all(waiting)).map(({ task_id }) => task_id)).size, 30);
});

test("three lab faults in a row quarantine a device, and an action that runs resets the count", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host();
  const states = [];
  for (const cause of ["lab", "lab", "action", "lab", "lab", "lab"]) {
    await lab.submit();
    await host.work({ outcome: "failed", cause });
    states.push((await deviceOf(server, host.ids[0])).state);
  }
  t.deepEqual(states, [...Array(5).fill("enrolled"), "quarantined"]);
  await admin("devices/release", { device_id: host.ids[0] });
  await lab.submit();
  await host.work({ outcome: "failed", cause: "lab" });
  t.like(await deviceOf(server, host.ids[0]), { state: "enrolled", quarantine: null });
});

test("a passing health check ends the lab's quarantine, and never an operator's", async (t) => {
  const host = await labOn(t, server).host();
  const [device_id] = host.ids;
  const check = async (healthy) => {
    await host.link.call("devices/health", { device_id, healthy });
    return (await deviceOf(server, device_id)).state;
  };
  t.deepEqual([await check(false), await check(true), await check(false)], ["quarantined", "enrolled", "quarantined"]);
  await admin("devices/quarantine", { device_id });
  t.is(await check(true), "quarantined");
});

test("only a recovery action runs on an absent or quarantined device", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host({ device: { actions: [lab.action, "power"], recovery_actions: ["power"] } });
  const [device_id] = host.ids;
  await lab.submit({ priority: 1 });
  await host.link.call("heartbeat", ready());
  for (const worsen of [() => {}, () => admin("devices/quarantine", { device_id })]) {
    await worsen();
    const { task_id } = await lab.submit({ device_id, action: "power" });
    t.is(await host.work(), task_id);
    t.is(await host.claim(), null);
    await host.link.call("heartbeat", ready(device_id));
    await admin("devices/quarantine", { device_id });
  }
});

test("the fleet topic begins with the unfinished tasks, and never carries parameters or output", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host();
  const [finished, open] = await times(2, () => lab.submit({ params: { password: "hush" } }));
  await host.work();
  await controllerServerCaughtUp(server);
  const watcher = await watching(server, "tasks/+");
  t.teardown(watcher.end);
  const seen = ({ task_id }) =>
    watcher.messages.filter(({ body }) => body.task_id === task_id).map(({ body }) => body.state);
  // Another server announces a task as it finds it, so each step waits until it has been heard.
  const lease = leaseOf(await host.claim());
  await until(() => seen(open).includes("offered"));
  await host.link.call("renew", lease);
  await until(() => seen(open).includes("running"));
  await host.finish(lease, { output: "hush", message: "hush" });
  await until(() => seen(open).includes("succeeded"));
  t.deepEqual([seen(finished), seen(open)], [[], ["queued", "offered", "running", "succeeded"]]);
  t.notRegex(JSON.stringify([watcher.messages, await admin("tasks/list", { host_id: host.host_id })]), /hush/);
});
