import test from "ava";
import { connect } from "../../../client/index.ts";
import { limits } from "../../../schemas/limits.ts";
import { hostWithDevice } from "../../support/raw-client.ts";
import { sharedServer } from "../../support/shared-server.ts";

const HOSTS = 2000;
const DEVICES_PER_HOST = 4;
/** A list reads this many names before it gives up counting its matches. */
const MOST_READ = limits.pageItems + 1;

const server = await sharedServer(test, { args: ["--heartbeat-seconds", "600"] });

/** Stores numbered copies of a real record. */
async function multiply(name, count, differences) {
  const collection = server.db.collection(name);
  const { instance_id, tokens, ...original } = await collection.findOne();
  await collection.insertMany(Array.from({ length: count }, (_, index) => ({ ...original, ...differences(index) })));
}

test("the status and the first page of each list read a bounded part of a large fleet", async (t) => {
  const { link, host_id, device_id } = await hostWithDevice(server);
  t.teardown(link.end);
  await multiply("hosts", HOSTS, (index) => ({ _id: `h_${index}`, name: `rack-${index}` }));
  await multiply("devices", HOSTS * DEVICES_PER_HOST, (index) => ({
    _id: `d_${index}`,
    host_id: `h_${index % HOSTS}`,
    local_ref: `usb-${index}`,
  }));
  const { profile } = await server.admin.request("keys/create", {
    name: "confined",
    role: "viewer",
    pools: ["default"],
  });
  const confined = await connect(profile);
  t.teardown(() => confined.close());
  const listed = (operation, ...filters) =>
    filters.map((filter) => [operation, { order: "name", limit: 50, names: true, ...filter }]);
  const shared = [{}, { online: false }, { online: true }, { selector: "site=nowhere" }];
  const requests = [
    ["fleet/status", {}],
    ...[host_id, device_id].map((reference) => ["fleet/inspect", { reference }]),
    ...listed(
      "hosts/list",
      ...shared,
      { state: "pending" },
      { state: "active", online: false },
      { trouble: "problem" },
      { trouble: "conflict" },
    ),
    ...listed(
      "devices/list",
      ...shared,
      { state: "quarantined" },
      { state: "enrolled", online: false },
      { trouble: "fault" },
      { held: true },
      { held: false },
      { host_id },
    ),
  ];

  await server.db.command({ profile: 2 });
  for (const client of [server.admin, confined]) for (const request of requests) await client.request(...request);
  await server.db.command({ profile: 0 });
  const queries = await server.db
    .collection("system.profile")
    .find({ ns: /\.(hosts|devices)$/ })
    .toArray();
  t.true(queries.length > requests.length);
  t.deepEqual(
    queries
      .filter(({ docsExamined }) => docsExamined > MOST_READ)
      .map(
        ({ ns, command, docsExamined, planSummary }) =>
          `${ns.split(".")[1]} ${JSON.stringify(command.filter ?? command.pipeline)} ${planSummary} ${docsExamined}`,
      ),
    [],
  );
});
