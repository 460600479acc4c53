import test from "ava";
import { newKey } from "../../support/consoles.ts";
import { benchOn } from "../../support/groups.ts";
import { until } from "../../support/process.ts";
import { times } from "../../support/raw-client.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);
const PAIR = { tx: "", rx: "" };
const SUCCEEDED = { outcome: "succeeded" };

async function heldPair(t, fields = {}) {
  const bench = benchOn(t, server);
  const [[tx], [rx]] = [await bench.host({ role: "tx" }), await bench.host({ role: "rx" })];
  const group = await bench.group({ tx: "role=tx", rx: "role=rx" }, fields);
  const leases = await Promise.all([tx.hold(), rx.hold()]);
  return { bench, tx, rx, leases, group: await bench.becomes(group, "held") };
}

test("overlapping selectors are all served, and the group is granted only when every host is ready", async (t) => {
  const bench = benchOn(t, server);
  const [[both], [radio]] = [await bench.host({ radio: "y", probe: "y" }), await bench.host({ radio: "y" })];
  const group = await bench.group({ any: "radio", debugged: "radio,probe" });
  t.deepEqual(await bench.devicesOf(group), { any: radio.id, debugged: both.id });
  t.deepEqual((await bench.stored(group)).held_devices, [radio.id, both.id]);
  await both.hold();
  const slow = await radio.start();
  t.like(await bench.info(group), { state: "waiting", ends_at: null });
  await radio.ready(slow);
  t.truthy((await bench.becomes(group, "held")).ends_at);
  await t.throwsAsync(bench.ask("streams/locate", { task_id: group.task_id }), { message: /t_\w+ for debugged/ });
  const { items } = await bench.ask("reservations/list", { device_id: radio.id });
  t.like(items, [{ task_id: slow.task_id, group: group.task_id }]);
  t.like(await bench.ask("fleet/inspect", { reference: group.task_id }), { machine: "group", states: ["held"] });
  t.regex((await bench.ask("fleet/inspect", { reference: radio.id })).diagnosis.join(), new RegExp(slow.task_id));
});

test("the devices can be kept to one host, or to one value of a label", async (t) => {
  const bench = benchOn(t, server);
  const [lone] = await bench.host({ rack: "a" });
  const [first, second] = await bench.host({}, { rack: "b" });
  const [other] = await bench.host({ rack: "a" });
  const idsOf = async (fields) => Object.values(await bench.devicesOf(await bench.group(PAIR, fields))).sort();
  t.deepEqual(await idsOf({ same_host: true }), [first.id, second.id].sort());
  t.deepEqual(await idsOf({ same: "rack" }), [lone.id, other.id].sort());
  await t.throwsAsync(bench.group(PAIR, { same: "rack", same_host: true, require_match: true }), {
    code: "not_found",
    message: /2 different devices on one host with the same rack/,
  });
});

test("among hundreds of devices, a group finds the few that are free, or that go together", async (t) => {
  const bench = benchOn(t, server);
  const ids = (await bench.host(...Array(520).fill({}))).map(({ id }) => id).sort();
  const idsOf = async (...terms: Parameters<typeof bench.group>) =>
    Object.values(await bench.devicesOf(await bench.group(...terms))).sort();
  const sixteen = Object.fromEntries(Array.from({ length: 16 }, (_, role) => [`r${role}`, ""]));
  await Promise.all(ids.slice(0, 30).map((device_id) => bench.ask("devices/quarantine", { device_id })));
  for (const from of [30, 46]) t.deepEqual(await idsOf(sixteen), ids.slice(from, from + 16));

  for (const device_id of ids.slice(-2)) await bench.ask("devices/label", { device_id, set: { rack: "z" } });
  t.deepEqual(await idsOf(PAIR, { same: "rack", require_match: true }), ids.slice(-2));

  const pair = await bench.host({ rare: "y" }, {});
  const beside = await idsOf({ tx: "", rx: "rare" }, { same_host: true, require_match: true });
  t.deepEqual(beside, pair.map(({ id }) => id).sort());
});

test("groups that want the same devices in opposite orders take turns", async (t) => {
  const bench = benchOn(t, server);
  const devices = [...(await bench.host({ n: "0" })), ...(await bench.host({ n: "1" }))];
  const groups = await times(4, (index) => bench.group({ a: `n=${index % 2}`, b: `n=${1 - (index % 2)}` }));
  for (const _ of groups) {
    const leases = await Promise.all(devices.map((device) => device.hold()));
    const [one, other] = await Promise.all(leases.map(bench.info));
    t.is(one.group, other.group);
    await bench.becomes({ task_id: one.group }, "held");
    await bench.ask("reservations/release", { task_id: one.group });
    await Promise.all(devices.map((device, index) => device.finish(leases[index])));
  }
  for (const group of groups) await bench.reaches(group, "succeeded");
});

// Alone, since a device is kept for a group only for `keepDevicesMs`.
test.serial("a group goes after the tasks that are ahead of it, and before those that came later", async (t) => {
  const bench = benchOn(t, server);
  const [one, two] = await bench.host({}, {});
  const single = (fields = {}) => bench.submit({ selector: bench.selector, ...fields });
  const earlier = await times(3, () => single());
  const running = [await one.start(), await two.start()];
  const group = await bench.group(PAIR);
  const later = await single();
  await one.finish(running[0], SUCCEEDED);
  const third = await one.start();
  t.true(earlier.some(({ task_id }) => task_id === third.task_id));
  await one.finish(third, SUCCEEDED);
  await until(async () => (await bench.get(later)).waiting.message.includes(`is kept for ${group.task_id}`));
  t.is(await one.claim(), null);
  const urgent = await single({ priority: 1 });
  const jumped = await one.start();
  t.is(jumped.task_id, urgent.task_id);
  await Promise.all([one.finish(jumped, SUCCEEDED), two.finish(running[1], SUCCEEDED)]);
  await Promise.all([one.hold(), two.hold()]);
  await bench.becomes(group, "held");
  t.is((await bench.get(later)).state, "queued");
});

test("a group that cannot be served says why and holds up nobody, until it can be", async (t) => {
  const bench = benchOn(t, server);
  const [[one], [two]] = [await bench.host({}), await bench.host({ n: "2" })];
  await bench.ask("devices/quarantine", { device_id: two.id, reason: "smoke" });
  const group = await bench.group({ tx: "", rx: "n=2" }, { require_match: true });
  await until(async () => /role rx: .* quarantined/.test((await bench.info(group)).waiting.message));
  await until(async () => JSON.stringify(await bench.ask("fleet/status", {})).includes(group.task_id));
  const { task_id } = await bench.submit({ device_id: one.id });
  t.is(await one.host.work(), task_id);
  await bench.ask("hosts/drain", { host_id: two.host.host_id });
  await bench.ask("devices/release", { device_id: two.id });
  await until(async () => (await bench.get(group)).waiting.reason === "host_draining");
  await bench.ask("hosts/resume", { host_id: two.host.host_id });
  t.deepEqual(await bench.devicesOf(group), { tx: one.id, rx: two.id });
});

test("a waiting group fails when a device that it needs is retired, or its deadline passes", async (t) => {
  const bench = benchOn(t, server);
  const [one] = await bench.host({}, {});
  await bench.ask("devices/quarantine", { device_id: one.id, reason: "smoke" });
  const stranded = await bench.group(PAIR, { require_match: true });
  t.is((await bench.reaches(await bench.group(PAIR, { start_within_ms: 100 }), "failed")).cause, "not_started");
  await bench.ask("devices/retire", { device_id: one.id });
  t.is((await bench.reaches(stranded, "failed")).cause, "device_removed");
});

test("when one member fails all end, the holder is told which, and each device is freed as its host finishes", async (t) => {
  const { bench, tx, rx, leases, group } = await heldPair(t);
  await rx.finish(leases[1], { outcome: "failed", cause: "interrupted", message: "The agent stopped." });
  t.regex((await bench.becomes(group, "ending")).summary, /lost rx, .* The agent stopped\.$/);
  t.regex((await bench.becomes(leases[0], "ending")).summary, /lost rx/);
  await Promise.all([rx, tx].map(({ id }) => bench.submit({ device_id: id })));
  await rx.host.work();
  await t.throwsAsync(tx.claim(), { message: /holds this device/ });
  await tx.finish(leases[0]);
  t.is((await bench.reaches(group, "failed")).cause, "interrupted");
  await tx.host.work();
});

// Alone, since the leases must last until both devices are held.
test.serial("a member whose host goes silent keeps only its own device locked, until that host is back", async (t) => {
  const { bench, tx, rx, leases, group } = await heldPair(t, { lease_ms: 3000 });
  await until(async () => (await tx.host.link.call("renew", leases[0])).cancel);
  await tx.finish(leases[0]);
  await bench.reaches(group, "lost");
  for (const each of [group, ...leases]) t.like(await bench.info(each), { lab_fault: true });
  t.deepEqual((await bench.stored(group)).held_devices, [rx.id]);
  const { task_id } = await bench.submit({ device_id: rx.id });
  t.is(await rx.host.work(), task_id);
});

test("extending, releasing or taking back one member does so for the group", async (t) => {
  const { bench, tx, rx, leases, group } = await heldPair(t);
  const { task_id } = leases[0];
  const { ends_at } = await bench.ask("reservations/extend", { task_id, for_ms: 3_600_000 });
  t.true(ends_at > group.ends_at);
  t.like(await bench.info(group), { ends_at });
  const [runner, admin] = [await newKey(t, server, "bob"), await newKey(t, server, "root", "admin")];
  await t.throwsAsync(runner.client.request("reservations/release", { task_id }), { code: "forbidden" });
  await admin.client.request("reservations/release", { task_id, take_back: true });
  t.like(await bench.info(group), { lab_fault: undefined });
  t.like(await bench.info(leases[1]), { state: "ending" });
  t.regex((await bench.info(group)).summary, /^root .* took the devices for tx, rx back/);
  await Promise.all([tx.finish(leases[0]), rx.finish(leases[1])]);
  await bench.reaches(group, "cancelled");
});

test("a group's time runs out for every member", async (t) => {
  const bench = benchOn(t, server);
  const devices = await bench.host({}, {});
  const group = await bench.group(PAIR, { for_ms: 1000 });
  const leases = await Promise.all(devices.map((device) => device.hold()));
  for (const [index, lease] of leases.entries()) {
    t.regex((await bench.becomes(lease, "ending")).summary, /ran out of time/);
    await devices[index].finish(lease);
  }
  await bench.reaches(group, "succeeded");
});

test("every role is checked against the key's pools, and bad roles are refused", async (t) => {
  const bench = benchOn(t, server);
  const [outside] = await bench.host({});
  const { client } = await newKey(t, server, "confined", "runner", { pools: ["team"] });
  const create = (fields) => client.request("reservations/create", { for_ms: 1000, ...fields });
  const own = { selector: "pool=team" };
  await t.throwsAsync(create({ roles: { a: own, b: { selector: "" } } }), { code: "forbidden" });
  await t.throwsAsync(create({ roles: { a: own, b: { device_id: outside.id } } }), { code: "not_found" });
  const tooMany = Object.fromEntries(Array.from({ length: 17 }, (_, index) => [`r${index}`, own]));
  for (const roles of [{}, { "A-b": own }, { a: {} }, { a: { selector: "((" } }, tooMany])
    await t.throwsAsync(create({ roles }), { code: "invalid_request" });
  await t.throwsAsync(create({ ...own, roles: { a: own } }), { code: "invalid_request" });
  await t.throwsAsync(create({ ...own, same_host: true }), { code: "invalid_request" });
});
