import test from "ava";
import { until } from "../support/process.ts";
import { hostWithDevice } from "../support/raw-client.ts";
import { panel, rowNames, sharedDashboard, shows } from "./support.ts";

const { server, dashboard } = await sharedDashboard(test);

test("a host's problem shows on the overview, in the list and on its page", async (t) => {
  const hosts = await Promise.all(["troubled", "fine"].map((name) => hostWithDevice(server, { name })));
  for (const { link } of hosts) t.teardown(link.end);
  const problems = [{ kind: "config", message: "Line 7 is not valid YAML.", blocks_work: false }];
  await hosts[0].link.call("describe", { agent_version: "1", problems });

  const page = await dashboard.open(t, "");
  await shows(panel(page, "Needs attention"), "1 host with a problem");
  await panel(page, "Needs attention")
    .getByRole("listitem")
    .filter({ hasText: "with a problem" })
    .getByRole("link", { name: /troubled/ })
    .click();
  await Promise.all([shows(page, "Config error"), shows(page, "Line 7 is not valid YAML.")]);
  const list = await dashboard.open(t, "hosts?state=problem");
  t.deepEqual(await until(async () => (await rowNames(list)).length > 0 && rowNames(list)), ["troubled"]);
});
