import test from "ava";
import { RESERVE } from "../support/consoles.ts";
import { benchOn } from "../support/groups.ts";
import { until } from "../support/process.ts";
import { asHost, board, deviceOf, hostOf, hostWithDevice, ready, registerHost, times } from "../support/raw-client.ts";
import { awaiting, EXEC, newLab, sh } from "../support/real-host.ts";
import { ownServer } from "../support/shared-server.ts";
import { fakeMachine, hardware } from "../support/sysfs.ts";
import { button, dashboardOf, panel, rowNames, sharedDashboard, shows } from "./support.ts";

const { server, browser, dashboard } = await sharedDashboard(test);
const ask = (operation, fields = {}) => server.admin.request(operation, fields);
const visit = (page, address) => page.goto(`${dashboard.origin}/#/${address}`);
const diagnosis = (page) => panel(page, "Diagnosis");
const rowOf = (page, id) => page.getByRole("row").filter({ hasText: id });

async function newHost(t, name, labels = {}, on = server) {
  const host = await hostWithDevice(on, { name }, { labels });
  t.teardown(host.link.end);
  return host;
}

/** Opens a button's question, lets something happen elsewhere, and then confirms. */
async function confirmAfter(page, verb, meanwhile) {
  await button(page, verb).click();
  await meanwhile();
  await button(page.getByRole("dialog"), verb).click();
  return page.getByRole("dialog").getByRole("alert");
}

test.serial("offline hosts need attention by name, and what has left the fleet leaves its totals", async (t) => {
  const own = await ownServer(t, server, "--heartbeat-seconds", "300");
  const [up, down, revoked] = await Promise.all(["up", "down", "gone"].map((name) => newHost(t, name, {}, own)));
  const { device_id } = await up.link.call("devices/enroll", board("usb-2"));
  await up.link.call("heartbeat", ready(up.device_id, device_id));
  await own.admin.request("devices/retire", { device_id });
  await own.admin.request("devices/quarantine", { device_id: revoked.device_id });
  await own.admin.request("hosts/revoke", revoked);
  const page = await dashboardOf(browser, own).open(t);
  const attention = panel(page, "Needs attention");
  await Promise.all([shows(attention, "Nothing does"), shows(panel(page, "Devices"), "of 2 online")]);

  await down.link.call("heartbeat", ready());
  await shows(attention, "1 offline device");
  await down.link.end();
  await shows(attention, "1 host offline");
  await attention.getByRole("link", { name: /down/ }).waitFor();
  for (const kind of ["Hosts", "Devices"]) {
    await shows(panel(page, kind), "1 of 2 online");
    t.deepEqual(
      await panel(page, kind)
        .locator(".bar span")
        .evaluateAll((all) => all.map((each) => each.className)),
      ["good", "bad"],
    );
  }
  const { stdout } = await own.cli("status");
  t.regex(stdout, /^Hosts +2 active; 1 online, 1 offline; not counted: 1 revoked$/m);
  t.regex(stdout, new RegExp(`1 host offline:\n +${down.host_id} +down +It is offline`));
});

test.serial(
  "a host was last seen when it was last heard, not when it was missed or its server restarted",
  async (t) => {
    const own = await ownServer(t, server, "--heartbeat-seconds", "2");
    const [frozen, lively] = await Promise.all(["frozen", "lively"].map((name) => newHost(t, name, {}, own)));
    const joinedAt = new Date();
    const beating = setInterval(() => void lively.link.ask("heartbeat", ready(lively.device_id)), 200);
    t.teardown(() => clearInterval(beating));
    const page = await dashboardOf(browser, own).open(t, `hosts/${frozen.host_id}`);
    await shows(diagnosis(page), "missed 3 heartbeats");
    const { last_seen_at, history } = await hostOf(own, frozen);
    t.true(Date.parse(last_seen_at) <= joinedAt.getTime());
    t.is(history.at(-1).event, "silence");
    await panel(page, "Details").locator(`time[datetime="${last_seen_at}"]`).first().waitFor();
    t.true(Date.parse((await hostOf(own, lively)).last_seen_at) > joinedAt.getTime());

    await until(() => own.db.collection("heard").findOne({ at: { $gt: joinedAt } }));
    clearInterval(beating);
    await own.stop("SIGKILL");
    const crashedAt = Date.now();
    await own.start();
    const heardAt = Date.parse((await hostOf(own, lively)).last_seen_at);
    t.true(joinedAt.getTime() < heardAt && heardAt <= crashedAt);
  },
);

test.serial(
  "every view says why a device takes no work: a health check, its host's disk, or its removal",
  async (t) => {
    const config = { actions: [EXEC, RESERVE], hooks: [{ health: sh(awaiting("checked")) }] };
    const lab = await newLab(t, server, { config });
    const page = await dashboard.open(t, `devices/${lab.deviceId}`);
    await shows(diagnosis(page), "running its health check");
    await button(page, "Reserve for 30 minutes").click();
    await shows(panel(page, "Console"), "board is running its health check");
    await button(page, "Stop waiting").click();
    lab.touch("checked");
    await shows(diagnosis(page), "Nothing is in its way");

    lab.save({ devices: [] });
    await shows(diagnosis(page), "no longer in its host's config");
    t.notRegex(await diagnosis(page).textContent(), /cable/);
    await visit(page, `devices?host=${lab.hostId}`);
    await shows(rowOf(page, lab.deviceId), "Not in config");

    const full = await newHost(t, "full");
    const problems = [{ kind: "disk", message: "Its disk is read-only.", blocks_work: true }];
    await full.link.call("describe", { agent_version: "1", problems });
    await visit(page, `devices?host=${full.host_id}`);
    await shows(rowOf(page, full.device_id), "Host takes no work");
    await visit(page, `devices/${full.device_id}`);
    await shows(diagnosis(page), "Its disk is read-only.");
  },
);

test.serial("a reserved board shows its holder and that it was unplugged, and retiring it ends the hold", async (t) => {
  const machine = fakeMachine();
  machine.plug("1", hardware.ft232("FTHELD"));
  const lab = await newLab(t, server, { machine, config: { devices: [], actions: [EXEC, RESERVE] } });
  const { client } = await dashboard.newKey(t, { name: "alice", role: "runner" });
  const { task_id } = await client.request("reservations/create", { device_id: lab.deviceId, for_ms: 600_000 });
  const { ends_at } = await client.request("reservations/get", { task_id, while_state: "waiting", wait_ms: 60_000 });
  const page = await dashboard.open(t, `hosts/${lab.hostId}`);
  await shows(panel(page, "Devices"), "Reserved by alice");
  await visit(page, "devices?holder=any");
  await shows(rowOf(page, lab.deviceId), "alice");
  t.regex((await server.cli("devices", "list", "--held")).stdout, /online +alice \(reserved, ends in \d+m\)/);

  const waiting = await lab.start("true");
  const [listed] = (await ask("tasks/list", { states: ["queued"] })).items;
  t.regex(listed.waiting.message, new RegExp(`alice .* holds .* until ${ends_at}`));
  await visit(page, `tasks/${waiting.task_id}`);
  await shows(diagnosis(page), /alice holds .* until/);
  await lab.cancel(waiting);

  await visit(page, `devices/${lab.deviceId}`);
  machine.unplug("1");
  await shows(diagnosis(page), "went absent while in use");
  t.like(await lab.device(), { online: false, holder: { task_id, name: "alice", until: ends_at } });

  await confirmAfter(page, "Retire", () => {});
  const ended = await client.request("reservations/get", { task_id, while_state: "held", wait_ms: 60_000 });
  t.regex(ended.summary, /has ended. Its device was retired/);
});

test.serial("a reservation is offered and shown only as long as its host allows, by the server's clock", async (t) => {
  const lab = await newLab(t, server, { config: { actions: [{ ...RESERVE, timeout: "10m" }] } });
  const page = await dashboard.newPage(t);
  await page.clock.setSystemTime(Date.now() + 5 * 3_600_000);
  await page.goto(await dashboard.link());
  await page.getByRole("heading", { name: "Fleet" }).waitFor();
  await visit(page, `devices/${lab.deviceId}`);
  await shows(panel(page, "Details"), /^(just now|\d+[sm] ago)$/);
  await button(page, "Reserve for 10 minutes").click();
  await shows(panel(page, "Console"), "holds board until");
  t.is(await page.getByRole("button", { name: /more minutes/ }).count(), 0);
});

test.serial("a timeline keeps operators' actions, marks its gap, and groups what happens to all devices", async (t) => {
  const host = await registerHost(server, { name: "busy" });
  await ask("hosts/approve", host);
  for (let round = 0; round < 14; round++) for (const verb of ["drain", "resume"]) await ask(`hosts/${verb}`, host);
  const link = await asHost(server, host);
  const enrolled = await times(16, (index) => link.call("devices/enroll", board(`usb-${index}`)));
  await link.call("heartbeat", ready(...enrolled.map(({ device_id }) => device_id)));
  await link.end();
  await until(async () => (await ask("devices/list", { host_id: host.host_id, online: true })).items.length === 0);

  const page = await dashboard.open(t, `hosts/${host.host_id}`);
  const rows = panel(page, "Timeline").getByRole("listitem");
  await shows(rows, "Disconnect");
  t.regex(await rows.filter({ hasText: "Lose host" }).textContent(), /16 devices/);
  await page.getByRole("button", { name: /^Show \d+ earlier/ }).click();
  await shows(rows, "Before this, only operators' actions are kept.");
  const texts = await rows.allTextContents();
  const count = (event) => texts.filter((text) => text.startsWith(event)).length;
  t.deepEqual(["Approve", "Drain", "Resume"].map(count), [1, 14, 14]);
});

test.serial("a stale dialog says that it changed nothing, and a take-back is credited to its admin", async (t) => {
  const bench = benchOn(t, server);
  const [device] = await bench.host({});
  const { client } = await dashboard.newKey(t, { name: "bob", role: "runner" });
  async function reserve() {
    const { task_id } = await client.request("reservations/create", { device_id: device.id, for_ms: 600_000 });
    return { task_id, lease: await device.hold() };
  }
  const first = await reserve();
  const page = await dashboard.open(t, `devices/${device.id}`);
  const release = () => client.request("reservations/release", { task_id: first.task_id });
  await shows(await confirmAfter(page, "Take back", release), /Nothing was taken back.*was released/);
  await page.keyboard.press("Escape");
  await device.finish(first.lease);

  const second = await reserve();
  await ask("reservations/release", { task_id: second.task_id, take_back: true });
  await device.finish(second.lease);
  await shows(panel(page, "Timeline"), "It was taken back · by admin");

  const quarantine = () => ask("devices/quarantine", { device_id: device.id, reason: "smoke" });
  await shows(await confirmAfter(page, "Quarantine", quarantine), /Nothing was changed.*quarantined/);
  t.is((await deviceOf(server, device.id)).quarantine.reason, "smoke");
});

test.serial("a confined viewer loses a host that leaves its pool, though another arrives at once", async (t) => {
  const [ours, theirs] = await Promise.all([newHost(t, "ours", { pool: "a" }), newHost(t, "theirs", { pool: "b" })]);
  const { client } = await dashboard.newKey(t, { name: "carol", role: "viewer", pools: ["a"] });
  const page = await dashboard.open(t, "hosts", { as: client });
  await shows(page.locator("tbody"), "ours");
  await Promise.all([
    ask("hosts/label", { host_id: ours.host_id, set: { pool: "b" } }),
    ask("hosts/label", { host_id: theirs.host_id, set: { pool: "a" } }),
  ]);
  await until(async () => `${await rowNames(page)}` === "theirs");
  t.is(await page.getByText("ours", { exact: true }).count(), 0);
});

test.serial(
  "a key that sees a device but not its host or holder is shown a fleet, and that it is reserved",
  async (t) => {
    const lab = await newLab(t, server);
    const held = await server.admin.reserve({ device_id: lab.deviceId });
    await ask("devices/label", { device_id: lab.deviceId, set: { pool: "lent" } });
    const { client } = await dashboard.newKey(t, { name: "borrower", role: "viewer", pools: ["lent"] });
    const page = await dashboard.open(t, "", { as: client });
    await shows(panel(page, "Devices"), "1 of 1 online");
    await page.goto(`${dashboard.origin}/#/devices/${lab.deviceId}`);
    await shows(panel(page, "Console"), "Someone has reserved this device");
    t.notRegex(await page.locator("main").innerText(), new RegExp(held.id));
    await held.release();
  },
);

test.serial("a group reservation shows what each role asks for, and then its device", async (t) => {
  const bench = benchOn(t, server);
  const group = await bench.group({ dut: "kind=board", probe: "kind=probe" });
  const page = await dashboard.open(t, `tasks/${group.task_id}`);
  const roles = panel(page, "Roles");
  await shows(roles, "kind=probe");
  const devices = await bench.host({ kind: "board" }, { kind: "probe" });
  await Promise.all(devices.map((device) => device.hold()));
  await shows(diagnosis(page), "In use");
  await roles.getByRole("link", { name: "usb-1" }).click();
  await shows(page, "Reserved by admin as probe");
  t.true(page.url().endsWith(devices[1].id));
});
