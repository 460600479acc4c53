// CHAOS_SEED picks other tasks and another order of faults. The processes' timing is their own.
import { once } from "node:events";
import { readdirSync, readFileSync } from "node:fs";
import { connect, createServer } from "node:net";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import test from "ava";
import fc from "fast-check";
import { connect as connectController } from "../../client/index.ts";
import { formatJoinString, parseJoinString } from "../../schemas/join-string.ts";
import { readLedgers, writeLedgerConfig } from "../support/ledgers.ts";
import { spawnProgram, tempDir, until } from "../support/process.ts";
import { newToken, tally, times } from "../support/raw-client.ts";
import { sharedServer } from "../support/shared-server.ts";
import { fakeMachine } from "../support/sysfs.ts";
import { brokenPromises } from "./chaos-check.ts";

const SEED = Number(process.env.CHAOS_SEED ?? 1);
const TASKS = 2000;
const [PROCESSES, HOSTS_EACH, DEVICES_EACH] = [3, 4, 4];
const LEASE_MS = 3000;
const FAULTS = { drop: 8, killAgents: 6, killServer: 2, freezeAgents: 2 };
const HOSTS = fileURLToPath(new URL("chaos-hosts.ts", import.meta.url));

const server = await sharedServer(test);
const folder = tempDir();
const sample = (arbitrary, numRuns) => fc.sample(fc.noBias(arbitrary), { seed: SEED, numRuns });
const linesOf = (...path) =>
  readFileSync(join(folder, ...path), "utf8")
    .trim()
    .split("\n");
let records: Parameters<typeof brokenPromises>[0];

/** The hosts' way to the server, on which the test can cut connections. */
async function startNetwork(t) {
  const links = new Set();
  const listener = createServer({ noDelay: true }, (host) => {
    const upstream = connect({ host: "127.0.0.1", port: server.port, noDelay: true });
    const cut = () => links.delete(cut) && host.destroy() && upstream.destroy();
    links.add(cut);
    for (const socket of [host, upstream]) socket.on("error", cut).on("close", cut);
    host.pipe(upstream).pipe(host);
  }).listen(0, "127.0.0.1");
  await once(listener, "listening");
  t.teardown(() => listener.close());
  return { links, url: `mqtts://127.0.0.1:${listener.address().port}` };
}

async function startHosts(t, index, url) {
  const hosts = await times(HOSTS_EACH, async (each) => {
    const details = parseJoinString((await newToken(server)).join);
    return `host-${index}-${each}=${formatJoinString({ ...details, urls: [url] })}`;
  });
  const env = { ...fakeMachine().env, MUSTER_HARDWARE_ROOT: tempDir(), HOME: folder };
  const launch = () => spawnProgram(process.execPath, ["--import=tsx", HOSTS, folder, ...hosts], { env });
  let program = launch();
  t.teardown(() => program.stop("SIGKILL"));
  return {
    signal: (name) => program.child.kill(name),
    /** Throws if the process has ended by itself. */
    check() {
      if (program.child.exitCode !== null) throw new Error(`The agents ended:\n${program.output()}`);
    },
    async restart() {
      await program.stop("SIGKILL");
      program = launch();
    },
  };
}

test.serial(
  "thousands of tasks keep every promise while connections drop and the server and agents are killed",
  async (t) => {
    t.timeout(300_000);
    writeLedgerConfig(folder, DEVICES_EACH);
    const { links, url } = await startNetwork(t);
    const groups = await times(PROCESSES, (index) => startHosts(t, index, url));
    const reach = (goal, collection, filter) =>
      until(async () => {
        for (const group of groups) group.check();
        await sleep(50);
        return (await server.db.collection(collection).countDocuments(filter)) >= goal;
      }, `${goal} ${collection}`);
    await reach(PROCESSES * HOSTS_EACH * DEVICES_EACH, "devices", { "state.presence": "online" });
    const deviceIds = await server.db.collection("devices").distinct("_id");

    const rarely = (usual, rare, weight) => fc.oneof({ arbitrary: fc.constant(usual), weight }, rare);
    const plan = fc.record({
      target: fc.oneof(
        fc.record({ device_id: fc.constantFrom(...deviceIds) }),
        fc.record({ selector: fc.constantFrom("", "kind=k0", "kind=k1") }),
      ),
      params: fc.record({
        seconds: rarely(0, fc.integer({ min: 1, max: 5 }), 20),
        code: rarely(0, fc.constant(3), 10),
      }),
      priority: fc.nat(2),
      max_attempts: fc.constantFrom(1, 1, 3),
      cancelled: rarely(false, fc.constant(true), 30),
    });
    const plans = sample(plan, TASKS);
    const submitted = [];

    const controller = await connectController(server.profilePath);
    t.teardown(() => controller.close());
    const ask = (operation, fields) => controller.request(operation, fields, { retryMs: 120_000 });
    async function submit({ target, cancelled, ...terms }, key) {
      const { task_id } = await ask("tasks/submit", {
        action: "work",
        ...target,
        ...terms,
        lease_ms: LEASE_MS,
        idempotency_key: key,
      });
      submitted.push(task_id);
      if (cancelled) await sleep(300).then(() => ask("tasks/cancel", { task_id }));
    }

    const inflict = {
      drop(choice) {
        for (const [index, cut] of [...links].entries()) if ((index + choice) % 2 === 0) cut();
      },
      killAgents: (choice) => groups[choice % PROCESSES].restart(),
      killServer: () => server.stop("SIGKILL").then(() => server.start()),
      async freezeAgents(choice) {
        groups[choice % PROCESSES].signal("SIGSTOP");
        await sleep(LEASE_MS + 1000);
        groups[choice % PROCESSES].signal("SIGCONT");
      },
    };
    const kinds = Object.entries(FAULTS).flatMap(([kind, count]) => Array(count).fill(kind));
    const [faults] = sample(fc.shuffledSubarray(kinds, { minLength: kinds.length }), 1);
    const choices = sample(fc.nat(5), faults.length);

    // Each fault strikes once a new batch is under way, and while more is being submitted.
    const batch = Math.ceil(TASKS / faults.length);
    const ENDED = { ended_at: { $exists: true } };
    const submissions = [];
    for (const [round, fault] of faults.entries()) {
      const before = await server.db.collection("tasks").countDocuments(ENDED);
      const mine = plans.slice(round * batch, (round + 1) * batch);
      submissions.push(...mine.map((each, index) => sleep(index * 8).then(() => submit(each, `${round} ${index}`))));
      await reach(Math.min(before + batch * 0.75, (round + 0.5) * batch), "tasks", ENDED);
      await inflict[fault](choices[round]);
    }
    await Promise.all(submissions);
    await reach(TASKS, "tasks", ENDED);
    const stateDirs = readdirSync(folder).filter((name) => name.startsWith("host-"));
    await until(() => stateDirs.every((name) => readdirSync(join(folder, name, "attempts")).length === 0));

    records = {
      ledgers: readLedgers(folder),
      results: linesOf("acknowledged").map((line) => JSON.parse(line)),
      submitted,
      tasks: await server.db.collection("tasks").find().toArray(),
    };
    const attempts = records.tasks.flatMap((task) => task.attempts);
    const endings = tally(attempts.map(({ cause, outcome, late }) => `${cause ?? outcome}${late ? ", late" : ""}`));
    t.log({
      seed: SEED,
      faults: FAULTS,
      tasks: tally(records.tasks.map(({ state }) => state)),
      attempts: endings,
      acknowledged: records.results.length,
    });
    t.deepEqual(brokenPromises(records), []);
    t.deepEqual([new Set(submitted).size, records.tasks.length], [TASKS, TASKS]);
    t.true(endings.succeeded > TASKS / 2, "Most tasks must have run.");
    // An agent that takes longer than a lease to restart reports late, so either cause will do.
    t.true(
      attempts.some(({ cause }) => cause === "interrupted" || cause === "lease_lost"),
      "The faults must have hit running attempts.",
    );
  },
);

test.serial("the checker notices each kind of broken promise", (t) => {
  const {
    _id: id,
    attempts: [{ device_id }],
  } = records.tasks.find(
    ({ _id, state, attempts }) =>
      state === "succeeded" && attempts.length === 1 && records.results.some(({ task_id }) => task_id === _id),
  );
  const task = (copy) => copy.tasks.find(({ _id }) => _id === id);
  const ledger = (copy) => copy.ledgers[device_id];
  const forgeries = {
    "two attempts at once": (copy) => ledger(copy).splice(ledger(copy).indexOf(`end ${id} 1`), 0, "cleanup t_other 1"),
    "ran twice": (copy) => ledger(copy).splice(ledger(copy).indexOf(`end ${id} 1`), 0, `start ${id} 1`),
    "unrecorded attempt": (copy) => ledger(copy).push(`start ${id} 2`),
    "never ended": (copy) => Object.assign(task(copy), { state: "running" }),
    "false success": (copy) => ledger(copy).splice(ledger(copy).indexOf(`end ${id} 1`), 1),
    "result not stored": (copy) => Object.assign(task(copy).attempts[0], { outcome: "lost" }),
  };
  for (const [kind, forge] of Object.entries(forgeries)) {
    const copy = structuredClone(records);
    forge(copy);
    t.deepEqual([...new Set(brokenPromises(copy).map((line) => line.split(":")[0]))], [kind]);
  }
});
