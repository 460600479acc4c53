import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import test from "ava";
import { until } from "../support/process.ts";
import { hostOf, registerHost } from "../support/raw-client.ts";
import { labOn, part } from "../support/raw-host.ts";
import { BOARD, EXEC, newLab } from "../support/real-host.ts";
import { button, panel, sharedDashboard, shows } from "./support.ts";

const { server, dashboard } = await sharedDashboard(test);
const ask = (operation, fields = {}) => server.admin.request(operation, fields);
const firmware = { name: "app.bin", mimeType: "text/plain", buffer: Buffer.from("image") };
const field = (page, name) => page.getByRole("dialog").getByLabel(name, { exact: true });
const alertOf = (page) => page.getByRole("alert");
const notices = (page) => page.locator(".notices");
const taskOf = (page) => ask("tasks/get", { task_id: page.url().split("/").at(-1) });

// The tests share one agent, whose teardown waits for the end of the file.
const teardowns = [];
test.after.always(() => Promise.all(teardowns.map((teardown) => teardown())));
let lab;
let devicePage;
test.before(async () => {
  const config = { devices: [BOARD], actions: [EXEC] };
  lab = await newLab({ teardown: (work) => teardowns.push(work) }, server, { config });
  devicePage = `devices/${lab.deviceId}`;
});

async function downloaded(page, control) {
  const [download] = await Promise.all([page.waitForEvent("download"), control.click()]);
  const path = await download.path();
  return { name: download.suggestedFilename(), path, text: readFileSync(path, "utf8") };
}

/** Clicks twice in one place, and lets the page change in between. */
async function doubleClick(page, control, between) {
  await control.hover();
  await page.mouse.down();
  await page.mouse.up();
  await between();
  await page.mouse.down({ clickCount: 2 });
  await page.mouse.up({ clickCount: 2 });
}

/** The names of the operations that a page asks for from now on. */
function operationsOf(page) {
  const names = [];
  page.on("request", (request) => names.push(new URL(request.url()).pathname.replace("/v1/", "")));
  return (name) => names.filter((each) => each === name).length;
}

test.serial("the form offers an action's own fields, and Run again reuses another key's file", async (t) => {
  const { client } = await dashboard.newKey(t, { name: "author", role: "runner" });
  const page = await dashboard.open(t, devicePage, { as: client });
  await button(page, "Run a task").click();
  await button(page, "flash-and-test").click();
  await field(page, "suite").selectOption("failing");
  await button(page, "Run").click();
  await shows(alertOf(page), "flash-and-test needs the file firmware.");
  await field(page, "firmware").setInputFiles(firmware);
  await shows(page, "A device can run this.");
  await button(page, "Run").click();
  await shows(page.getByRole("log"), "Suite failing");
  const first = await taskOf(page);

  const admin = await dashboard.open(t, `tasks/${first.task_id}`);
  await button(admin, "Run again").click();
  await shows(admin.getByRole("dialog"), "app.bin");
  t.is(await field(admin, "suite").inputValue(), "failing");
  await field(admin, "suite").selectOption("smoke");
  await button(admin, "Run").click();
  await shows(admin.getByRole("log"), "Suite smoke: 2 passed");
  t.like(await taskOf(admin), { params: { suite: "smoke" }, files: first.files, device_id: lab.deviceId });
});

test.serial("every mistake is shown in plain words, in view on a small screen", async (t) => {
  const page = await dashboard.open(t, "tasks", { viewport: { width: 1366, height: 650 } });
  const count = operationsOf(page);
  async function refused(message, focused) {
    await button(page, "Run").click();
    await shows(alertOf(page), message);
    for (const element of [alertOf(page), field(page, focused)]) {
      const onTop = (node) => {
        const { x, y, width, height } = node.getBoundingClientRect();
        return node.contains(document.elementFromPoint(x + width / 2, y + height - 2));
      };
      t.true(await element.evaluate(onTop), message);
    }
  }
  await button(page, "Run a task").click();
  await refused("Choose an action", "Action");
  await button(page, "serial").click();
  await field(page, "timeout_ms").fill("soon");
  await shows(page, "The parameter timeout_ms must be a whole number");
  await field(page, "timeout_ms").fill("");
  await refused("needs at least one of the parameters send, expect", "send");
  await field(page, "send").fill("hello");
  await page.getByText("Labels, priority").click();
  await field(page, "Priority").fill("1.5");
  await page.getByText("Labels, priority").click();
  await refused("The priority must be a whole number", "Priority");
  await field(page, "Priority").fill("1");
  const labels = {
    "pool=": "has no value",
    "a=b=c": "is not a label",
    "-a=1": "cannot be a label's key",
    "a=1 a=2": "twice",
  };
  for (const [text, message] of Object.entries(labels)) {
    await field(page, "Labels").fill(text);
    await refused(message, "Labels");
  }
  t.is(count("tasks/submit"), 0);

  await field(page, "Labels").fill('a=1 b=two words, c="x=y"');
  await field(page, "Action").fill("unheard-of");
  await shows(page.getByRole("status"), "See the list of devices");
  for (const name of ["kept", "dropped"]) {
    await button(page, "Add a parameter").click();
    await field(page, "Parameter name").last().fill(name);
    await field(page, "Parameter value").last().fill("1");
  }
  await button(page, "Remove the parameter dropped").click();
  await button(page, "Run").click();
  await button(page, "Cancel task").click();
  const { params, labels: stored, priority } = await taskOf(page);
  t.deepEqual([params, stored, priority], [{ kept: "1" }, { a: "1", b: "two words", c: "x=y" }, 1]);
});

test.serial("Cancel during a submission cancels its task, and says how far that got", async (t) => {
  const raw = labOn(t, server);
  const host = await raw.host();
  const page = await dashboard.open(t, `devices/${host.ids[0]}`);
  for (const starts of [false, true]) {
    let [task, closed] = [undefined, false];
    async function holdReply(route) {
      const response = await route.fetch();
      task = await response.json();
      await until(() => closed);
      await route.fulfill({ response });
    }
    await page.route("**/tasks/submit", holdReply, { times: 1 });
    await button(page, "Run a task").click();
    await button(page, raw.action).click();
    await button(page, "Run").click();
    await until(() => task);
    if (starts) await host.start();
    await button(page, "Cancel").click();
    await page.locator("dialog").waitFor({ state: "detached" });
    closed = true;
    await shows(notices(page), starts ? "had already started, and is being stopped" : "before it started");
    t.like(await raw.get(task), starts ? { stopping: true } : { state: "cancelled" });
  }
});

test.serial("a double click is one press, and only an operator's labels have a cross", async (t) => {
  const { host_id } = await labOn(t, server).host({ terms: { labels: { site: "oslo" } } });
  await ask("hosts/label", { host_id, set: { a: "1", b: "2" } });
  const page = await dashboard.open(t, `hosts/${host_id}`);
  const count = operationsOf(page);
  await doubleClick(page, button(page, "Drain"), () => button(page, "Resume").waitFor());
  await shows(panel(page, "Diagnosis"), "“Resume” on the host's page");
  const cross = button(page, "Remove the label a");
  await doubleClick(page, cross, () => cross.waitFor({ state: "detached" }));
  t.is(await button(page, "Remove the label site").count(), 0);
  await page.getByLabel("New label").fill("pool=");
  await button(page, "Add").click();
  await shows(alertOf(page), "The label pool has no value");
  t.deepEqual([count("hosts/resume"), count("hosts/label")], [0, 1]);
  t.like(await hostOf(server, { host_id }), { state: "draining", labels: { a: undefined, b: "2" } });
});

test.serial("approving a host that was just revoked says so, and signs nobody out", async (t) => {
  const { host_id } = await registerHost(server);
  const page = await dashboard.open(t, `hosts/${host_id}`);
  await button(page, "Approve").click();
  await page.route("**/hosts/approve", (route) => ask("hosts/revoke", { host_id }).then(() => route.continue()));
  await button(page.getByRole("dialog"), "Approve").click();
  await shows(alertOf(page), /revoked, which is final/);
  await button(page, "Cancel").click();
  t.true(await button(page, "Sign out").isVisible());
});

test.serial(
  "a reservation keeps its place, takes the keyboard, runs its holder's task and reports its end",
  async (t) => {
    const { client } = await dashboard.newKey(t, { name: "holder", role: "runner" });
    const ahead = await server.admin.reserve({ device_id: lab.deviceId });
    const page = await dashboard.open(t, devicePage, { as: client });
    const own = async () => (await client.request("reservations/list", { own: true })).items;
    await doubleClick(page, page.getByRole("button", { name: /^Reserve/ }), () =>
      button(page, "Stop waiting").waitFor(),
    );
    await page.reload();
    await button(page, "Stop waiting").waitFor();
    const [{ task_id }, ...others] = await own();
    t.deepEqual(others, []);

    await ahead.release();
    const screen = page.locator(".xterm-rows");
    await shows(screen, "boot: ok");
    await page.keyboard.type("g h?");
    await shows(screen, "g h?");
    const inTerminal = () => page.evaluate(() => document.activeElement.closest(".xterm") !== null);
    for (const keys of ["Shift+Tab", "Control+]"]) {
      await page.locator(".xterm").click();
      await page.keyboard.press(keys);
      t.false(await inTerminal(), keys);
    }
    const serial = await (await client.reservation(task_id)).console();
    await serial.configure({ baud: 4800 });
    await until(async () => (await page.getByLabel("Baud rate").inputValue()) === "4800");

    await button(page, "Run a task").click();
    await button(page, "exec").click();
    await field(page, "argv").fill(`printf '[%s]' "two words" $HOME`);
    await shows(page, "It runs inside your reservation of board");
    await button(page, "Run").click();
    await shows(page.getByRole("log"), "[two words][$HOME]");
    t.is((await taskOf(page)).reservation, task_id);

    const watching = await page.context().newPage();
    await watching.goto(`${dashboard.origin}/#/${devicePage}`);
    await shows(watching.locator(".xterm-rows"), "boot: ok");
    const admin = await dashboard.open(t, devicePage);
    await button(admin, "Take back").click();
    await ask("reservations/release", { task_id, take_back: true });
    await shows(notices(page), /admin took board back/);
    await shows(watching, "The console has ended.");
    for (const name of ["Reset", "DTR"]) t.true(await button(watching, name).isDisabled());
    t.true(await watching.getByLabel("Baud rate").isDisabled());

    // The dialog is now stale, and must not end the next holder's reservation either.
    const next = await client.reserve({ device_id: lab.deviceId });
    await button(admin.getByRole("dialog"), "Take back").click();
    await shows(admin.getByRole("dialog").getByRole("alert"), /Nothing was taken back/);
    t.like(await own(), [{ state: "held" }]);
    await next.release();
  },
);

test.serial(
  "a reservation is offered and counted down within its host's limit, whatever the browser's clock",
  async (t) => {
    const limited = await newLab(t, server, {
      config: { actions: [{ name: "reserve", builtin: "reserve", timeout: "10m" }] },
    });
    const page = await dashboard.open(t);
    await page.clock.setSystemTime(Date.now() + 3 * 3_600_000);
    await page.goto(`${dashboard.origin}/#/devices/${limited.deviceId}`);
    await page.reload();
    await button(page, "Reserve for 10 minutes").click();
    await shows(page.getByRole("timer"), /^([5-9]|10) min \d+ s left. Its host allows no more/);
    t.is(await page.getByRole("button", { name: /more/ }).count(), 0);
    await button(page, "End reservation").click();
    await button(page, "Reserve for 10 minutes").waitFor();

    await server.admin.request("reservations/create", { device_id: limited.deviceId, for_ms: 330_000 });
    await button(page, "4 more minutes").click();
    await shows(page.getByRole("timer"), "Its host allows no more");
  },
);

test.serial("a log downloads while its task prints, and a retry starts on a line of its own", async (t) => {
  const printing = await lab.start("while [ -d ~ ] && [ ! -e ~/enough ]; do echo line; sleep 0.01; done");
  const page = await dashboard.open(t, `tasks/${printing.task_id}`);
  // With a slow link, there is more to read by the time of each request.
  await page.route("**/tasks/logs", (route) => setTimeout(() => route.continue().catch(() => {}), 300));
  t.regex((await downloaded(page, button(page, "Download log"))).text, /^(line\n)+$/);
  lab.touch("enough");

  const raw = labOn(t, server);
  const host = await raw.host();
  const { task_id } = await raw.submit({ max_attempts: 2 });
  for (const [text, result] of [
    ["first", { outcome: "failed", cause: "interrupted" }],
    ["second\n", {}],
  ]) {
    const lease = await host.start();
    await host.link.call("log", { ...lease, offset: 0, parts: [part(text)] });
    await host.finish(lease, result);
  }
  await page.goto(`${dashboard.origin}/#/tasks/${task_id}`);
  await shows(page.getByRole("log"), /^second$/);
  t.regex((await downloaded(page, button(page, "Download log"))).text, /^first\nAttempt 2, .*\nsecond\n$/);
});

test.serial("outputs of one name stay apart, singly and in one archive", async (t) => {
  const { task_id } = await lab.sh('cd "$MUSTER_OUT_DIR"; for d in a b; do mkdir $d; echo $d > $d/result.txt; done');
  const page = await dashboard.open(t, `tasks/${task_id}`);
  t.like(await downloaded(page, button(page, "b/result.txt")), { name: "b_result.txt", text: "b\n" });
  const { name, path } = await downloaded(page, button(page, "Download all outputs"));
  t.is(name, `${task_id}.zip`);
  t.is(execFileSync("unzip", ["-p", path, "a/result.txt", "b/result.txt"], { encoding: "utf8" }), "a\nb\n");
});
