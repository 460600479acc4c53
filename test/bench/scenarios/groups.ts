import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { until } from "../../support/process.ts";
import type { Scenario } from "../harness/bench.ts";
import { medianOf, timed } from "../harness/meter.ts";
import { whole } from "../harness/table.ts";
import { sharedLargeFleet } from "../load/large-fleet.ts";
import { DEVICES_PER_HOST } from "../sizes.ts";

const ROLES = 8;
const HEARTBEAT_EVERY_MS = 5;

/** A reservation of several devices on the large fleet, and what a host notices of it. */
export const groups: Scenario = async (bench) => {
  const { muster, hosts } = await sharedLargeFleet(bench);
  const roles = Object.fromEntries(
    Array.from({ length: ROLES }, (_, role) => [`r${role}`, { selector: `board=b${role}` }]),
  );
  const heartbeats: number[] = [];
  let measuring = true;
  const beating = (async () => {
    for (; measuring; await sleep(HEARTBEAT_EVERY_MS)) heartbeats.push(await timed(() => hosts[0].heartbeat()));
  })();
  async function match(): Promise<number> {
    const began = new Date();
    const { task_id } = await muster.admin.request("reservations/create", {
      roles,
      for_ms: 60_000,
      require_match: true,
    });
    const locked = { _id: task_id, held_devices: { $exists: true } };
    const { held_devices, history } = await until(() => muster.db.collection("tasks").findOne(locked));
    assert.equal(new Set(held_devices).size, ROLES);
    await muster.admin.request("reservations/release", { task_id });
    return Date.parse(history[1].at) - +began;
  }
  const first = await muster.phase("groups", () => medianOf(1, match));
  const later = await medianOf(bench.sizes.processRuns, match);
  measuring = false;
  await beating;
  const fleet = whole(hosts.length * DEVICES_PER_HOST);
  bench.report(`Choosing devices for ${ROLES} roles among ${fleet}, from the request`, first, { atMost: 50 });
  bench.report("The same again at once", later);
  bench.report("The slowest heartbeat meanwhile", { value: Math.max(...heartbeats), unit: "ms" }, { atMost: 50 });
};
