import { dashboardOf, launchChromium } from "../../dashboard/support.ts";
import type { Scenario } from "../harness/bench.ts";
import { timed } from "../harness/meter.ts";
import { whole } from "../harness/table.ts";
import { sharedLargeFleet } from "../load/large-fleet.ts";
import { DEVICES_PER_HOST } from "../sizes.ts";

/** Waits by the frame. Playwright's own waits look less and less often, which would be timed too. */
function untilShown(page, text: string): Promise<unknown> {
  return page.waitForFunction((wanted) => document.querySelector("main")?.textContent.includes(wanted), text);
}

/** One visit to the large fleet's dashboard, by a Chromium with an empty cache. */
export const dashboard: Scenario = async (bench, scope) => {
  const { muster, hosts } = await sharedLargeFleet(bench);
  const browser = await launchChromium();
  scope.defer(() => browser.close());
  const { origin, link } = dashboardOf(browser, muster);
  const page = await browser.newPage();
  const devices = whole(hosts.length * DEVICES_PER_HOST);
  const last = hosts.at(-1);
  async function time(title: string, act: () => Promise<unknown>, text: string): Promise<void> {
    const value = await muster.phase(`dashboard-${title.split(" ")[0]}`, () =>
      timed(() => act().then(() => untilShown(page, text))),
    );
    bench.report(`The dashboard: ${title}`, { value, unit: "ms" });
  }
  const visit = (address: string) => () => page.goto(`${origin}/#/${address}`);

  const signIn = await link();
  await time("signing in, until the fleet's counts show", () => page.goto(signIn), devices);
  await time("one host's page", visit(`hosts/${last.id}`), "Timeline");
  // Only a row has a selector. The states' names are in the filter before any task has come.
  await time("tasks", visit("tasks"), "board=x");
  await time("hosts", visit("hosts"), "host-");
  await time("devices", visit("devices"), "board-");
  const search = () => page.getByLabel("Search").fill(`host-${last.index}/`);
  await time("searching them", search, `${DEVICES_PER_HOST} of ${devices} devices`);
};
