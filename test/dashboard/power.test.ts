import test from "ava";
import { RESERVE } from "../support/consoles.ts";
import { BOARD, newLab, sh } from "../support/real-host.ts";
import { button, panel, sharedDashboard, shows } from "./support.ts";

const { server, dashboard } = await sharedDashboard(test);

test("a runner switches a board that is free or its own, and not one that another key holds", async (t) => {
  const run = { on: sh("echo on >> ~/switched"), off: sh("echo off >> ~/switched") };
  const lab = await newLab(t, server, { config: { devices: [{ ...BOARD, power: { run } }], actions: [RESERVE] } });
  const { client } = await dashboard.newKey(t, { name: "alice", role: "runner" });
  const page = await dashboard.open(t, `devices/${lab.deviceId}`, { as: client });
  await button(page, "Power off").click();
  await shows(panel(page, "Power"), "It has been switched off.");
  // Its port stays attached, so nothing else tells that it is off.
  await panel(page, "Diagnosis")
    .getByRole("link", { name: /Power on/ })
    .waitFor();
  await shows((await dashboard.open(t, "devices")).locator("tbody"), "Switched off");

  const others = await server.admin.reserve({ device_id: lab.deviceId });
  await button(page, "Power cycle").click();
  await shows(page.locator("body"), "only its holder can switch it");
  await others.release();
  const own = await client.reserve({ device_id: lab.deviceId });
  await button(page, "Power on").click();
  await shows(page.locator("body"), "The power of board is on.");
  t.is(lab.read("switched"), "off\non\n");
  await own.release();
});
