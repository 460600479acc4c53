import test from "ava";
import { labOn } from "../support/raw-host.ts";
import { panel, rowNames, sharedDashboard, shows } from "./support.ts";

const { server, dashboard } = await sharedDashboard(test);

test("statistics plot the runs, put the worst device first, and lead from its strip to a failed task", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host({ count: 2 });
  await lab.submit({ device_id: host.ids[0] });
  await host.work();
  const { task_id } = await lab.submit({ device_id: host.ids[1] });
  await host.finish(await host.start(host.ids[1]), { outcome: "failed", cause: "action" });

  const page = await dashboard.open(t, "stats");
  const column = panel(page, "Runs").getByRole("img", { name: /2 runs, 0 lab faults, 1 failure/ });
  const heightOf = async (tone) => (await column.locator(tone).boundingBox()).height;
  const [all, failed] = [await heightOf(".quiet"), await heightOf(".bad")];
  t.true(failed > 10 && Math.abs(all - 2 * failed) < 2, `${failed} of ${all} pixels`);
  t.deepEqual(await rowNames(page), ["usb-1", "usb-0"]);

  await page.getByRole("list", { name: "Recent runs: 1 failed" }).getByRole("link").click();
  await page.waitForURL(`**/#/tasks/${task_id}`);
  await page.goBack();
  await page.getByRole("combobox", { name: "By" }).selectOption("action");
  await shows(page.getByRole("table", { name: "Statistics by action" }), "1 (50%)");
  await page.goto(`${dashboard.origin}/#/devices/${host.ids[0]}`);
  await shows(panel(page, "Recent runs"), "1 passed");
});
