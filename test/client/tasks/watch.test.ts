import test from "ava";
import { connect } from "../../../client/index.ts";
import { limits } from "../../../schemas/limits.ts";
import { freePort, spawnMuster } from "../../support/process.ts";
import { times } from "../../support/raw-client.ts";
import { labOn } from "../../support/raw-host.ts";
import { sharedServer } from "../../support/shared-server.ts";
import { startTunnel } from "../../support/tunnel.ts";

// What it advertises leads nowhere, so that a client finds no way around a tunnel.
const args = ["--heartbeat-seconds", "600", "--advertise", `127.0.0.1:${await freePort()}`];
const server = await sharedServer(test, { args });

/** A watch of tasks behind a tunnel. `nextSync` gives the ids and states that came before the next `synced`. */
async function watchTasks(t, options?) {
  const tunnel = await startTunnel(t, server.port);
  const controller = await connect({ ...server.admin.profile, urls: [`mqtts://127.0.0.1:${tunnel.port}`] });
  t.teardown(() => controller.close());
  const events = controller.watch(["tasks"], options);
  const next = async () => (await events.next()).value;
  async function nextSync() {
    const seen = [];
    for (let event = await next(); event.kind !== "synced"; event = await next()) {
      seen.push(`${event.entity.task_id} ${event.entity.state}`);
    }
    return seen.sort();
  }
  return { tunnel, next, nextSync };
}

test.serial("a watch learns of each task that ended while it was away, once, whenever that began", async (t) => {
  const lab = labOn(t, server);
  const ended = async () => lab.cancel(await lab.submit());
  await ended();
  const [old, recent, staying, purged] = await times(4, () => lab.submit());
  // Too old for the query for recent tasks to find it.
  await server.stop();
  const tasks = server.db.collection("tasks");
  await tasks.updateOne({ _id: old.task_id }, { $set: { created_at: new Date(Date.now() - 3_600_000) } });
  await server.start();

  const { tunnel, next, nextSync } = await watchTasks(t);
  t.is((await nextSync()).length, 4);
  await ended();
  t.deepEqual([(await next()).entity.state, (await next()).entity.state], ["queued", "cancelled"]);

  tunnel.shut();
  await Promise.all([old, recent, purged].map(lab.cancel));
  await tasks.deleteOne({ _id: purged.task_id });
  const brief = await times(limits.pageItems + 1, ended);
  tunnel.reopen();
  const cancelled = [old, recent, ...brief].map(({ task_id }) => `${task_id} cancelled`);
  t.deepEqual(await nextSync(), [...cancelled, `${staying.task_id} queued`].sort());

  tunnel.shut();
  tunnel.reopen();
  t.deepEqual(await nextSync(), [`${staying.task_id} queued`]);
  await lab.cancel(staying);
});

test.serial("a watch of one task gets its end after a gap, and each outage is reported once", async (t) => {
  const lab = labOn(t, server);
  const task = await lab.submit();
  const outages = [];
  const { tunnel, nextSync } = await watchTasks(t, { id: task.task_id, onRetry: ({ code }) => outages.push(code) });
  await nextSync();
  tunnel.shut();
  await lab.cancel(task);
  tunnel.reopen();
  t.deepEqual(await nextSync(), [`${task.task_id} cancelled`]);
  t.deepEqual(outages, ["unavailable"]);
});

test.serial("muster watch prints the changes that match, and goes on after a restart without repeats", async (t) => {
  const lab = labOn(t, server);
  const labels = { suite: "watched" };
  const existing = await lab.submit({ labels });
  const watch = spawnMuster(["watch", "tasks", "-l", "suite=watched", "--profile", server.profilePath]);
  t.teardown(() => watch.stop("SIGKILL"));
  await watch.waitFor("Watching");
  await lab.submit();
  const task = await lab.submit({ labels });
  await watch.waitFor(task.task_id);
  await server.stop();
  await server.start();
  await watch.waitFor("Up to date again");
  await lab.cancel(existing);
  await watch.waitFor("cancelled");
  t.is(await watch.stop("SIGINT"), 0);
  const lines = watch.stdout().trim().split("\n");
  t.deepEqual(
    lines.map((line) => line.split("  ").slice(1, 4)),
    [
      [task.task_id, lab.action, "queued"],
      [existing.task_id, lab.action, "cancelled"],
    ],
  );
});
