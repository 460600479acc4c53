import assert from "node:assert/strict";
import type { Scenario } from "../harness/bench.ts";
import { medianOf, timed } from "../harness/meter.ts";
import { sharedLargeFleet } from "../load/large-fleet.ts";

export const lists: Scenario = async (bench) => {
  const { searched, processRuns } = bench.sizes;
  const { muster, hosts, task_id } = await sharedLargeFleet(bench);
  const { admin, db } = muster;
  const { id: host_id, deviceIds } = hosts.at(-1);
  const [device_id] = deviceIds;

  const reads = {
    "A page of hosts": [
      ["hosts/list", {}],
      ["hosts/list", { state: "pending" }],
      ["hosts/list", { online: false }],
      ["hosts/list", { selector: "site=nowhere" }],
      ["hosts/resolve", { reference: "host-7" }],
      ["tokens/list", {}],
    ],
    "A page of devices": [
      ["devices/list", {}],
      ["devices/list", { host_id }],
      ["devices/list", { state: "quarantined" }],
      ["devices/list", { online: false }],
      ["devices/list", { selector: "board=b3" }],
      ["devices/list", { selector: "board!=b3" }],
      ["devices/list", { selector: "board in (b1,b2),pool=default" }],
      ["devices/list", { selector: "nothing" }],
    ],
    "A page of tasks or of the audit log": [
      ["tasks/list", {}],
      ["tasks/list", { states: ["queued", "running"] }],
      ["tasks/list", { states: ["failed"] }],
      ["tasks/list", { host_id }],
      ["tasks/list", { device_id }],
      ["tasks/list", { selector: "job=none" }],
      ["audit/list", {}],
      ["audit/list", { target: host_id }],
      ["audit/list", { by: admin.profile.key_id }],
    ],
    "A host's, device's or task's page": [host_id, device_id, task_id].map((reference) => [
      "fleet/inspect",
      { reference },
    ]),
    "The fleet's status": [["fleet/status", {}]],
  };

  await bench.mongod.checkpoint();
  for (const [title, requests] of Object.entries(reads)) {
    const timings = [];
    for (const [operation, fields] of requests) {
      const figure = await medianOf(processRuns, () => timed(() => admin.request(operation, fields)));
      timings.push({ figure, name: `${operation} ${Object.keys(fields).join()}`.trim() });
    }
    const [slowest] = timings.sort((one, other) => other.figure.value - one.figure.value);
    bench.report(`${title}: the slowest of ${requests.length} (\`${slowest.name}\`)`, slowest.figure, { atMost: 50 });
  }

  await db.command({ profile: 2 });
  for (const [operation, fields] of Object.values(reads).flat()) await admin.request(operation, fields);
  await db.command({ profile: 0 });
  const queries = await db
    .collection("system.profile")
    .find({ planSummary: { $exists: true } })
    .toArray();
  assert.ok(queries.length > 0, "the profiler saw no query");
  // Walking a whole collection by an index is a scan too.
  const mostRead = Math.max(searched.hosts / 2, 2000);
  const scans = queries.filter(
    ({ planSummary, docsExamined }) => planSummary === "COLLSCAN" || docsExamined > mostRead,
  );
  assert.deepEqual(
    scans.map(
      ({ command, planSummary, docsExamined }) =>
        `${JSON.stringify(command.filter ?? command.pipeline)} ${planSummary} ${docsExamined}`,
    ),
    [],
  );
};
