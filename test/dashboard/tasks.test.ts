import { createHash, randomBytes } from "node:crypto";
import { readFileSync } from "node:fs";
import test from "ava";
import { newMachine } from "../support/agent.ts";
import { until } from "../support/process.ts";
import { newToken } from "../support/raw-client.ts";
import { awaiting, newLab } from "../support/real-host.ts";
import { button, currentStates, panel, sharedDashboard, shows } from "./support.ts";

const { server, dashboard } = await sharedDashboard(test);
const logLines = (page) => page.getByRole("log").locator("div").allTextContents();

async function downloaded(page, name) {
  const [download] = await Promise.all([page.waitForEvent("download"), button(page, name).click()]);
  return { name: download.suggestedFilename(), content: readFileSync(await download.path()) };
}

test.serial("a task is submitted with a file and a parameter, and its log and files come back", async (t) => {
  const { join } = await newToken(server, { labels: { bench: "flashing" } });
  await newMachine(t).start("--simulated", "--join", join).online();
  const firmware = randomBytes(5_000_000);
  const page = await dashboard.open(t, "tasks");
  await button(page, "Run a task").click();
  await page.getByLabel("On a device that matches").fill("bench=flashing, board=simulated");
  await button(page, "flash-and-test").click();
  await page.getByLabel("suite").selectOption("full");
  await page.getByLabel("firmware").setInputFiles({ name: "app.bin", mimeType: "text/plain", buffer: firmware });
  await shows(page, "A device can run this");
  await button(page, "Run").click();

  await shows(page.getByRole("log"), "Suite full: 9 passed");
  await shows(panel(page, "Diagnosis"), /It ran on sim-\d/);
  const report = await downloaded(page, "report.json");
  t.is(report.name, "report.json");
  t.like(JSON.parse(`${report.content}`), {
    suite: "full",
    firmware: createHash("sha256").update(firmware).digest("hex"),
  });
  t.true((await downloaded(page, "app.bin")).content.equals(firmware));
});

test.serial("a log is followed live and stays text, and a running task is cancelled", async (t) => {
  const lab = await newLab(t, server);
  const first = String.raw`printf '\033[31m<b>red</b>\033[0m\r\n10%%\r99%%\n\033]0;title\007\342\200\256evil\010\ncaf\303'`;
  const { task_id } = await lab.start(`${first}; ${awaiting("go")}; printf '\\251\\n'; ${awaiting("never")}`);
  const page = await dashboard.open(t, `tasks/${task_id}`);
  await shows(page.getByRole("log"), "caf");
  lab.touch("go");
  await shows(page.getByRole("log"), "café");
  t.deepEqual(await logLines(page), ["<b>red</b>", "99%", "\\u202eevil\\u0008", "café"]);

  await page.goto(`${dashboard.origin}/#/devices/${lab.deviceId}`);
  await shows(panel(page, "Diagnosis"), "In use");
  await panel(page, "Timeline").getByRole("link", { name: task_id }).click();
  await button(page, "Cancel task").click();
  await until(async () => `${await currentStates(page)}` === "cancelled");
  t.is((await lab.get({ task_id })).state, "cancelled");
});

test.serial("a long log shows its end, and downloads whole", async (t) => {
  const lab = await newLab(t, server);
  const { task_id, stdout } = await lab.sh("seq 200000");
  const page = await dashboard.open(t, `tasks/${task_id}`);
  await shows(page.getByRole("log"), /^200000$/);
  t.is((await logLines(page)).length, 2000);
  t.true(await page.getByRole("log").evaluate((log) => log.scrollTop + log.clientHeight >= log.scrollHeight - 1));
  t.true(`${(await downloaded(page, "Download log")).content}` === stdout);
});
