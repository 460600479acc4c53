// A run with one server on a standalone MongoDB. It has no change stream.
import { readdirSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { connect } from "../../client/index.ts";
import { evidenceOf } from "./evidence.ts";
import { eventually, history } from "./history.ts";
import { seededRandom } from "./seeded-random.ts";

const HOSTS = 12;
const LEASE_MS = 3000;
const FAULTS = { "links cut": 8, "agents killed": 6, "server killed": 2, "agents frozen": 2 };

/** Keeps few devices busy with many tasks. Each fault strikes once a batch is under way, while more is submitted. */
export async function runSingleServer(testbed, taskCount: number) {
  const { seed, nodes, groups, db, devicesEach } = testbed;
  const [node] = nodes;
  const rng = seededRandom(seed, "single server");
  const controller = await connect({ ...testbed.profile, urls: [node.server.url] });
  const ask = (operation, fields) => controller.request(operation, fields, { retryMs: 120_000 });
  const count = (collection, filter) => db.collection(collection).countDocuments(filter);
  const reach = (goal, collection, filter) =>
    eventually(`there are ${goal} ${collection}`, async () => (await count(collection, filter)) >= goal);

  const { items } = await ask("tokens/create-many", { count: HOSTS });
  for (const [index, token] of items.entries()) groups[index % groups.length].add(`host-${index}`, token.join);
  await reach(HOSTS * devicesEach, "devices", { "state.presence": "online" });
  const deviceIds = await db.collection("devices").distinct("_id");

  const plans = Array.from({ length: taskCount }, (_, index) => ({
    action: "plain",
    ...(rng.below(2) ? { device_id: rng.pick(deviceIds) } : { selector: rng.pick(["", "kind=k0", "kind=k1"]) }),
    params: { seconds: rng.below(20) === 0 ? 1 + rng.below(5) : 0, code: rng.below(10) === 0 ? 3 : 0 },
    priority: rng.below(3),
    max_attempts: rng.pick([1, 1, 3]),
    lease_ms: LEASE_MS,
    idempotency_key: `${index}`,
    cancelled: rng.below(30) === 0,
  }));
  async function submit({ cancelled, ...terms }) {
    const { task_id } = await ask("tasks/submit", terms);
    if (cancelled) await sleep(300).then(() => ask("tasks/cancel", { task_id }));
  }

  const inflict = {
    "links cut": () => node.front.cutSome(),
    "agents killed": (group) => group.kill().then(group.start),
    "server killed": () => node.kill().then(node.start),
    async "agents frozen"(group) {
      group.signal("SIGSTOP");
      await sleep(LEASE_MS + 1000);
      group.signal("SIGCONT");
    },
  };
  const faults = rng.shuffled(Object.entries(FAULTS).flatMap(([kind, times]) => Array(times).fill(kind)));
  const batch = Math.ceil(taskCount / faults.length);
  const ENDED = { ended_at: { $exists: true } };
  const submissions = [];
  for (const [round, fault] of faults.entries()) {
    const before = await count("tasks", ENDED);
    const mine = plans.slice(round * batch, (round + 1) * batch);
    submissions.push(...mine.map((plan, index) => sleep(index * 8).then(() => submit(plan))));
    await reach(Math.min(before + batch * 0.75, (round + 0.5) * batch), "tasks", ENDED);
    await inflict[fault](rng.pick(groups));
  }
  await Promise.all(submissions);
  await reach(taskCount, "tasks", ENDED);
  await eventually("no agent has an attempt left on its disk", () =>
    items.every(
      (_, index) =>
        readdirSync(join(groups[index % groups.length].disk.path, `host-${index}`, "attempts")).length === 0,
    ),
  );
  await controller.close();
  return evidenceOf(testbed, history);
}
