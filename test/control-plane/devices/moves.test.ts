import test from "ava";
import { newKey } from "../../support/consoles.ts";
import { until } from "../../support/process.ts";
import { asHost, enrollHost, random, ready } from "../../support/raw-client.ts";
import { EXEC, newLab } from "../../support/real-host.ts";
import { hostServerCaughtUp } from "../../support/replication.ts";
import { ownServer, sharedServer } from "../../support/shared-server.ts";
import { fakeMachine, hardware } from "../../support/sysfs.ts";

const shared = await sharedServer(test);
const { admin } = shared;
const SMOKE = "smoke from U3";
const get = ({ device_id }) => admin.request("devices/get", { device_id });
const quarantine = ({ device_id }, reason = SMOKE) => admin.request("devices/quarantine", { device_id, reason });
const replace = (old, next) =>
  admin.request("devices/replace", { device_id: old.device_id, new_device_id: next.device_id });

/** Each test has a pool of its own, and reads the status as a key that is confined to it. */
async function newPool(t, server = shared) {
  const pool = `pool-${random(4)}`;
  const { client } = await newKey(t, server, pool, "viewer", { pools: [pool] });
  const notices = async () =>
    (await client.request("fleet/status", {})).attention.find(({ concern }) => concern === "moved")?.examples ?? [];

  /** A new host with one device, described as an agent would describe it. */
  async function attach({ name = undefined, serial = undefined, tied = false, inPool = pool }) {
    const host = await enrollHost(server, {}, { labels: { pool: inPool } });
    const link = await asHost(server, host);
    t.teardown(link.end);
    const { device_id } = await link.call("devices/enroll", {
      local_ref: "board",
      name: name ?? "adapter",
      driver: { type: "usb", metadata: serial ? { usb: [{ tied, ports: ["if0"] }] } : {} },
      labels: { identity: name ? "config" : "serial", ...(serial && { vendor: "0403", serial }) },
      actions: ["flash", "recover"],
      recovery_actions: ["recover"],
    });
    const device = {
      device_id,
      host_id: host.host_id,
      link,
      async plug() {
        await hostServerCaughtUp(server);
        await link.call("heartbeat", ready(device_id));
      },
      async claim() {
        await hostServerCaughtUp(server);
        return (await link.call("claim", { device_id, wait_ms: 0 })).assignment;
      },
      unplug: () => link.call("heartbeat", { devices: [{ device_id, status: "absent" }] }),
      async loseHost() {
        await link.end();
        await until(async () => !(await get(device)).online);
      },
    };
    await device.plug();
    return device;
  }
  return { pool, attach, notices };
}

// It runs first, since the status names only a few of the moves that all these tests make.
test.serial("a quarantined board is quarantined on its next host before a waiting task can start on it", async (t) => {
  const board = hardware.ft232(`FT${random(4)}`);
  const machines = [fakeMachine(), fakeMachine()];
  machines[0].plug("1", board);
  const config = { devices: [], actions: [EXEC] };
  const [first, second] = await Promise.all(machines.map((machine) => newLab(t, shared, { machine, config })));
  const old = await until(async () => (await first.devices()).find(({ online }) => online));
  await quarantine(old);
  await admin.request("devices/label", { device_id: old.device_id, set: { owner: "radio" } });
  const task = await admin.request("tasks/submit", {
    action: "exec",
    params: { argv: ["true"] },
    selector: `serial=${board.serial}`,
  });

  machines[0].unplug("1");
  await until(async () => !(await get(old)).online);
  machines[1].plug("1", board);
  const moved = await until(async () => (await second.devices()).find(({ online }) => online));
  t.like(moved, { state: "quarantined", quarantine: { reason: SMOKE }, moved_from: old.device_id });
  t.like(await first.get(task), { state: "queued", attempts: [] });
  const advice = `muster devices replace ${old.device_id} ${moved.device_id}`;
  t.regex((await shared.cli("status")).stdout, new RegExp(`has the serial of .* given its quarantine.*${advice}`));

  t.like(await shared.cli(...advice.split(" ").slice(1)), { code: 0 });
  t.like(await get(moved), { state: "quarantined", labels: { owner: "radio" }, replaces: [old.device_id] });
  t.like(await get(old), { state: "retired", replaced_by: moved.device_id });
  t.false((await shared.cli("status")).stdout.includes(advice));
  const { timeline } = await admin.request("fleet/inspect", { reference: moved.device_id });
  t.true(timeline.some(({ subject, cause }) => subject === old.device_id && cause === SMOKE));
  const { items } = await admin.request("audit/list", { target: old.device_id });
  t.like(items[0], { operation: "devices/replace", outcome: "ok", details: { new_device_id: moved.device_id } });
});

test("a serial matches although the old host is offline, and a board that goes back brings its quarantine", async (t) => {
  const { attach, notices } = await newPool(t);
  const first = await attach({ serial: "A1" });
  await first.unplug();
  const second = await attach({ serial: "A1" });
  t.like(await get(second), { state: "enrolled", moved_from: first.device_id });
  await quarantine(second);
  await second.loseHost();
  await first.plug();
  t.like(await get(first), { quarantine: { reason: SMOKE }, moved_from: second.device_id });
  await first.unplug();
  t.like(await notices(), [{ id: first.device_id }]);
  t.is((await notices()).length, 1);
  t.like(await get(await attach({ serial: "A1" })), { quarantine: { reason: SMOKE }, moved_from: first.device_id });
});

test("a board stays offline while its quarantined device still shows as attached", async (t) => {
  const { attach } = await newPool(t);
  const old = await attach({ serial: "A1" });
  await quarantine(old);
  const moved = await attach({ serial: "A1" });
  t.false((await get(moved)).online);
  await old.loseHost();
  await moved.plug();
  t.like(await get(moved), { online: true, state: "quarantined" });
  await admin.request("devices/release", { device_id: moved.device_id });
  await moved.unplug();
  await moved.plug();
  t.is((await get(moved)).state, "enrolled", "a release lasts");
});

test("a board that shares its serial with an attached, quarantined one comes online after a wait", async (t) => {
  const server = await ownServer(t, shared, "--heartbeat-seconds", "2");
  const { attach } = await newPool(t, server);
  const first = await attach({ serial: "A1" });
  await server.admin.request("devices/quarantine", { device_id: first.device_id });
  await first.plug();
  const second = await attach({ serial: "A1" });
  const online = await until(async () => {
    await first.plug().then(second.plug);
    const device = await server.admin.request("devices/get", { device_id: second.device_id });
    return device.online && device;
  });
  t.like(online, { state: "enrolled", moved_from: undefined });
});

test("a declared name matches a device that its host has reported absent", async (t) => {
  const { attach, notices } = await newPool(t);
  const old = await attach({ name: "imx-1" });
  await quarantine(old);
  await old.unplug();
  const moved = await attach({ name: "imx-1" });
  t.like(await get(moved), { quarantine: { reason: SMOKE } });
  t.regex((await notices())[0].detail, /has the name of the absent imx-1/);
  await old.plug();
  await old.unplug();
  t.deepEqual(await notices(), [], "two that have been attached at once are two boards");
});

const notMoves = {
  "a serial that its host knows to be shared": [[{ serial: "0001", tied: true }], { serial: "0001" }],
  "a serial that two boards of the pool have": [[{ serial: "A1" }, { serial: "A1" }], { serial: "A1" }],
  "no serial and no declared name": [[{}], {}],
  "a name that several hosts declare": [[{ name: "board" }, { name: "board" }], { name: "board" }],
  "the same name but another serial": [[{ name: "board", serial: "A1" }], { name: "board", serial: "B2" }],
  "the name of a device whose host is merely offline": [[{ name: "board" }], { name: "board" }, "loseHost"],
};
for (const [what, [earlier, next, leave = "unplug"]] of Object.entries(notMoves)) {
  test(`it is no move if a new device has ${what}`, async (t) => {
    const { attach, notices } = await newPool(t);
    const olds = [];
    for (const each of earlier) olds.push(await attach(each));
    for (const old of olds) await quarantine(old).then(old[leave]);
    t.like(await get(await attach(next)), { state: "enrolled", online: true, moved_from: undefined });
    t.deepEqual(await notices(), []);
  });
}

test("nothing is matched across pools, until the host is given the old device's pool", async (t) => {
  const [here, there] = [await newPool(t), await newPool(t)];
  const old = await here.attach({ name: "imx-1", serial: "A1" });
  await quarantine(old).then(old.unplug);
  const moved = await there.attach({ name: "imx-1", serial: "A1" });
  t.false(JSON.stringify([await get(moved), await there.notices()]).includes(old.device_id));
  t.is((await get(moved)).state, "enrolled");
  await admin.request("hosts/label", { host_id: moved.host_id, set: { pool: here.pool } });
  await moved.plug();
  t.is((await get(moved)).state, "quarantined");
  t.like(await here.notices(), [{ id: moved.device_id }]);
});

test("replacing carries labels and a quarantine once, and refuses what makes no sense", async (t) => {
  const { attach } = await newPool(t);
  const [old, next, other] = [await attach({}), await attach({}), await attach({})];
  const label = ({ device_id }, set) => admin.request("devices/label", { device_id, set });
  await Promise.all([label(old, { owner: "radio", rack: "1" }), label(next, { rack: "2" }), quarantine(old)]);
  t.like(await replace(old, next), { labels: { owner: "radio", rack: "2" }, quarantine: { reason: SMOKE } });
  const released = await admin.request("devices/release", { device_id: next.device_id });
  t.deepEqual(await replace(old, next), released);
  await t.throwsAsync(replace(old, other), { code: "conflict", message: /already been replaced/ });
  await t.throwsAsync(replace(other, old), { code: "conflict", message: /is retired/ });
  await t.throwsAsync(replace(other, other), { code: "invalid_request" });
  t.like(await get(other), { state: "enrolled", replaces: undefined });
  await admin.request("devices/restore", { device_id: old.device_id });
  t.like(await replace(old, other), { replaces: [old.device_id] });
});

test("a board whose last host still shows it quarantined gets no recovery action by a selector", async (t) => {
  const { pool, attach } = await newPool(t);
  const serial = `FT${random(4)}`;
  const old = await attach({ serial });
  await quarantine(old);
  await admin.request("tasks/submit", { action: "recover", selector: `pool=${pool}` });
  const next = await attach({ serial });
  // Whether an absent device may stand in is worked out in the background, so the claim has to wait.
  t.is((await next.link.call("claim", { device_id: next.device_id, wait_ms: 1000 })).assignment, null);
  await old.loseHost();
  await next.plug();
  t.like(await get(next), { state: "quarantined", online: true });
});

test("a board that is given a pool takes none of its tasks until it has been checked for a move", async (t) => {
  const { pool, attach } = await newPool(t);
  const [bad, good] = [`FT${random(4)}`, `FT${random(4)}`];
  const old = await attach({ serial: bad });
  await quarantine(old);
  await old.unplug();
  const { task_id } = await admin.request("tasks/submit", { action: "flash", selector: `pool=${pool}` });
  for (const serial of [bad, good]) {
    const next = await attach({ serial, inPool: `staging-${pool}` });
    await next.link.subscribe(`${next.link.scope}event`);
    await admin.request("hosts/label", { host_id: next.host_id, set: { pool } });
    t.is(await next.claim(), null);
    await until(() => next.link.messages.some(({ body }) => body.type === "probe"));
    await next.plug();
    t.is((await next.claim())?.task_id, serial === good ? task_id : undefined);
  }
});
