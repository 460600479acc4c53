import test from "ava";
import { until } from "../../support/process.ts";
import { newLab, sh } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";
import { fakeMachine, hardware } from "../../support/sysfs.ts";

const server = await sharedServer(test);
const hooks = [{ before: sh("echo before") }];
const recover = (name) => ({ name, run: sh("echo recovered"), recovery: true });
const submit = (action, fields) => server.admin.request("tasks/submit", { action, ...fields });

test("a selector never picks a quarantined board, and before is skipped only where one is named", async (t) => {
  const devices = ["a", "b", "c"].map((name) => ({ name, driver: "simulated", labels: { board: "m3" } }));
  const actions = [recover("mend"), { name: "reserve", builtin: "reserve", recovery: true }];
  const lab = await newLab(t, server, { config: { devices, actions, hooks } });
  const [healthy, ...sick] = (await lab.devices()).map(({ device_id }) => device_id);
  const quarantine = (device_id) => server.admin.request("devices/quarantine", { device_id });
  await Promise.all(sick.map(quarantine));
  for (let round = 0; round < 4; round++) {
    const ran = await lab.ended(await submit("mend", { selector: "board=m3" }));
    t.like(ran, { device_id: healthy, stdout: "before\nrecovered\n" });
    const reservation = await server.admin.reserve({ selector: "board=m3" });
    t.is(reservation.info.device_id, healthy);
    await reservation.release();
  }
  t.is((await lab.run("mend", { device_id: healthy })).stdout, "before\nrecovered\n");
  t.is((await lab.run("mend", { device_id: sick[0] })).stdout, "recovered\n");

  await quarantine(healthy);
  t.is((await lab.get(await submit("mend", { selector: "board=m3" }))).waiting.reason, "quarantined");
  const { code, stdout } = await server.cli("run", "mend", "--on", "board=m3", "--all");
  t.is(code, 0);
  t.regex(stdout, /3 succeeded/);
});

test("a selector settles for an absent board only when no match is attached", async (t) => {
  const machine = fakeMachine();
  machine.plug("1", hardware.ft232("A"));
  machine.plug("2", hardware.ft232("B"));
  const lab = await newLab(t, server, { machine, config: { devices: [], actions: [recover("wake")], hooks } });
  const online = async () => (await lab.devices()).filter((device) => device.online);
  machine.unplug("1");
  await until(async () => (await online()).length === 1);
  const [{ device_id }] = await online();
  const tasks = await Promise.all([1, 2, 3, 4].map(() => submit("wake", { selector: "" })));
  for (const task of tasks) t.like(await lab.ended(task), { device_id, stdout: "before\nrecovered\n" });

  machine.unplug("2");
  await until(async () => (await online()).length === 0);
  t.like(await lab.ended(await submit("wake", { selector: "" })), { state: "succeeded", stdout: "recovered\n" });
});

test("a device that has left its host's config is refused at once, and works again when it is back", async (t) => {
  const [stays, goes] = ["stays", "goes"].map((name) => ({ name, driver: "simulated", labels: { rack: "r1" } }));
  const actions = [recover("kick")];
  const lab = await newLab(t, server, { config: { devices: [stays, goes], actions } });
  const { device_id } = (await lab.devices()).find(({ name }) => name === "goes");
  const hasAction = async () => (await server.admin.request("devices/get", { device_id })).actions.includes("kick");
  lab.save({ devices: [stays], actions });
  await until(async () => !(await hasAction()));
  const refused = await server.cli("run", "kick", "--device", device_id);
  t.is(refused.code, 125);
  t.regex(refused.stderr, /no longer in its host's config/);
  t.regex((await server.cli("inspect", device_id)).stdout, /no longer in its host's config/);
  t.regex((await server.cli("run", "kick", "--on", "rack=r1", "--all")).stdout, /1 skipped, 1 succeeded/);

  lab.save({ devices: [stays, goes], actions });
  await until(hasAction);
  t.is((await lab.run("kick", { device_id })).state, "succeeded");
});
