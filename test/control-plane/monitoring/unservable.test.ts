import test from "ava";
import { times } from "../../support/raw-client.ts";
import { labOn } from "../../support/raw-host.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test, { args: ["--heartbeat-seconds", "600"] });

async function unservable() {
  const { attention } = await server.admin.request("fleet/status", {});
  return attention.find(({ concern }) => concern === "unservable")?.count;
}

test("status counts every task that nothing can serve, just as each task explains itself", async (t) => {
  const lab = labOn(t, server);
  const withKind = (kind) => lab.host({ device: { labels: { kind } } });
  const [, draining, full] = await Promise.all(["fit", "draining", "full"].map(withKind));
  await server.admin.request("hosts/drain", { host_id: draining.host_id });
  const problems = [{ kind: "disk", message: "Its disk is full.", blocks_work: true }];
  await full.link.call("describe", { agent_version: "1", problems });

  const selectors = ["kind=fit", "kind", "kind!=fit", "kind=full", "kind in (draining,other)", "!kind", "kind=none"];
  const submitAll = (extra) => Promise.all(selectors.map((selector) => lab.submit({ selector: selector + extra })));
  const named = await Promise.all([draining, full].map(({ ids }) => lab.submit({ device_id: ids[0] })));
  const few = await Promise.all([...named, ...(await submitAll(""))].map(lab.get));
  t.deepEqual(
    few.map(({ waiting }) => waiting.reason),
    [
      "host_draining",
      "host_problem",
      "busy",
      "busy",
      "host_problem",
      "host_problem",
      "host_draining",
      "no_match",
      "no_match",
    ],
  );
  t.regex(few[1].waiting.message, new RegExp(`${full.host_id} reports: Its disk is full`));
  t.is(await unservable(), 7);

  await times(60, (index) => submitAll(`,run!=${index}`));
  t.is(await unservable(), 7 + 60 * 5);
});
