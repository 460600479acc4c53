import test from "ava";
import { until } from "../../support/process.ts";
import { codeOf, times } from "../../support/raw-client.ts";
import { labOn, leaseOf, part } from "../../support/raw-host.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);

/** A host that runs one new task. */
async function running(t, terms = {}) {
  const lab = labOn(t, server);
  const host = await lab.host();
  const task = await lab.submit(terms);
  return { lab, host, task, lease: await host.start() };
}

test("a claim repeats its offer until the first renewal, and is a conflict from then until the result", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host();
  const [, next] = await times(2, () => lab.submit());
  const offer = await host.claim();
  await host.link.end();
  await host.connect();
  t.deepEqual(await host.claim(), offer);
  await host.link.call("renew", leaseOf(offer));
  t.is(codeOf(await host.link.ask("claim", { device_id: host.ids[0], wait_ms: 1000 })), "conflict");
  const [, following] = await Promise.all([host.finish(leaseOf(offer)), host.claim()]);
  t.is(following.task_id, next.task_id);
});

test("an offer that is not taken up goes to another device, and spends no attempt", async (t) => {
  const lab = labOn(t, server);
  const [idle, eager] = await times(2, () => lab.host());
  const task = await lab.submit();
  const offer = await idle.claim();
  t.like(await eager.claim(60_000), { task_id: task.task_id, attempt: 1 });
  t.is(codeOf(await idle.link.ask("renew", leaseOf(offer))), "lease_lost");
  await eager.work();
  t.like(await lab.get(task), { state: "succeeded", attempts: [{ host_id: eager.host_id }] });
});

test("the database itself refuses a second holder of a device", async (t) => {
  const { lab, host, task } = await running(t);
  const other = await lab.submit();
  const tasks = server.db.collection("tasks");
  await t.throwsAsync(tasks.updateOne({ _id: other.task_id }, { $set: { held_devices: [host.ids[0]] } }), {
    code: 11000,
  });

  // A holder that the server's memory knows nothing of.
  const second = await lab.host();
  const stored = await tasks.findOne({ _id: task.task_id });
  const lease = { lease_id: "l_unseen", host_id: second.host_id, device_id: second.ids[0] };
  await tasks.insertOne({ ...stored, _id: "t_unseen", held_devices: [second.ids[0]], lease });
  t.is(codeOf(await second.link.ask("claim", { device_id: second.ids[0] })), "conflict");
  t.is((await (await lab.host()).claim()).task_id, other.task_id);
});

test("a lease that is not renewed is lost, and a late result is kept and changes no outcome", async (t) => {
  const { lab, host, task, lease } = await running(t, { lease_ms: 1000 });
  await lab.reaches(task, "lost");
  t.is(codeOf(await host.link.ask("renew", lease)), "lease_lost");
  t.is(codeOf(await host.finish(lease, { exit_code: 0, output: "first" })), "lease_lost");
  t.is(codeOf(await host.finish(lease, { outcome: "failed", output: "second" })), "lease_lost");
  t.like(await lab.get(task), {
    state: "lost",
    cause: "lease_lost",
    attempts: [{ outcome: "lost", late: { outcome: "succeeded", output: "first" } }],
  });
  t.is(await host.claim(), null);
});

test("a lost task gives its device up once its host is revoked, and not while it is only away", async (t) => {
  const [away, revoked] = await times(2, () => running(t, { lease_ms: 1000 }));
  await away.host.link.end();
  for (const { lab, task } of [away, revoked]) await lab.reaches(task, "lost");
  await server.admin.request("hosts/revoke", { host_id: revoked.host.host_id });
  await until(async () => (await revoked.lab.get(revoked.task)).holds === null);
  t.like(await revoked.lab.get(revoked.task), { state: "lost", attempts: [{ outcome: "lost" }] });
  t.like(await away.lab.get(away.task), { holds: away.host.ids[0] });
});

test("a lost task is queued again while attempts remain, and the old lease cannot end the new attempt", async (t) => {
  const { lab, host, task, lease } = await running(t, { lease_ms: 2000, max_attempts: 2 });
  const other = await lab.host();
  await other.start();
  t.is(codeOf(await host.finish(lease)), "lease_lost");
  const { attempts } = await lab.reaches(task, "lost");
  t.like(attempts, [
    { outcome: "lost", late: { outcome: "succeeded" } },
    { attempt: 2, host_id: other.host_id, outcome: "lost" },
  ]);
});

test("a lab fault is tried again, a failing action is not, and each result's repeat is answered alike", async (t) => {
  const { lab, host, task, lease } = await running(t, { max_attempts: 3 });
  const fault = { outcome: "failed", cause: "lab" };
  t.like(await host.finish(lease, fault), { result: { state: "queued" } });
  const second = await host.start();
  const replies = await times(5, () => host.finish(second, { outcome: "failed", exit_code: 3 }));
  for (const reply of [...replies, await host.finish(second)]) t.like(reply, { result: { state: "failed" } });
  t.like(await host.finish(lease, fault), { result: { state: "queued" } });
  const { attempts, state } = await lab.get(task);
  t.deepEqual([state, attempts.length, attempts[1].exit_code, attempts[1].late], ["failed", 2, 3, undefined]);
});

test("a timeout ends a task whose host keeps renewing and never stops it", async (t) => {
  const { lab, host, task, lease } = await running(t, { timeout_ms: 300, max_attempts: 2 });
  await until(async () => (await host.link.call("renew", lease)).cancel);
  await until(async () => codeOf(await host.link.ask("renew", lease)) === "lease_lost");
  t.like(await lab.get(task), { state: "failed", cause: "timeout", holds: host.ids[0] });
  await host.claim();
  t.like(await lab.get(task), { holds: null, stopping: false });
});

test("an action that failed by itself keeps its verdict, though the order to stop was on its way", async (t) => {
  const { lab, host, task, lease } = await running(t, { timeout_ms: 1 });
  await until(async () => (await lab.get(task)).stopping);
  await host.finish(lease, { outcome: "failed", cause: "action", exit_code: 3 });
  t.like(await lab.get(task), { state: "failed", cause: "action", attempts: [{ exit_code: 3 }] });
});

test("a timeout still binds a task that was cancelled, and whose host ignores that", async (t) => {
  const { lab, host, task, lease } = await running(t, { timeout_ms: 3000 });
  await lab.cancel(task);
  await host.link.call("renew", lease);
  await until(async () => (await lab.get(task)).ended_at);
  const { ended_at, lease_ms, attempts } = await lab.get(task);
  t.true(Date.parse(ended_at) - Date.parse(attempts[0].started_at) < lease_ms, "It was the lease that ended it.");
});

test("a host that stops an action for its timeout has failed it, not cancelled it", async (t) => {
  const { lab, host, task, lease } = await running(t, { timeout_ms: 1 });
  await until(async () => (await lab.get(task)).stopping);
  await host.finish(lease, { outcome: "cancelled" });
  t.like(await lab.get(task), { state: "failed", cause: "timeout" });
});

test("a task fails if it has not started by its deadline, which binds no task that has", async (t) => {
  const { lab, host, task, lease } = await running(t, { start_within_ms: 4000 });
  const waiting = await lab.submit({ start_within_ms: 4000 });
  t.like(await lab.reaches(waiting, "failed"), { cause: "not_started", attempts: [] });
  await host.finish(lease);
  t.like(await lab.get(task), { state: "succeeded" });
});

test("a task is cancelled once its client stops saying that it is there", async (t) => {
  const lab = labOn(t, server);
  const kept = await lab.submit({ client_lease_ms: 3000 });
  const left = await lab.submit({ client_lease_ms: 4000 });
  await until(async () => {
    await server.admin.request("tasks/keepalive", { task_id: kept.task_id });
    return (await lab.get(left)).cause === "client_gone";
  });
  t.like(await lab.get(kept), { state: "queued" });
});

test("cancelling tells the host at once, and the device is free only when it has stopped", async (t) => {
  const { lab, host, task, lease } = await running(t, { max_attempts: 2 });
  await host.link.subscribe(`${host.link.scope}event`);
  t.like(await lab.cancel(task), { state: "running", stopping: true });
  t.deepEqual((await until(() => host.link.messages[0])).body, { type: "cancel", ...lease });
  t.true((await host.link.call("renew", lease)).cancel);
  t.is(codeOf(await host.link.ask("claim", { device_id: host.ids[0] })), "conflict");
  t.like(await host.finish(lease, { outcome: "failed", cause: "lab" }), { result: { state: "cancelled" } });
  t.is(await host.claim(), null);
  t.like(await lab.cancel(task), { state: "cancelled", cause: "cancelled" });
});

test("a cancellation that races the first renewal or the result leaves a consistent record", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host();
  for (let round = 0; round < 20; round++) {
    const task = await lab.submit();
    const lease = leaseOf(await host.claim());
    const steps = [() => lab.cancel(task), () => host.link.ask("renew", lease)];
    const replies = await Promise.all((round % 2 ? steps : steps.toReversed()).map((step) => step()));
    const started = replies[round % 2].ok;
    if (started) await Promise.all([lab.cancel(task), host.finish(lease)]);
    const { state, attempts, holds } = await lab.get(task);
    t.deepEqual([state, attempts.length, holds], started ? ["succeeded", 1, null] : ["cancelled", 0, null]);
  }
});

test("another host's device or lease looks like none, and stays as it was", async (t) => {
  const { lab, host, task, lease } = await running(t);
  const stranger = await lab.host();
  const before = await lab.get(task);
  const fields = { outcome: "failed", offset: 0, parts: [part("x")], healthy: false };
  const theirs = { ...lease, device_id: host.ids[0] };
  const none = { task_id: "t_none", lease_id: "l_none", device_id: "d_none" };
  for (const operation of ["claim", "renew", "log", "result", "devices/health"]) {
    const errorFor = async (ids) => {
      const { error } = await stranger.link.ask(operation, { ...fields, ...ids });
      return { ...error, message: error.message.replace(ids.device_id, "") };
    };
    t.like(await errorFor(theirs), { ...(await errorFor(none)), code: "not_found" }, operation);
  }
  t.deepEqual(await lab.get(task), before);
});
