import test from "ava";
import { isFinal } from "../../../schemas/entities/work-constants.ts";
import { startMongoRelay } from "../../support/mongo-relay.ts";
import { until } from "../../support/process.ts";
import * as raw from "../../support/raw-client.ts";
import { fileWith, newLab, sh } from "../../support/real-host.ts";
import { startReplicaSet } from "../../support/replica-set.ts";
import { startServer } from "../../support/server.ts";
import {
  anotherDatabase,
  databaseAt,
  muster,
  newFile,
  newFolder,
  resultsOf,
  serve,
  succeeds,
} from "../../support/stored.ts";

const BOARDS = ["a", "b", "c"].map((name) => ({ name, driver: "simulated" }));
const WORK = {
  name: "work",
  files: { image: {} },
  run: [
    ...sh('echo $MUSTER_TASK_ID >> ~/ran; cat "$0"; echo $MUSTER_TASK_ID | tee "$MUSTER_OUT_DIR/id"'),
    "{files.image}",
  ],
};

/** Repeats each step until it is stopped. `lap` resolves once each has been through a whole new round. */
function churn(steps) {
  const rounds = steps.map(() => 0);
  let going = true;
  const ended = Promise.all(
    steps.map(async (step, index) => {
      for (; going; rounds[index]++) await step();
    }),
  );
  return {
    lap() {
      const before = [...rounds];
      return Promise.race([ended, until(() => rounds.every((count, index) => count > before[index] + 1))]);
    },
    stop() {
      going = false;
      return ended;
    },
  };
}

test("a backup that is read while hosts join and tasks run restores to a coherent fleet", async (t) => {
  const mongo = await startReplicaSet();
  const [old, relay] = await Promise.all([startServer({ mongoUri: mongo.uri }), startMongoRelay(mongo.uri)]);
  t.teardown(() => old.dispose().then(relay.close).then(mongo.stop));
  const lab = await newLab(t, old, { config: { devices: BOARDS, actions: [WORK] } });
  const boards = (await lab.devices()).map(({ device_id }) => device_id).sort();
  const [hosts, spares, tasks] = [[], [], []];
  const submit = async () => {
    const input = `${raw.random()}\n`;
    const files = { image: await old.admin.upload(fileWith(input)) };
    const { task_id } = await old.admin.request("tasks/submit", { action: "work", selector: "", files });
    return tasks[tasks.push({ task_id, input }) - 1];
  };
  async function enroll() {
    // Each token lies unspent for a while, so that the backup meets some on either side of their spending.
    while (spares.length < 3) spares.push((await raw.newToken(old)).token);
    const host = await raw.hostWithDevice(old, { token: spares.shift() });
    await host.link.end();
    hosts.push(host);
  }
  async function work() {
    const task = await submit();
    task.state = (await lab.ended(task)).state;
  }
  // The backup is sure to meet this one unfinished. With more workers than boards, it mostly meets others too.
  await old.admin.request("tasks/submit", { action: "work", selector: "kind=none" });
  const fleet = churn([enroll, enroll, work, work, work, work, work]);
  await fleet.lap();

  // Every collection is read at another moment, with new hosts, devices, tasks, logs and files in between.
  const acknowledged = { hosts: [...hosts], tasks: structuredClone(tasks) };
  const delayed = [];
  const unchanging = ["meta", "ca_rotations", "file_usage", "keys", "audit"];
  relay.delayReads((name) => !unchanging.includes(name) && delayed.push(name) && fleet.lap());
  const file = newFile();
  await succeeds(muster("backup", file, { dataDir: old.dataDir, uri: `${relay.uri}?directConnection=true` }));
  await fleet.lap();
  await fleet.stop();
  t.deepEqual(delayed, ["tasks", "logs", "files", "file_pages", "file_pieces", "devices", "hosts", "tokens"]);
  await old.stop("SIGKILL");

  const place = { dataDir: newFolder(), uri: anotherDatabase(mongo.uri) };
  await succeeds(muster("restore", file, place));
  const { admin } = await serve(t, place, { port: old.port });
  const db = databaseAt(t, place.uri);
  const hostIds = await db.collection("hosts").distinct("_id", { state: { $exists: true } });
  t.deepEqual(await db.collection("devices").distinct("_id", { host_id: { $nin: hostIds } }), []);

  const kept = hosts.filter(({ host_id }) => hostIds.includes(host_id));
  t.true(acknowledged.hosts.length < kept.length && kept.length < hosts.length);
  for (const host of acknowledged.hosts) t.true(kept.includes(host));
  await Promise.all(
    kept.map(async (host) => {
      const link = await raw.asHost(old, host);
      const { device_id } = await link.call("devices/enroll", raw.board("usb-1"));
      await link.call("heartbeat", raw.ready(device_id)).finally(link.end);
      if (acknowledged.hosts.includes(host)) t.is(device_id, host.device_id);
    }),
  );
  const tokens = [...hosts.map(({ token }) => token), ...spares];
  const replies = await Promise.all(tokens.map((token) => raw.join(old, "enroll", { ...raw.newIdentity(), token })));
  t.deepEqual([...new Set(replies.map(raw.codeOf))].sort(), ["invalid_token", "token_used"]);

  const stored = new Map((await db.collection("tasks").find().toArray()).map((task) => [task._id, task.state]));
  t.deepEqual([...new Set(stored.values())].sort(), ["cancelled", "succeeded"]);
  for (const { task_id, state } of acknowledged.tasks) {
    t.true(state ? stored.get(task_id) === state : isFinal(stored.get(task_id)));
  }
  for (const { task_id, input } of tasks.filter(({ task_id }) => stored.get(task_id) === "succeeded")) {
    // The backup may have met a later task while its host was still sending its files.
    const { attempts } = await admin.request("tasks/get", { task_id });
    if (attempts[0].upload_error && !acknowledged.tasks.some((task) => task.task_id === task_id && task.state))
      continue;
    const id = `${task_id}\n`;
    t.deepEqual(await resultsOf(admin, task_id), { log: input + id, files: { id: btoa(id) } });
  }

  // The agent, which ran throughout, works for the new server on the same boards, and has run nothing twice.
  const files = { image: await admin.upload(fileWith("")) };
  const last = await Promise.all(boards.map((device_id) => admin.run({ action: "work", device_id, files })));
  for (const task of last) t.like(task, { state: "succeeded", attempts: [{ host_id: lab.hostId }] });
  const ran = lab.read("ran").trim().split("\n");
  t.deepEqual(ran.sort(), [...tasks, ...last].map(({ task_id }) => task_id).sort());
});
