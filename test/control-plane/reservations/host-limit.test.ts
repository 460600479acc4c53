import test from "ava";
import { RESERVE } from "../../support/consoles.ts";
import { benchOn } from "../../support/groups.ts";
import { board } from "../../support/raw-client.ts";
import { newLab } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test, { args: ["--heartbeat-seconds", "300"] });
const MINUTE = 60_000;

/** Devices whose hosts allow reservations of these lengths. */
function limitedDevices(bench, ...limits) {
  const labels = Object.fromEntries([bench.selector.split("=")]);
  return Promise.all(
    limits.map(async (reservation_limit_ms) => {
      const [device] = await bench.host({});
      await device.host.link.call(
        "devices/enroll",
        board("usb-0", { actions: ["reserve"], labels, reservation_limit_ms }),
      );
      return device;
    }),
  );
}

test("a time that no host allows is refused, at first and as an extension", async (t) => {
  const bench = benchOn(t, server);
  const [device] = await limitedDevices(bench, 10 * MINUTE);
  const create = (target, for_ms) => bench.ask("reservations/create", { ...target, for_ms });
  for (const target of [
    { device_id: device.id },
    { selector: bench.selector },
    { roles: { dut: { device_id: device.id } } },
  ])
    await t.throwsAsync(create(target, 30 * MINUTE), { code: "invalid_request", message: /at most 10m, not 30m/ });

  const { task_id } = await create({ device_id: device.id }, MINUTE);
  await device.hold();
  const { latest_end } = await bench.ask("reservations/extend", { task_id, for_ms: 2 * MINUTE });
  const refusal = { code: "conflict", message: new RegExp(`at ${latest_end} at the latest`) };
  await t.throwsAsync(bench.ask("reservations/extend", { task_id, for_ms: 11 * MINUTE }), refusal);
});

test("a group that gets a device with a shorter limit ends at that limit", async (t) => {
  const bench = benchOn(t, server);
  const devices = await limitedDevices(bench, 5 * MINUTE, undefined);
  const roles = { one: { selector: bench.selector }, other: { selector: bench.selector } };
  const group = await bench.ask("reservations/create", { roles, for_ms: 30 * MINUTE });
  await Promise.all(devices.map((device) => device.hold()));
  const { ends_at, latest_end } = await bench.becomes(group, "held");
  t.is(ends_at, latest_end);
  t.true(Date.parse(ends_at) <= Date.now() + 5 * MINUTE);
});

test("a reservation for all the time that its host allows ends as planned", async (t) => {
  const lab = await newLab(t, server, { config: { actions: [{ ...RESERVE, timeout: "4s" }] } });
  const reservation = await server.admin.request("reservations/create", { device_id: lab.deviceId, for_ms: 4000 });
  t.like(await lab.ended(reservation), { state: "succeeded" });
  t.regex((await server.admin.request("reservations/get", reservation)).summary, /ran out of time/);
});
