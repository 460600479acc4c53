import { setTimeout as sleep } from "node:timers/promises";
import test from "ava";
import { benchOn } from "../../support/groups.ts";
import { until } from "../../support/process.ts";
import { ready } from "../../support/raw-client.ts";
import { leaseOf } from "../../support/raw-host.ts";
import { startServer } from "../../support/server.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);
const PAIR = { tx: "", rx: "" };

function keepOnline(t, ...hosts) {
  const timer = setInterval(() => hosts.map(({ link, ids }) => link.ask("heartbeat", ready(...ids))), 2000);
  t.teardown(() => clearInterval(timer));
}

test("a holder that needs a device which is kept for a group gets it, so neither waits for ever", async (t) => {
  const bench = benchOn(t, server);
  const [one, two] = await bench.host({}, {});
  keepOnline(t, one.host);
  await bench.ask("reservations/create", { device_id: one.id, for_ms: 600_000 });
  await one.hold();
  const group = await bench.group(PAIR);
  const probe = await bench.submit({ device_id: two.id });
  await until(async () => (await bench.get(probe)).waiting.message.includes(group.task_id));
  t.is((await two.start()).task_id, probe.task_id);
});

test("a stream of tasks that each outlast a group's first wait does not starve it", async (t) => {
  const bench = benchOn(t, server);
  const devices = await bench.host({}, {});
  keepOnline(t, devices[0].host);
  let group: { task_id: string };
  const work = async (device, firstMs: number) => {
    for (let ms = firstMs; ; ms = 12_000) {
      await bench.submit({ device_id: device.id });
      const assignment = await device.claim(60_000);
      const lease = leaseOf(assignment);
      await device.host.link.call("renew", lease);
      if (assignment.action === "reserve") return device.ready(lease);
      if (device === devices[1]) group ??= await bench.group(PAIR);
      await sleep(ms);
      await device.finish(lease, { outcome: "succeeded" });
    }
  };
  await Promise.all([work(devices[0], 3000), work(devices[1], 12_000)]);
  t.truthy(await bench.becomes(group, "held"));
});

test("a group whose device is not taken up gives the others back, and is served by another", async (t) => {
  const bench = benchOn(t, server);
  const devices = await bench.host({}, {}, {});
  keepOnline(t, devices[0].host);
  const group = await bench.group(PAIR);
  const { tx, rx } = await bench.devicesOf(group);
  const willing = devices.find(({ id }) => id === tx);
  const lease = await willing.hold();
  await until(async () => (await willing.host.link.call("renew", lease)).cancel, "it to be stopped", 90_000);
  t.is((await bench.info(group)).state, "waiting");
  await willing.finish(lease);
  await Promise.all(devices.filter(({ id }) => id !== rx).map((device) => device.hold()));
  t.truthy(await bench.becomes(group, "held"));
});

test("a server that was killed between a group's steps takes the rest when it starts", async (t) => {
  const own = await startServer();
  t.teardown(() => own.dispose());
  const bench = benchOn(t, own);
  const devices = await bench.host({}, {});
  const tasks = own.db.collection("tasks");
  async function killThen(rewind) {
    await own.stop("SIGKILL");
    await rewind();
    await own.start();
    await devices[0].host.connect();
  }
  const group = await bench.group(PAIR);
  await bench.devicesOf(group);
  const change = (_id, $set) => tasks.updateOne({ _id }, { $set, $inc: { revision: 1 } });
  await killThen(() => tasks.deleteMany({ "member_of.role": "rx" }));
  const leases = await Promise.all(devices.map((device) => device.hold()));
  await bench.becomes(group, "held");
  await killThen(() =>
    change(group.task_id, { state: "ending", stop: { cause: "cancelled" }, hold_ended: "released" }),
  );
  for (const [index, lease] of leases.entries()) {
    await bench.becomes(lease, "ending");
    await devices[index].finish(lease);
  }
  await bench.reaches(group, "succeeded");
  t.is(await tasks.countDocuments({ held_devices: { $exists: true } }), 0);

  // A backup can have a group from after its end, and its members from before.
  const torn = await bench.group(PAIR);
  const orphans = await Promise.all(devices.map((device) => device.hold()));
  await killThen(() =>
    tasks.updateOne({ _id: torn.task_id }, { $set: { state: "cancelled" }, $unset: { held_devices: 1 } }),
  );
  for (const orphan of orphans) t.truthy(await bench.becomes(orphan, "ending"));
});
