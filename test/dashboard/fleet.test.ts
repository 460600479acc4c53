import test from "ava";
import { newMachine } from "../support/agent.ts";
import { until } from "../support/process.ts";
import { asHost, board, deviceOf, hostOf, hostWithDevice, ready, registerHost, times } from "../support/raw-client.ts";
import { ownServer } from "../support/shared-server.ts";
import { button, currentStates, dashboardOf, PATIENT, panel, rowNames, sharedDashboard, shows } from "./support.ts";

const { server, browser, dashboard } = await sharedDashboard(test);

async function newHost(t, name, labels = {}, on = server) {
  const host = await hostWithDevice(on, { name }, { labels });
  t.teardown(host.link.end);
  return host;
}

const rowsBecome = (page, names) => until(async () => `${await rowNames(page)}` === `${names}`, `the rows ${names}`);
const statesBecome = (page, states) => until(async () => `${await currentStates(page)}` === states, states);
const litEvents = (page) => page.locator(".taken").allTextContents();

async function confirm(page, verb, fill = async () => {}) {
  await button(page, verb).click();
  await fill();
  await button(page.getByRole("dialog"), verb).click();
  await page.getByRole("dialog").waitFor({ state: "detached" });
}

test.serial("an empty fleet gives the command that adds a host, and shows the host arrive", async (t) => {
  const empty = await ownServer(t, server, ...PATIENT);
  const page = await dashboardOf(browser, empty).open(t, "", {
    permissions: ["clipboard-read", "clipboard-write"],
    viewport: { width: 1366, height: 650 },
  });
  await shows(page, "No hosts yet");
  await button(page, "Add a host").first().click();
  await page.getByLabel("Labels").fill("site");
  await button(page, "Get the command").click();
  await shows(page.getByRole("alert"), "site=VALUE");
  await page.getByLabel("Labels").fill("site=oslo");
  await button(page, "Get the command").click();
  await shows(page, "Waiting for the host");
  for (const text of ["Waiting for the host", "machine alone", "not shown again"]) {
    const { y, height } = await page.getByText(text).boundingBox();
    t.true(y + height <= (await button(page, "Close").boundingBox()).y, text);
  }
  await button(page, "Copy the command").first().click();
  const line = await page.evaluate(() => navigator.clipboard.readText());
  const [, join, installer] = /^MUSTER_JOIN='?(\S+?)'? (sh -c .*)$/.exec(line);
  t.is(`${installer}\n`, (await empty.cli("installer")).stdout);
  await shows(page, "muster agent --join");

  const hostId = await newMachine(t).start("--simulated", "--join", join).online();
  await shows(page, /has joined, with \d+ devices/);
  await page.getByRole("dialog").getByRole("link").click();
  await shows(panel(page, "Labels"), "site=oslo");
  await shows(panel(page, "Devices"), "sim-1");
  t.true(page.url().endsWith(`/hosts/${hostId}`));
});

test.serial("the fleet page counts by state and lists what needs attention, as it happens", async (t) => {
  const own = await ownServer(t, server, ...PATIENT);
  const host = await newHost(t, "bench", {}, own);
  const page = await dashboardOf(browser, own).open(t);
  const attention = panel(page, "Needs attention");
  await shows(attention, "Nothing does");

  await registerHost(own, { name: "stranger" });
  await own.admin.request("devices/quarantine", { device_id: host.device_id, reason: "smells of smoke" });
  await own.admin.request("tasks/submit", { action: "flash", selector: "board=none" });
  for (const _ of Array(8)) for (const ids of [[], [host.device_id]]) await host.link.call("heartbeat", ready(...ids));
  // The server turns a duplicate host away only if the first connection answers its probe.
  await host.link.subscribe(`${host.link.scope}event`);
  host.link.client.on(
    "message",
    (topic) => topic.endsWith("/event") && host.link.ask("heartbeat", ready(host.device_id)),
  );
  await t.throwsAsync(asHost(own, host));
  for (const concern of [
    "1 host waiting for approval",
    "1 host with an identity conflict",
    "1 device in quarantine",
    "smells of smoke",
    "1 device flapping",
    "1 task that nothing can serve",
  ]) {
    await shows(attention, concern);
  }
  t.regex(await panel(page, "Hosts").textContent(), /1 of 2 online.*Active 1Pending 1Draining 0/);
  await panel(page, "Hosts").getByRole("link", { name: "Pending" }).click();
  await rowsBecome(page, ["stranger"]);
});

test.serial(
  "search, selector and filters narrow a live list, and its address shows the same to someone else",
  async (t) => {
    const sites = { "rack-10": "oslo", "rack-9": "oslo", "rack-2": "rome", shelf: "oslo" };
    const hosts = await Promise.all(Object.entries(sites).map(([name, site]) => newHost(t, name, { site })));
    const page = await dashboard.open(t, "hosts");
    await page.getByLabel("Search").fill("RACK");
    await rowsBecome(page, ["rack-2", "rack-9", "rack-10"]);
    await page.getByLabel("Selector").fill("site in (oslo");
    await shows(page.getByRole("alert"), "The selector cannot be read");
    await page.getByLabel("Selector").fill("site in (oslo)");
    await page.getByLabel("Presence").selectOption("online");
    await rowsBecome(page, ["rack-9", "rack-10"]);

    const colleague = await dashboard.open(t, page.url().split("#/")[1]);
    await rowsBecome(colleague, ["rack-9", "rack-10"]);
    t.is(await colleague.getByLabel("Selector").inputValue(), "site in (oslo)");
    await hosts[0].link.end();
    await rowsBecome(colleague, ["rack-9"]);
    await colleague.goto(`${dashboard.origin}/#/devices?q=shelf`);
    await shows(colleague.locator("tbody"), hosts[3].device_id);
    t.is((await rowNames(colleague)).length, 1);
  },
);

test.serial("a host is approved, drained and revoked, with its statechart and timeline following", async (t) => {
  const host = await registerHost(server, { name: "newcomer", hardware_serial: "SN-77" });
  const link = await asHost(server, host);
  await link.call("heartbeat", ready());
  const page = await dashboard.open(t, `hosts/${host.host_id}`);
  await shows(panel(page, "Diagnosis"), "until it is approved");
  await statesBecome(page, "pending,online");

  await confirm(page, "Approve", () => shows(page.getByRole("dialog"), "SN-77"));
  await statesBecome(page, "active,online");
  t.deepEqual(await litEvents(page), ["approve"]);
  await shows(panel(page, "Diagnosis"), "Nothing is in its way");
  const newest = panel(page, "Timeline").getByRole("listitem").first();
  t.regex(await newest.textContent(), /^Approve.*an operator asked · by admin.*\d:\d\d:\d\d/);

  await button(page, "Drain").click();
  await statesBecome(page, "draining,online");
  await button(page, "Resume").click();
  await statesBecome(page, "active,online");
  await confirm(page, "Revoke");
  await statesBecome(page, "revoked,offline");
  t.deepEqual(await litEvents(page), ["revoke", "revoke"]);
  t.is((await hostOf(server, host)).state, "revoked");
});

test.serial("a device is labelled, quarantined and released, and says why it is stuck when unplugged", async (t) => {
  const { device_id, link } = await newHost(t, "bench", { room: "4" });
  const page = await dashboard.open(t, `devices/${device_id}`);
  await page.getByLabel("New label").fill('rev=c, note="a, b"');
  await page.keyboard.press("Enter");
  await button(page, "Remove the label rev").click();
  await button(page, "Remove the label rev").waitFor({ state: "detached" });
  t.is(await button(page, "Remove the label room").count(), 0);
  t.deepEqual((await deviceOf(server, device_id)).labels, { room: "4", note: "a, b" });

  await confirm(page, "Quarantine", () => page.getByLabel("Reason").fill("loose connector"));
  await shows(panel(page, "Diagnosis"), "loose connector");
  await statesBecome(page, "quarantined,online");
  await button(page, "Release").click();
  await statesBecome(page, "enrolled,online");
  await link.call("heartbeat", ready());
  await shows(panel(page, "Diagnosis"), "Check its cable");
  t.deepEqual(await litEvents(page), ["detach"]);
});

test.serial("every state and transition of the server's machines is drawn, and no two overlap", async (t) => {
  const { host_id, device_id } = await newHost(t, "drawn");
  const { task_id } = await server.admin.request("tasks/submit", { action: "x", device_id });
  const reserved = await server.admin.request("reservations/create", { device_id, for_ms: 600_000 });
  const group = await server.admin.request("reservations/create", { roles: { a: { device_id } }, for_ms: 600_000 });
  const pages = {
    host: `hosts/${host_id}`,
    device: `devices/${device_id}`,
    task: `tasks/${task_id}`,
    reservation: `tasks/${reserved.task_id}`,
    group: `tasks/${group.task_id}`,
  };
  const page = await dashboard.open(t);
  for (const { kind, regions } of (await server.admin.request("fleet/machines", {})).items) {
    await page.goto(`${dashboard.origin}/#/${pages[kind]}`);
    // Some machines share states, which would be found on the previous page too.
    await page.reload();
    for (const { name } of regions[0].states) await page.locator(".state", { hasText: name }).first().waitFor();
    const expected = regions.flatMap(({ states, transitions }) => [
      ...states.map(({ name }) => name),
      ...transitions.map(({ event, guard }) => (guard ? `${event} [${guard}]` : event)),
    ]);
    t.deepEqual((await page.locator(".region text").allTextContents()).sort(), expected.sort());
    const boxes = await Promise.all((await page.locator(".state, .events").all()).map((each) => each.boundingBox()));
    const before = (a, b) => a.x + a.width <= b.x || a.y + a.height <= b.y;
    t.true(boxes.every((a) => boxes.every((b) => a === b || before(a, b) || before(b, a))));
  }
});

test.serial("hostile names and labels stay text, and do not widen a narrow page", async (t) => {
  const name = `<img src=x onerror=alert(1)>\u202egnp.exe${"W".repeat(80)}`;
  const shown = name.replace("\u202e", "\\u202e");
  const { host_id, link } = await newHost(t, name, { hostile: name });
  const { device_id } = await link.call(
    "devices/enroll",
    board(name, { name, driver: { type: "x", metadata: { [name]: name } } }),
  );
  await link.call("heartbeat", { devices: [{ device_id, status: "fault", fault: name }] });
  const page = await dashboard.open(t, "", { viewport: { width: 380, height: 800 } });
  for (const address of [
    "",
    "hosts?selector=hostile",
    `hosts/${host_id}`,
    "devices?state=fault",
    `devices/${device_id}`,
  ]) {
    await page.goto(`${dashboard.origin}/#/${address}`);
    await page.reload();
    await shows(page.locator("main"), shown);
    t.is(await page.locator("img").count(), 0);
    t.notRegex(await page.content(), /\u202e/);
    t.true(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), address);
  }
  await until(async () => (await page.title()) === `${shown} · Muster`);
});

test.serial("the keyboard alone finds a host and drains it, and dialogs give the focus back", async (t) => {
  const hosts = await times(2, (index) => newHost(t, `keyed-${index}`));
  const page = await dashboard.open(t);
  const focused = () => page.evaluate(() => document.activeElement.textContent);
  const press = async (...keys) => {
    for (const key of keys) await page.keyboard.press(key);
  };
  await press("g", "h");
  await page.getByLabel("Search").waitFor();
  await press("/");
  await page.keyboard.type("keyed");
  await rowsBecome(page, ["keyed-0", "keyed-1"]);
  await press("ArrowDown", "ArrowDown", "Enter");
  await button(page, "Drain").waitFor();
  await press("Tab", "Tab", "Tab");
  t.is(await focused(), "Drain");
  await press("Enter");
  await button(page, "Resume").waitFor();
  t.is((await hostOf(server, hosts[1])).state, "draining");

  await press("Tab", "Enter");
  await page.getByRole("dialog").waitFor();
  t.is(await focused(), "Cancel");
  await press("Escape");
  await page.locator("dialog").waitFor({ state: "detached" });
  t.is(await focused(), "Revoke");
  await press("?");
  await shows(page.getByRole("dialog"), "Next row");
});

test.serial("the theme follows the system until it is switched, and is remembered", async (t) => {
  const page = await dashboard.open(t, "", { colorScheme: "dark" });
  const isDark = async () =>
    Number(/\d+/.exec(await page.evaluate(() => getComputedStyle(document.documentElement).backgroundColor))) < 128;
  t.true(await isDark());
  await button(page, "Switch theme").click();
  await page.reload();
  t.false(await isDark());
});
