import test from "ava";
import { until } from "../support/process.ts";
import { board, hostOf, hostWithDevice } from "../support/raw-client.ts";
import { ownServer } from "../support/shared-server.ts";
import { button, dashboardOf, PATIENT, panel, rowNames, sharedDashboard, shows } from "./support.ts";

const { server, browser, dashboard } = await sharedDashboard(test);
const { origin } = dashboard;
const signedOut = (page) => page.getByRole("heading", { name: "Sign in to Muster" }).waitFor();

test.serial("the page comes with a strict policy, and its assets compressed and cached", async (t) => {
  const page = await fetch(origin);
  t.regex(page.headers.get("content-security-policy"), /^default-src 'none'; .*frame-ancestors 'none'/);
  t.notRegex(page.headers.get("content-security-policy"), /unsafe|\*/);
  t.like(Object.fromEntries(page.headers), { "x-content-type-options": "nosniff", "cache-control": "no-cache" });

  const script = origin + /src="(.+?)"/.exec(await page.text())[1];
  const [packed, plain] = await Promise.all(
    ["gzip", "identity"].map((encoding) => fetch(script, { headers: { "accept-encoding": encoding } })),
  );
  t.deepEqual([packed.headers.get("content-encoding"), plain.headers.get("content-encoding")], ["gzip", null]);
  t.regex(packed.headers.get("cache-control"), /immutable/);
  t.is(await packed.text(), await plain.text());
  t.is((await fetch(`${origin}/assets/..%2F..%2Fserve.js`)).status, 404);
});

test.serial("a link signs in once, and leaves its code in neither the address nor the history", async (t) => {
  const link = await dashboard.link();
  const page = await dashboard.newPage(t);
  await page.goto(link);
  await shows(page, "Live");
  const devtools = await page.context().newCDPSession(page);
  const { entries } = await devtools.send("Page.getNavigationHistory");
  t.deepEqual(
    entries.map(({ url }) => url),
    ["about:blank", `${origin}/#/`],
  );
  await page.reload();
  await shows(page, "Live");

  const lateHost = await dashboard.newPage(t);
  await lateHost.goto(link);
  await signedOut(lateHost);
  t.regex(await lateHost.getByRole("alert").textContent(), /has been used or has expired/);
});

test.serial(
  "a shared address waits for a sign-in in another tab, and signing out ends the session in both",
  async (t) => {
    const waiting = await dashboard.newPage(t);
    await waiting.goto(`${origin}/#/tasks?state=lost`);
    await signedOut(waiting);
    const other = await waiting.context().newPage();
    await other.goto(await dashboard.link());
    await shows(waiting, "Nothing matches");
    t.is(await waiting.getByLabel("State").inputValue(), "lost");

    const { key_id, secret } = JSON.parse(await other.evaluate(() => localStorage.getItem("muster.session")));
    await button(other, "Sign out").click();
    await Promise.all([signedOut(other), signedOut(waiting)]);
    const headers = { authorization: `Bearer ${key_id}.${secret}` };
    // Shortly after a logout the server cuts the session's connections, and with them any request that it is checking.
    const answer = await until(() => fetch(`${origin}/v1/keys/self`, { method: "POST", headers }).catch(() => false));
    t.is(answer.status, 401);
  },
);

test.serial("revoking a key signs its dashboard out", async (t) => {
  const { client, keyId } = await dashboard.newKey(t, { name: "leaver", role: "viewer" });
  const page = await dashboard.open(t, "", { as: client });
  await shows(page, "Live");
  await server.admin.request("keys/revoke", { key_id: keyId });
  await signedOut(page);
  t.regex(await page.getByRole("alert").textContent(), /has been revoked/);
  t.is(await page.evaluate(() => localStorage.getItem("muster.session")), null);
});

test.serial("a viewer sees only its pools, and is offered nothing that changes them", async (t) => {
  const [inside, outside] = await Promise.all(
    ["inside", "outside"].map((name) => hostWithDevice(server, { name }, { labels: { pool: name } })),
  );
  t.teardown(() => Promise.all([inside.link.end(), outside.link.end()]));
  const task = await server.admin.request("tasks/submit", {
    action: "x",
    selector: "pool=inside",
    params: { k: "hush" },
  });
  const { client } = await dashboard.newKey(t, { name: "guest", role: "viewer", pools: ["inside"] });
  const page = await dashboard.open(t, "hosts", { as: client });
  const offered = () => page.locator("main button:not([aria-label^=Copy])").allTextContents();
  await page.getByText("1 host", { exact: true }).waitFor();
  t.deepEqual(await rowNames(page), ["inside"]);
  t.deepEqual(await offered(), []);
  t.is(await page.getByRole("link", { name: "Audit log" }).count(), 0);

  for (const address of [`hosts/${inside.host_id}`, `devices/${inside.device_id}`, `tasks/${task.task_id}`]) {
    await page.goto(`${origin}/#/${address}`);
    await shows(page.getByLabel("Breadcrumb"), address.split("/")[1]);
    t.deepEqual(await offered(), []);
  }
  t.notRegex(await page.locator("main").textContent(), /hush/);
  await page.goto(`${origin}/#/hosts/${outside.host_id}`);
  await shows(page, "No such host");
  await page.goto(`${origin}/#/audit`);
  await shows(page, "For admins");

  await page.goto(`${origin}/#/hosts`);
  await page.getByRole("link", { name: "inside", exact: true }).waitFor();
  await server.admin.request("hosts/label", { host_id: inside.host_id, set: { pool: "outside" } });
  await shows(page, "No hosts yet");
});

test.serial("the form for a task keeps to the one pool of a confined key, and otherwise to the default", async (t) => {
  const [ci, usual] = await Promise.all([
    hostWithDevice(server, {}, { labels: { pool: "ci", form: "yes" } }),
    hostWithDevice(server, {}, { labels: { form: "yes" } }),
  ]);
  t.teardown(() => Promise.all([ci.link.end(), usual.link.end()]));
  await ci.link.call("devices/enroll", board("form", { actions: ["only-in-ci"] }));
  await usual.link.call("devices/enroll", board("form", { actions: ["only-in-default"] }));
  const { client } = await dashboard.newKey(t, { name: "confined", role: "runner", pools: ["ci"] });

  for (const [as, pool, typed, selector] of [
    [client, "ci", "", "pool=ci"],
    [client, "ci", "form=yes", "pool=ci,form=yes"],
    [server.admin, "default", "form=yes", "pool=default,form=yes"],
  ]) {
    const page = await dashboard.open(t, "tasks", { as });
    await button(page, "Run a task").click();
    await page.getByLabel("On a device that matches").fill(typed);
    await button(page, `only-in-${pool}`).click();
    t.deepEqual(await page.getByRole("button", { name: /^only-in/ }).allTextContents(), [`only-in-${pool}`]);
    await button(page, "Run").click();
    await page.waitForURL(/tasks\/t_/);
    t.like(await as.request("tasks/get", { task_id: page.url().split("/").at(-1) }), { selector });
  }
});

test.serial("a runner can cancel its own task alone, and the audit log tells an admin who did", async (t) => {
  const { client } = await dashboard.newKey(t, { name: "nightly", role: "runner" });
  const [own, foreign] = await Promise.all(
    [client, server.admin].map((each) => each.request("tasks/submit", { action: "x", selector: "" })),
  );
  const page = await dashboard.open(t, `tasks/${foreign.task_id}`, { as: client });
  await shows(page, "Only its submitter and admins");
  t.is(await button(page, "Cancel task").count(), 0);
  await page.goto(`${origin}/#/tasks/${own.task_id}`);
  await button(page, "Cancel task").click();
  await shows(panel(page, "Diagnosis"), "It was cancelled");

  const audit = await dashboard.open(t, "audit");
  await audit.getByLabel("Key", { exact: true }).selectOption({ label: "nightly" });
  const operations = () => audit.locator("tbody strong").allTextContents();
  await until(async () => (await operations()).length === 3);
  t.deepEqual(await operations(), ["tasks/cancel", "dashboard/link", "tasks/submit"]);
});

test.serial("a restart of the server shows as reconnecting, and the page then catches up by itself", async (t) => {
  const restarting = await ownServer(t, server, ...PATIENT);
  const before = await hostWithDevice(restarting, { name: "before" });
  const page = await dashboardOf(browser, restarting).open(t, "hosts");
  await shows(page.locator("tbody"), "Online");
  await restarting.stop("SIGKILL");
  await shows(page.getByRole("alert"), "Reconnecting");
  t.deepEqual(await rowNames(page), ["before"]);

  await restarting.start();
  const later = await hostWithDevice(restarting, { name: "later" });
  t.teardown(later.link.end);
  await page.getByRole("alert").waitFor({ state: "detached" });
  await shows(page, "later");
  t.false((await hostOf(restarting, before)).online);
  await shows(page.getByRole("row", { name: "before" }), "Offline");
});
