import test from "ava";
import { benchPath } from "../bench/harness/programs.ts";
import { finished, spawnProgram, until } from "../support/process.ts";
import { hostWithDevice } from "../support/raw-client.ts";
import { rowNames, sharedDashboard, shows } from "./support.ts";

const HOSTS = 10_000;
const DEVICES_PER_HOST = 4;
const MOST_ELEMENTS = 1500;

const { server, dashboard } = await sharedDashboard(test);

/** Stores numbered copies of a real record. Connecting that many hosts is the benchmark's job. */
async function multiply(name, count, differences) {
  const collection = server.db.collection(name);
  const original = await collection.findOne();
  await collection.insertMany(Array.from({ length: count }, (_, index) => ({ ...original, ...differences(index) })));
}

test("40,000 devices on 10,000 hosts show as they arrive, in a page that stays small", async (t) => {
  const { link } = await hostWithDevice(server, { name: "a-real-one" }, { labels: { site: "oslo" } });
  t.teardown(link.end);
  await multiply("hosts", HOSTS - 1, (index) => ({
    _id: `h_${index}`,
    name: `rack-${index}`,
    instance_id: `instance-${index}`,
    tokens: [`tk_${index}`],
  }));
  await multiply("devices", HOSTS * DEVICES_PER_HOST - 1, (index) => ({
    _id: `d_${index}`,
    host_id: `h_${Math.min(HOSTS - 2, Math.floor(index / DEVICES_PER_HOST))}`,
    name: `board-${index}`,
    local_ref: `usb-${index}`,
  }));
  const page = await dashboard.open(t);
  await page.evaluate(() => {
    new MutationObserver(() => {
      if (document.querySelector("[aria-busy=true]") && document.querySelector(".row-link")) window.early = true;
    }).observe(document.body, { childList: true, subtree: true });
  });
  const elements = () => page.locator("*").count();

  await page.getByLabel("Sections").getByRole("link", { name: "Devices" }).click();
  await shows(page, /^40,000 devices$/);
  t.true(await page.evaluate(() => window.early));
  t.true((await elements()) < MOST_ELEMENTS);
  await page.keyboard.press("End");
  await until(async () => (await rowNames(page)).at(-1) === "board-39998");
  t.true((await elements()) < MOST_ELEMENTS);

  await page.getByLabel("Search").fill("rack-7777/");
  await shows(page, "4 of 40,000 devices");
  await server.admin.request("devices/quarantine", { device_id: "d_31109" });
  await shows(page.getByRole("row", { name: "board-31109" }), "Quarantined");

  await page.getByLabel("Sections").getByRole("link", { name: "Hosts" }).click();
  await shows(page, /^10,000 hosts$/);
  await page.locator(".row-link").first().focus();
  for (const _ of Array(60)) await page.keyboard.press("ArrowDown");
  t.is(await page.evaluate(() => document.activeElement.textContent), "rack-59");
  await page.keyboard.press("Enter");
  await shows(page, "Timeline");
  await page.goBack();
  await until(async () => (await rowNames(page)).includes("rack-59"));
  t.true((await elements()) < MOST_ELEMENTS);
});

test("the dashboard's benchmark finds every page that it times", async (t) => {
  const args = ["--import=tsx", benchPath("main.ts"), "dashboard", "--smoke"];
  const { code, stdout, stderr } = await finished(spawnProgram(process.execPath, args));
  t.is(code, 0, stderr);
  t.is(stdout.match(/^The dashboard: /gm).length, 6);
});
