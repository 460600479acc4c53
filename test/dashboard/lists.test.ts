import test from "ava";
import { benchPath } from "../bench/harness/programs.ts";
import { finished, spawnProgram, until } from "../support/process.ts";
import { board, hostWithDevice, ready, times } from "../support/raw-client.ts";
import { panel, rowNames, rowsBecome, sharedDashboard, shows } from "./support.ts";

const HOSTS = 300;
const DEVICES_PER_HOST = 4;
const PAGE = 50;
const PHONE = { width: 380, height: 800 };

const { server, dashboard } = await sharedDashboard(test);
const { admin } = server;
let real;
test.before(async () => {
  real = await hostWithDevice(server, { name: "a-real-one", hardware_serial: "SN-4711" });
});
test.after.always(() => real?.link.end());

const link = (scope, name) => scope.getByRole("link", { name, exact: true });
const go = (page, address) => page.goto(`${dashboard.origin}/#/${address}`);
const numbered = (name, from, count) => Array.from({ length: count }, (_, index) => `${name}-${from + index}`);

/** Stores numbered copies of a real record. Connecting that many hosts is the benchmark's job. */
async function multiply(name, count, differences) {
  const collection = server.db.collection(name);
  const original = await collection.findOne();
  await collection.insertMany(Array.from({ length: count }, (_, index) => ({ ...original, ...differences(index) })));
}

/** Enrolls a device on the real host, which then takes the work that `submit` asks for. */
async function heldDevice(name, action, submit) {
  const { device_id } = await real.link.call(
    "devices/enroll",
    board(name, { name, actions: [action], labels: { board: name } }),
  );
  await real.link.call("heartbeat", ready(device_id));
  await submit();
  const { task_id, lease_id } = (await real.link.call("claim", { device_id })).assignment;
  await real.link.call("renew", { task_id, lease_id });
  return { device_id, task_id, lease_id };
}

test.serial("a large fleet comes a page at a time, is searched on the server, and stays live", async (t) => {
  await multiply("hosts", HOSTS, (index) => ({
    _id: `h_${index}`,
    name: `rack-${index}`,
    hardware_serial: `serial-${index}`,
    instance_id: `instance-${index}`,
    tokens: [`tk_${index}`],
  }));
  await multiply("devices", HOSTS * DEVICES_PER_HOST, (index) => ({
    _id: `d_${index}`,
    host_id: `h_${Math.floor(index / DEVICES_PER_HOST)}`,
    name: `board-${index}`,
    local_ref: `usb-${index}`,
  }));
  const page = await dashboard.open(t);
  const sent = new Set();
  const note = (text) => text.match(/board-\d+/g)?.map((name) => sent.add(name));
  page.on("websocket", (socket) => socket.on("framereceived", ({ payload }) => note(`${payload}`)));
  await page.route("**/devices/list", async (route) => {
    const response = await route.fetch();
    note(await response.text());
    await route.fulfill({ response });
  });
  await go(page, "devices");
  await shows(page, /^1,201 devices$/);
  await rowsBecome(page, ["usb-1", ...numbered("board", 0, PAGE - 1)]);
  t.is(sent.size, PAGE - 1);
  await page.unrouteAll({ behavior: "wait" });
  await link(page, "Next").click();
  await rowsBecome(page, numbered("board", PAGE - 1, PAGE));
  await link(page, "Next").click();
  await rowsBecome(page, numbered("board", 2 * PAGE - 1, PAGE));
  await link(page, "Previous").click();
  await rowsBecome(page, numbered("board", PAGE - 1, PAGE));

  await page.getByLabel("Search").fill("board");
  await shows(page, "Over 1,000 of 1,201 devices");
  await page.getByLabel("Search").fill("rack-7/");
  await shows(page, "4 of 1,201 devices");
  await admin.request("devices/quarantine", { device_id: "d_29" });
  await shows(page.getByRole("row", { name: "board-29" }), "Quarantined");
  await page.getByLabel("Search").fill("a b c d e f g h i");
  await shows(page.getByRole("alert"), "at most 8 words");

  await go(page, "hosts");
  for (const search of ["sn-4711", real.host_id]) {
    await page.getByLabel("Search").fill("rack-299");
    await rowsBecome(page, ["rack-299"]);
    await page.getByLabel("Search").fill(search);
    await rowsBecome(page, ["a-real-one"]);
  }
});

test.serial("the list of devices shows who holds each, and filters by that", async (t) => {
  const { client } = await dashboard.newKey(t, { name: "alice", role: "runner" });
  await heldDevice("hers", "reserve", () =>
    client.request("reservations/create", { selector: "board=hers", for_ms: 600_000 }),
  );
  const page = await dashboard.open(t, "devices?holder=any", { as: client });
  await shows(page.getByRole("row", { name: "hers" }), /Reserved by\salice/);
  await heldDevice("theirs", "flash", () =>
    admin.request("tasks/submit", { action: "flash", selector: "board=theirs" }),
  );
  await rowsBecome(page, ["hers", "theirs"]);
  await page.getByLabel("Holder").selectOption({ label: "Held by me" });
  await rowsBecome(page, ["hers"]);
  await page.getByLabel("Holder").selectOption({ label: "Not held" });
  await page.getByLabel("Search").fill("a-real-one");
  await rowsBecome(page, ["usb-1"]);
  await go(page, "devices?q=admin");
  await rowsBecome(page, ["theirs"]);
  t.regex(await page.locator("tbody").textContent(), /Running flash for\sadmin/);
});

test.serial("an old task is found at once by its target, device or key, and Back keeps the place", async (t) => {
  const { client } = await dashboard.newKey(t, { name: "nightly", role: "runner" });
  const submit = (as, action, selector) => as.request("tasks/submit", { action, selector });
  const { task_id } = await heldDevice("nucleo", "ancient", () => submit(client, "ancient", "board=nucleo"));
  await times(2 * PAGE + 10, (index) => submit(admin, `filler-${index}`, "board=none"));
  const page = await dashboard.open(t, "tasks");
  for (const [field, text] of [
    ["Selector", "board=nucleo"],
    ["Search", "ancient"],
    ["Search", "nightly"],
    ["Search", "nucleo real-one"],
    ["Search", task_id],
  ]) {
    await shows(page, `The newest ${PAGE} tasks`);
    await page.getByLabel(field).fill(text);
    await rowsBecome(page, ["ancient"]);
    t.regex(await page.locator("tbody").textContent(), /board=nucleo.*nucleo on a-real-one.*by nightly/);
    await page.getByLabel(field).clear();
  }

  await page.getByLabel("Search").fill("filler");
  await page.locator("[aria-busy=false]", { hasText: "The newest" }).waitFor();
  await link(page, "Older").click();
  await shows(page, `${PAGE} older tasks`);
  const names = await rowNames(page);
  const row = page.locator(".row-link").nth(30);
  await row.focus();
  const top = await page.evaluate(() => scrollY);
  t.true(top > 0);
  await page.keyboard.press("Enter");
  await shows(panel(page, "Diagnosis"), "Why is it stuck?");
  await page.goBack();
  await rowsBecome(page, names);
  await until(async () => (await page.evaluate(() => scrollY)) === top);
  t.is(await page.evaluate(() => document.activeElement.textContent), names[30]);
  t.is(await page.getByLabel("Search").inputValue(), "filler");
});

test.serial("a host leads to its audit log, which has names and a search, and fits a phone", async (t) => {
  await admin.request("hosts/label", { host_id: real.host_id, set: { shelf: "top" } });
  await admin.request("hosts/rotate", { host_id: real.host_id });
  const page = await dashboard.open(t, `hosts/${real.host_id}`, { viewport: PHONE });
  const operations = () => page.locator("tbody strong").allTextContents();
  const become = (wanted) => until(async () => `${await operations()}` === wanted, wanted);
  await link(page, "Its audit log").click();
  await become("hosts/rotate,hosts/label");
  const newest = page.locator("tbody tr").first();
  for (const cell of [
    link(page, "Audit log"),
    link(newest, "a-real-one"),
    newest.getByText("admin"),
    newest.locator("time"),
  ]) {
    const { x, width } = await cell.boundingBox();
    t.true(width > 0 && x + width <= PHONE.width);
  }
  t.notRegex(await page.locator("main").innerText(), /\b[hk]_\w/);

  await go(page, "audit");
  await page.getByLabel("Search").fill("real-one shelf");
  await become("hosts/label");
  await page.getByLabel("Search").fill("real-one tokens/");
  await become("tokens/create");
  await shows(newest, "token of a-real-one");
});

test.serial("a device's hardware is told in words, whatever its host sends", async (t) => {
  const usb = { vendor: "2e8a", product: "000a", product_name: "Pico", serial: "E661", ports: ["if0"], turn: 3 };
  const metadata = {
    usb: [{ ...usb, other_looks: [{ vendor: "2e8a", product: "0003" }] }],
    own_field: [{ a: [true] }],
  };
  const { device_id } = await real.link.call("devices/enroll", board("pico", { driver: { type: "serial", metadata } }));
  const page = await dashboard.open(t, `devices/${device_id}`);
  await shows(panel(page, "Hardware"), "Pico");
  t.deepEqual(await panel(page, "Hardware").locator("dt, dd").allTextContents(), [
    ...["Own field", "a: yes", "Product", "Pico", "USB id", "2e8a:000a", "Also seen as", "2e8a:0003"],
    ...["Serial", "E661", "Serial ports", "interface 0"],
  ]);
});

test.serial(
  "a shared address is kept through a sign-in, in the same tab or in the one that the link opens",
  async (t) => {
    const page = await dashboard.newPage(t);
    for (const [address, tab] of [
      ["hosts?q=rack-299", async () => page],
      ["hosts?q=rack-298", () => page.context().newPage()],
    ]) {
      await go(page, address);
      await shows(page, "brings you back");
      const signingIn = await tab();
      await signingIn.goto(await dashboard.link());
      await rowsBecome(signingIn, [address.split("=")[1]]);
      t.is(signingIn.url(), `${dashboard.origin}/#/${address}`);
      await signingIn.getByLabel("Sign out").click();
      await shows(page, "Sign in to Muster");
    }
  },
);

test("the dashboard's benchmark finds every page that it times", async (t) => {
  const args = ["--import=tsx", benchPath("main.ts"), "dashboard", "--smoke"];
  const { code, stdout, stderr } = await finished(spawnProgram(process.execPath, args));
  t.is(code, 0, stderr);
  t.is(stdout.match(/^The dashboard: /gm).length, 6);
});
