import test from "ava";
import { benchOn } from "../../support/groups.ts";
import { until } from "../../support/process.ts";
import { random, times } from "../../support/raw-client.ts";
import { labOn, leaseOf } from "../../support/raw-host.ts";
import { awaiting, EXEC, newLab, sh } from "../../support/real-host.ts";
import { hostServerCaughtUp } from "../../support/replication.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);
const ask = (operation, fields = {}) => server.admin.request(operation, fields, { retryMs: 30_000 });
const FAILED = { outcome: "failed", cause: "action", exit_code: 1 };

async function suspicionOf(deviceId) {
  const { attention } = await ask("fleet/status");
  return attention.find(({ concern }) => concern === "suspect")?.examples.find(({ id }) => id === deviceId)?.detail;
}

/** A host whose devices a test drives by hand. */
async function boards(t, count) {
  const lab = labOn(t, server);
  const host = await lab.host({ count });
  async function run(deviceId, result = {}) {
    await lab.submit();
    await host.finish(await host.start(deviceId), result);
  }
  /** The first device fails three times while the second passes. */
  async function makeSuspect() {
    for (let round = 0; round < 3; round++) {
      await run(host.ids[1]);
      await run(host.ids[0], FAILED);
    }
    await until(() => suspicionOf(host.ids[0]));
  }
  /** Long enough for the server to have looked for a better device. */
  async function isPassedOver(deviceId) {
    await hostServerCaughtUp(server);
    return (await host.claim(300, deviceId)) === null;
  }
  return { lab, host, ids: host.ids, run, makeSuspect, isPassedOver };
}

/** A real agent with six boards. */
async function sixBoards(t, actions = [EXEC]) {
  const labels = { rack: random(4) };
  const devices = ["dead", "b", "c", "d", "e", "f"].map((name) => ({ name, driver: "simulated", labels }));
  const lab = await newLab(t, server, { config: { devices, actions } });
  const all = await until(async () => {
    const found = (await lab.devices()).filter(({ online }) => online);
    return found.length === 6 && found;
  });
  const start = (script, fields = {}) =>
    ask("tasks/submit", { action: "exec", selector: `rack=${labels.rack}`, params: { argv: sh(script) }, ...fields });
  return { ...lab, start, dead: all.find(({ name }) => name === "dead").device_id };
}

test.serial("a dead board that fails fast takes at most 6 of 30 tasks, and status names it", async (t) => {
  const lab = await sixBoards(t);
  const tasks = await times(30, () => lab.start(`[ $MUSTER_DEVICE_NAME = dead ] && exit 1; ${awaiting("go")}`));
  t.regex(await until(() => suspicionOf(lab.dead)), /failed its last \d runs of exec.*still running/);
  lab.touch("go");
  const failed = (await Promise.all(tasks.map(lab.ended))).filter(({ state }) => state === "failed");
  t.true(failed.length <= 6, `${failed.length} failed`);
  t.regex(await suspicionOf(lab.dead), /5 passing/);
  t.regex((await ask("fleet/inspect", { reference: lab.dead })).diagnosis.join(), /failed its last/);
});

test.serial(
  "an exit code that the config calls a lab fault is retried elsewhere, and quarantines no fleet",
  async (t) => {
    const lab = await sixBoards(t, [{ ...EXEC, lab_fault_exit_codes: [74] }]);
    t.like(await lab.ended(await lab.start("exit 73", { max_attempts: 2 })), { cause: "action", attempt: 1 });
    const { task, cause, exit_code } = await lab.ended(await lab.start("exit 74", { max_attempts: 6 }));
    t.deepEqual([cause, exit_code], ["lab", 74]);
    t.is(new Set(task.attempts.map(({ device_id }) => device_id)).size, 6);
    await lab.ended(await lab.start("exit 74", { max_attempts: 18 }));
    t.deepEqual(new Set((await lab.devices()).map(({ state }) => state)), new Set(["enrolled"]));
  },
);

test.serial("a suspect stays one across a restart, until it is released", async (t) => {
  const { lab, host, ids, makeSuspect, isPassedOver } = await boards(t, 2);
  const restart = () =>
    server
      .stop()
      .then(() => server.start())
      .then(host.connect);
  await makeSuspect();
  await restart();
  t.regex(await suspicionOf(ids[0]), /last 3 runs.*1 passing/);
  const { task_id } = await lab.submit();
  t.true(await isPassedOver(ids[0]));
  await ask("devices/release", { device_id: ids[0] });
  t.like(await host.claim(60_000), { task_id });
  await restart();
  t.falsy(await suspicionOf(ids[0]));
});

test.serial("a suspect gets one trial after a pause, and a pass clears it", async (t) => {
  const { lab, host, ids, run, makeSuspect, isPassedOver } = await boards(t, 2);
  async function letPass(minutes) {
    await server.stop();
    const earlier = (field) => ({ [field]: { $subtract: [`$$this.${field}`, minutes * 60_000] } });
    const moved = { $mergeObjects: ["$$this", earlier("started_at"), earlier("ended_at")] };
    const update = [{ $set: { attempts: { $map: { input: "$attempts", in: moved } } } }];
    await server.db.collection("tasks").updateMany({ action: lab.action }, update);
    await server.start();
    await host.connect();
  }
  await makeSuspect();
  await run(ids[1]);
  await letPass(6);
  await run(ids[0], FAILED);
  await lab.submit();
  t.true(await isPassedOver(ids[0]));
  await letPass(21);
  await host.finish(await host.start(ids[0]));
  t.true(await until(async () => !(await suspicionOf(ids[0]))));
});

test.serial("a retry does not wait for a device that one task has held for over an hour", async (t) => {
  const { lab, host, ids } = await boards(t, 2);
  const long = await lab.submit({ device_id: ids[1] });
  await host.start(ids[1]);
  const { task_id } = await lab.submit({ max_attempts: 2 });
  await host.work({ outcome: "failed", cause: "lab" });
  await server.stop();
  const $set = { "attempts.0.started_at": new Date(Date.now() - 3_700_000) };
  await server.db.collection("tasks").updateOne({ _id: long.task_id }, { $set });
  await server.start();
  await host.connect();
  t.like(await host.claim(30_000), { task_id });
  t.like(await lab.get(long), { state: "running" });
});

test("a suspect takes a task that names it, and passing that clears it", async (t) => {
  const { lab, host, ids, makeSuspect, isPassedOver } = await boards(t, 2);
  await makeSuspect();
  const waiting = await lab.submit();
  t.true(await isPassedOver(ids[0]));
  t.regex((await lab.get(waiting)).waiting.message, /^\S+ is free, but keeps failing this work.*waits for another/);
  const named = await lab.submit({ device_id: ids[0] });
  t.deepEqual([await host.work(), await host.work()], [named.task_id, waiting.task_id]);
});

test("a suspect takes the work once no peer can", async (t) => {
  const { lab, host, ids, makeSuspect, isPassedOver } = await boards(t, 2);
  await makeSuspect();
  const { task_id } = await lab.submit();
  t.true(await isPassedOver(ids[0]));
  const claim = host.claim(60_000);
  await ask("devices/quarantine", { device_id: ids[1] });
  t.like(await claim, { task_id });
});

test("work that starts to fail on every board makes no suspect, and no claim waits", async (t) => {
  const { lab, host, ids, run } = await boards(t, 3);
  for (const id of ids) await run(id);
  await times(15, () => lab.submit());
  for (let index = 0; index < 15; index++) {
    const assignment = await host.claim(0, ids[index % 3]);
    t.truthy(assignment);
    await host.finish(leaseOf(assignment), FAILED);
  }
  // The first board happens to get none of the mended work.
  for (let round = 0; round < 3; round++) for (const id of ids.slice(1)) await run(id);
  for (const id of ids) t.falsy(await suspicionOf(id));
});

test("three failures in a row are put down to chance if the peers often fail too", async (t) => {
  const { ids, run } = await boards(t, 2);
  for (const result of [{}, FAILED, {}]) {
    await run(ids[0], FAILED);
    await run(ids[1], result);
    await run(ids[1]);
  }
  t.falsy(await suspicionOf(ids[0]));
});

test("a board that fails work which no peer has had lets a free peer go first", async (t) => {
  const { lab, host, ids, run } = await boards(t, 2);
  for (let round = 0; round < 3; round++) await run(ids[0], FAILED);
  const first = host.claim(60_000, ids[0]);
  const second = host.claim(60_000, ids[1]);
  const { task_id } = await lab.submit();
  t.like(await second, { task_id });
  await host.finish(leaseOf(await second));
  await lab.submit();
  await host.finish(leaseOf(await first), FAILED);
  t.regex(await until(() => suspicionOf(ids[0])), /last 4 runs/);
});

test("a retry waits for a busy device that it has not tried, and then goes to any", async (t) => {
  const { lab, host, ids, isPassedOver } = await boards(t, 2);
  await lab.submit({ device_id: ids[1] });
  const busy = await host.start(ids[1]);
  const task = await lab.submit({ max_attempts: 3 });
  const fault = { outcome: "failed", cause: "lab" };
  await host.work(fault);
  t.true(await isPassedOver(ids[0]));
  t.regex((await lab.get(task)).waiting.message, /^\S+ is free, but this task has tried it already.* holds /);
  const later = await lab.submit();
  t.is(await host.work(), later.task_id);
  await host.finish(busy);
  await host.finish(await host.start(ids[1]), fault);
  t.is(await host.work(), task.task_id);
});

test("a reservation counts by its command's exit code, and a group passes a suspect over", async (t) => {
  const bench = benchOn(t, server);
  const [dead, ...good] = await bench.host({}, {}, {});
  const selector = `${bench.selector},!spare`;
  async function reserve(device, exit_code, fields = { runs_command: true }) {
    const { task_id } = await ask("reservations/create", { selector, for_ms: 600_000, ...fields });
    const lease = await device.hold();
    await bench.becomes({ task_id }, "held");
    await ask("reservations/release", { task_id, exit_code });
    await hostServerCaughtUp(server);
    await device.finish(lease);
  }
  for (let round = 0; round < 3; round++) {
    await reserve(good[0], 0);
    // Somebody's look at its console is no pass.
    await reserve(dead, undefined, {});
    await reserve(dead, 1);
  }
  t.regex(await until(() => suspicionOf(dead.id)), /last 3 runs of reserve/);
  const roles = { tx: "!spare", rx: "!spare" };
  const [first, second] = [await bench.group(roles), await bench.group(roles)];
  t.deepEqual(Object.values(await bench.devicesOf(first)).sort(), good.map(({ id }) => id).sort());
  await bench.cancel(first);
  t.false(Object.values(await bench.devicesOf(second)).includes(dead.id));
});
