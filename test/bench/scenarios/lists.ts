import assert from "node:assert/strict";
import { newOrderedId } from "../../../control-plane/storage/ids.ts";
import type { Scenario } from "../harness/bench.ts";
import { medianOf, timed } from "../harness/meter.ts";
import { startMuster } from "../harness/muster.ts";
import { type Fleet, newFleet } from "../load/fleet.ts";
import { ACTION } from "../load/host.ts";
import { command } from "./cli.ts";

const COPIES_AT_ONCE = 5000;
const STUCK_LINES = 20;

/** Runs one real task, and stores copies of it that ran all over the fleet. */
async function addHistory({ muster, hosts }: Fleet, count: number): Promise<string> {
  const [{ caller, deviceIds }] = hosts;
  const { task_id } = await muster.admin.request("tasks/submit", { action: ACTION, device_id: deviceIds[0] });
  const { lease_id } = (await caller.request("claim", { device_id: deviceIds[0] })).assignment;
  await caller.request("renew", { task_id, lease_id });
  await caller.request("result", { task_id, lease_id, outcome: "succeeded" });
  const tasks = muster.db.collection("tasks");
  const real = await tasks.findOne({ _id: task_id });
  for (let made = 0; made < count; made += COPIES_AT_ONCE) {
    const copies = Array.from({ length: Math.min(COPIES_AT_ONCE, count - made) }, (_, index) => {
      const host = hosts[(made + index) % hosts.length];
      const device_id = host.deviceIds[index % host.deviceIds.length];
      const attempts = [{ ...real.attempts[0], host_id: host.id, device_id }];
      return { ...real, _id: newOrderedId("t"), device_id, attempts };
    });
    await tasks.insertMany(copies);
  }
  return task_id;
}

export const lists: Scenario = async (bench, scope) => {
  const { searched, processRuns } = bench.sizes;
  const muster = await startMuster(bench, scope);
  const { admin, db } = muster;
  const fleet = newFleet(muster, bench.sizes, searched.hosts);
  await fleet.attach();
  const task_id = await addHistory(fleet, searched.finishedTasks);
  for (let line = 0; line < STUCK_LINES; line++) {
    await admin.request(
      "tasks/submit",
      line % 2 ? { action: ACTION, selector: `board=x${line}` } : { action: `x${line}`, selector: "" },
    );
  }
  const { id: host_id, deviceIds } = fleet.hosts.at(-1);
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
  for (const words of [["status"], ["inspect", host_id], ["tasks", "list"], ["hosts", "list"], ["devices", "list"]]) {
    const figure = await medianOf(Math.min(processRuns, 3), () => timed(() => command(muster, ...words)));
    bench.report(
      `\`muster ${words.filter((word) => word !== host_id).join(" ")}\` on that fleet, whole process`,
      figure,
    );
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
