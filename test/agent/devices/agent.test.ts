import { rmSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { limits } from "../../../schemas/limits.ts";
import { fleetOf, newMachine } from "../../support/agent.ts";
import { until } from "../../support/process.ts";
import { startServer } from "../../support/server.ts";
import { fakeMachine, hardware } from "../../support/sysfs.ts";
import { configFileWith, newInProcessHost } from "./support.ts";

let server;
test.before(async () => {
  server = await startServer();
});
test.after.always(() => server.dispose());

const devicesOf = async (hostId, selector?) =>
  (await server.admin.request("devices/list", { host_id: hostId, selector })).items;

async function startAgent(t, ...args) {
  const usb = fakeMachine();
  const host = newMachine(t, usb.env);
  const { join: joinString } = await fleetOf(server).newToken({ labels: { site: "berlin" } });
  const agent = host.start("--join", joinString, ...args);
  return { usb, host, agent, hostId: await agent.online() };
}

test("with no config, a board is in the fleet when plugged in and offline when unplugged", async (t) => {
  const { usb, hostId } = await startAgent(t);
  usb.plug("3", hardware.keyboard());
  usb.plug("1", hardware.ft232("A5002Lk9"));
  const device = await until(async () => (await devicesOf(hostId)).find(({ online }) => online));
  t.is(device.name, "ft232r-usb-uart-A5002Lk9");
  t.like(await devicesOf(hostId, "site=berlin,vendor=0403,product=6001,serial=A5002Lk9"), [device]);
  usb.unplug("1");
  await until(async () => !(await devicesOf(hostId))[0].online);
  t.is((await devicesOf(hostId)).length, 1);
});

test("devices quarantine records its --reason, and refuses one that is too long", async (t) => {
  const { hostId } = await startAgent(t, "--config", configFileWith("devices: [{ name: dut, driver: simulated }]"));
  const { device_id } = await until(async () => (await devicesOf(hostId))[0]);
  const refused = await server.cli("devices", "quarantine", device_id, "--reason", "x".repeat(513));
  t.not(refused.code, 0);
  t.regex(refused.stderr, /reason.*512/);
  t.like(await server.cli("devices", "quarantine", device_id, "--reason", "loose cable"), { code: 0 });
  t.regex((await server.cli("devices", "show", device_id)).stdout, /Quarantine:? +loose cable \(by /);
  t.like(await server.cli("devices", "release", device_id), { code: 0 });
});

test("an agent whose device mappings are gone gets the original ids, and an operator's word stands", async (t) => {
  const config = configFileWith("devices: [{ name: gone, driver: simulated }, { name: kept, driver: simulated }]");
  const { host, agent, hostId } = await startAgent(t, "--config", config);
  const before = await fleetOf(server).deviceIds(hostId);
  t.is(before.length, 2);
  t.like(await server.cli("devices", "label", `${hostId}/kept`, "owner=qa"), { code: 0 });
  t.like(await server.cli("devices", "retire", `${hostId}/gone`), { code: 0 });
  await agent.stop();
  rmSync(join(host.stateDir, "devices.json"));

  await host.start("--config", config).online();
  const after = (await devicesOf(hostId)).concat(
    (await server.admin.request("devices/list", { host_id: hostId, state: "retired" })).items,
  );
  t.deepEqual([...new Set(after.map(({ device_id }) => device_id))].sort(), before);
  const named = (name) => after.find((device) => device.name === name);
  t.like(named("kept"), { online: true, labels: { owner: "qa" } });
  t.is(named("gone").state, "retired");
});

test("an agent with a bad config stops, naming the line", async (t) => {
  const { join: joinString } = await fleetOf(server).newToken();
  const config = configFileWith("uart:\n  baud: fast\n");
  const { code, stderr } = await newMachine(t).run("--join", joinString, "--config", config);
  t.is(code, 1);
  t.true(stderr.includes(`${config}:2: uart.baud: expected a whole number`), stderr);
});

test("devices past a pending host's cap are enrolled once it is approved", async (t) => {
  const host = await newInProcessHost(t, server);
  // The server asks for a retry after half a minute.
  const request = host.connection.request.bind(host.connection);
  host.connection.request = (...args) =>
    request(...args).catch((error) => Promise.reject(Object.assign(error, { retryAfterMs: 200 })));
  const count = limits.devicesPerPendingHost + 3;
  for (let index = 1; index <= count; index++) host.plug(`1.${index}`, hardware.ft232(`S${index}`));
  t.is((await host.sync()).length, limits.devicesPerPendingHost);
  await server.admin.request("hosts/approve", { host_id: host.hostId });
  await until(async () => (await host.sync()).length === count);
  t.is(host.logged.filter((line) => line.includes("enrolled later")).length, 1);
});
