import test from "ava";
import { spawnMuster } from "../../support/process.ts";
import { ready } from "../../support/raw-client.ts";
import { labOn } from "../../support/raw-host.ts";
import { controllerServerCaughtUp } from "../../support/replication.ts";
import { ownServer, sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);
const FAILED = { cause: "device_removed" };

/** The host reports that this device has left its config. */
const remove = (host, device_id) =>
  host.link.call("heartbeat", {
    devices: ready(...host.ids).devices.map((each) =>
      each.device_id === device_id ? { device_id, status: "removed" } : each,
    ),
  });

test("`muster run` ends with 125 when the device that it waits for leaves its host's config", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host();
  const run = spawnMuster(["run", lab.action, "--on", "pool=default", "--profile", server.profilePath]);
  await run.waitFor("busy");
  await remove(host, host.ids[0]);
  t.is(await run.exited, 125);
  t.regex(run.stderr(), /removed from their hosts' configs/);
});

test("only the tasks that needed a removed or retired device fail", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host({ count: 2, device: { actions: [lab.action, "reserve"] } });
  const [goes, stays] = host.ids;
  const bySelector = await lab.submit({ require_match: true });
  const patient = await lab.submit();
  const named = await lab.submit({ device_id: goes });
  const reservation = await server.admin.request("reservations/create", { device_id: goes, for_ms: 1000 });
  await remove(host, goes);
  for (const task of [named, reservation]) t.like(await lab.reaches(task, "failed"), FAILED);
  await controllerServerCaughtUp(server);
  t.like(await lab.reaches(await lab.submit({ device_id: goes }), "failed"), FAILED);
  t.like(await lab.get(bySelector), { state: "queued" });

  await server.admin.request("devices/retire", { device_id: stays });
  t.like(await lab.reaches(bySelector, "failed"), FAILED);
  t.like(await lab.get(patient), { state: "queued" });
});

test("a task that returns to the queue after its device was removed fails", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host();
  const [device_id] = host.ids;
  const retried = await lab.submit({ require_match: true, max_attempts: 2 });
  const lease = await host.start();
  const behind = await lab.submit({ device_id });
  await remove(host, device_id);
  await lab.reaches(behind, "failed");
  await host.finish(lease, { outcome: "failed", cause: "lab" });
  t.like(await lab.reaches(retried, "failed"), FAILED);
});

test("a task whose device was removed just before the server died fails after the restart", async (t) => {
  const own = await ownServer(t, server);
  const lab = labOn(t, own);
  const host = await lab.host();
  const task = await lab.submit({ device_id: host.ids[0] });
  await remove(host, host.ids[0]);
  await own.stop("SIGKILL");
  await own.start();
  t.like(await lab.reaches(task, "failed"), FAILED);
});
