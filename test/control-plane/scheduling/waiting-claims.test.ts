import test from "ava";
import { until } from "../../support/process.ts";
import { random, times, watching } from "../../support/raw-client.ts";
import { labOn, leaseOf } from "../../support/raw-host.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);

/** Resolves once the server has parked a claim for each of the host's devices. */
async function park(host) {
  const claims = host.ids.map((device_id) => host.claim(60_000, device_id));
  await host.link.call("server/info");
  return { claims };
}

test.serial("a task for a waiting device shows as queued and then as offered", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host();
  const watcher = await watching(server, "tasks/+");
  t.teardown(watcher.end);
  const { claims } = await park(host);
  const task = await lab.submit();
  const assignment = await claims[0];
  t.like(task, { state: "queued", revision: 1 });
  t.like(await lab.get(task), { state: "offered", revision: 2, holds: host.ids[0] });
  const shown = () => watcher.messages.flatMap(({ body }) => (body.task_id === task.task_id ? body.state : []));
  await until(() => shown().length === 2);
  t.deepEqual(shown(), ["queued", "offered"]);
  t.like(await host.link.call("renew", leaseOf(assignment)), { cancel: false });
});

test.serial("a repeated submission takes no waiting device", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host();
  const idempotency_key = random();
  const first = await lab.submit({ idempotency_key });
  await host.work();
  const { claims } = await park(host);
  t.like(await lab.submit({ idempotency_key }), { task_id: first.task_id, state: "succeeded" });
  const next = await lab.submit();
  t.is((await claims[0]).task_id, next.task_id);
});

test.serial("of a burst of tasks, the oldest go to the waiting devices, one each", async (t) => {
  const lab = labOn(t, server);
  const { claims } = await park(await lab.host({ count: 3 }));
  const ids = (await times(8, () => lab.submit())).map(({ task_id }) => task_id);
  t.deepEqual((await Promise.all(claims)).map(({ task_id }) => task_id).sort(), ids.slice(0, 3));
  t.is(await server.db.collection("tasks").countDocuments({ action: lab.action, state: "queued" }), 5);
});
