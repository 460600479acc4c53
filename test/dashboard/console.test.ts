import { readFileSync } from "node:fs";
import test from "ava";
import { watched } from "../support/consoles.ts";
import { newLab } from "../support/real-host.ts";
import { button, panel, sharedDashboard, shows } from "./support.ts";

const { server, dashboard } = await sharedDashboard(test);

test.serial("a runner reserves a board and types at its console, until an admin takes it back", async (t) => {
  const lab = await newLab(t, server);
  const { client } = await dashboard.newKey(t, { name: "alice", role: "runner" });
  const address = `devices/${lab.deviceId}`;
  const page = await dashboard.open(t, address, { as: client });
  const screen = page.locator(".xterm-rows");
  let grant;
  const granted = new Promise((resolve) => (grant = resolve));
  await page.route("**/reservations/create", (route) => granted.then(() => route.continue()));
  await button(page, "Reserve for 30 minutes").click();
  await page.keyboard.type("gh? ");
  t.deepEqual([page.url().endsWith(address), await page.getByRole("dialog").count()], [true, 0]);
  grant();
  await shows(screen, "boot: ok");
  await page.keyboard.type("g hello <b>");
  await shows(screen, "g hello <b>");
  await page.getByLabel("Baud rate").selectOption("9600");
  await button(page, "DTR").click();
  await page.locator("[aria-pressed=false]", { hasText: "DTR" }).waitFor();

  const [{ task_id }] = (await client.request("reservations/list", {})).items;
  const serial = await (await client.reservation(task_id)).console();
  t.like(await serial.status(), { settings: { baud: 9600 }, lines: { dtr: false } });
  serial.write("\r\n\x1b[38;2;1;200;3mgreen");
  t.is(await screen.getByText("green").evaluate((span) => getComputedStyle(span).color), "rgb(1, 200, 3)");

  await server.stop("SIGKILL");
  await server.start();
  serial.write(" again");
  await shows(screen, "again");
  t.is((await screen.textContent()).match(/boot:.ok/g).length, 1);

  const admin = await dashboard.open(t, address);
  await shows(panel(admin, "Console"), /alice holds board until/);
  t.is(await admin.locator(".xterm").count(), 0);
  await button(admin, "Reserve for 30 minutes").click();
  await button(admin, "Stop waiting").waitFor();
  await button(admin, "Take back").click();
  await button(admin.getByRole("dialog"), "Take back").click();
  await shows(panel(page, "Console"), /admin.* took board back/);
  await button(admin, "End reservation").click();
});

test.serial("the console answers a board's live queries, and none from before it was opened", async (t) => {
  const lab = await newLab(t, server);
  const { client } = await dashboard.newKey(t, { name: "bob", role: "runner" });
  const board = await client.reserve({ device_id: lab.deviceId });
  const { serial, text } = await watched(board);
  await serial.expect("ready\r\n");
  // The board echoes, so its output holds the queries and any answer to them.
  const earlier = "\x1b[6n\x1b[c\x1b[>c\x1b[?25$p\x1bP$qm\x1b\\\x1b]11;?\x07\x1b[?1004h\x1b[?1004learlier";
  serial.write(earlier);
  await serial.expect("earlier");
  const page = await dashboard.open(t, `devices/${lab.deviceId}`, { as: client });
  await shows(page.locator(".xterm-rows"), "earlier");
  serial.write("\x1b[5n");
  await serial.expect("\x1b[0n");
  t.is(text().split("ready\r\n")[1], `${earlier}\x1b[5n\x1b[0n`);
  await board.release();
});

test.serial(
  "a runner reserves a board without storing its console, and can quarantine it only meanwhile",
  async (t) => {
    const lab = await newLab(t, server);
    const { client } = await dashboard.newKey(t, { name: "dave", role: "runner" });
    const page = await dashboard.open(t, `devices/${lab.deviceId}`, { as: client });
    await page.getByLabel("Store its output").uncheck();
    t.is(await button(page, "Quarantine").count(), 0);
    await button(page, "Reserve for 30 minutes").click();
    await button(page, "Quarantine").click();
    await page.getByLabel("Reason").fill("loose cable");
    await button(page.getByRole("dialog"), "Quarantine").click();
    await shows(page.locator("body"), "The device is quarantined.");
    t.like((await lab.devices())[0], { quarantine: { reason: "loose cable" } });
    t.like((await client.request("reservations/list", { own: true })).items, [{ keep_console: false }]);
  },
);

test.serial("a teammate sees each role's stored console as text, and downloads it", async (t) => {
  const lab = await newLab(t, server);
  const ci = await dashboard.newKey(t, { name: "ci", role: "runner", share_logs: true });
  const { client } = await dashboard.newKey(t, { name: "carol", role: "runner" });
  const group = await ci.client.reserve({ roles: { dut: { device_id: lab.deviceId } } });
  const page = await dashboard.open(t, `tasks/${group.id}`, { as: client });
  const stored = panel(page, "Console of dut");
  await shows(stored, /Z\] boot: ok/);
  (await group.role("dut").console()).write("\x1b[31m<b>panic</b>\x1b[0m\n");
  await shows(stored, "Z] <b>panic</b>");
  await group.release();
  const [download] = await Promise.all([page.waitForEvent("download"), button(stored, "Download console").click()]);
  t.is(download.suggestedFilename(), "console.log");
  t.regex(readFileSync(await download.path(), "utf8"), /boot: ok\r\n.*<b>panic<\/b>/s);
});
