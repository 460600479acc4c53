// CHAOS_SEED picks other tasks and another order of faults. The processes' timing is their own.
import test from "ava";
import { tally } from "../support/raw-client.ts";
import { kindOf, violationsIn } from "./checker.ts";
import { directClientsOn } from "./direct-clients.ts";
import { granted } from "./evidence.ts";
import { eventually, history } from "./history.ts";
import { fleetMutations, taskMutations } from "./mutations.ts";
import { countsOf, runChaos } from "./run.ts";
import { runSingleServer } from "./single-server.ts";
import { startTestbed } from "./testbed.ts";

const SEED = Number(process.env.CHAOS_SEED ?? 1);
const HOSTS = Number(process.env.CHAOS_HOSTS ?? 200);
const SINGLE_SERVER_TASKS = 10 * HOSTS;
const KINDS_OF_FAULT = 23;
const SCENARIOS = 9;

const kindsIn = (evidence) => [...new Set(violationsIn(evidence).map(kindOf))];
let testbed: Awaited<ReturnType<typeof startTestbed>>;
let run: Awaited<ReturnType<typeof runChaos>>;
test.after.always(() => testbed?.stop());

function violationsAfter(evidence, mutate) {
  const copy = { ...evidence, history: [...evidence.history], stored: { ...evidence.stored } };
  mutate(copy);
  return kindsIn(copy);
}

test.serial("tasks on a single server keep every guarantee, and each injected violation is noticed", async (t) => {
  const single = await startTestbed(SEED, { servers: 1, devicesEach: 4 });
  t.teardown(() => single.stop().then(() => history.splice(0)));
  const evidence = await runSingleServer(single, SINGLE_SERVER_TASKS);
  const { tasks } = evidence.stored;
  const endings = tally(tasks.flatMap(({ attempts }) => attempts).map(({ cause, outcome }) => cause ?? outcome));
  t.log(`seed ${SEED}: ${JSON.stringify(endings)}`);
  t.deepEqual(violationsIn(evidence), []);
  const submitted = new Set(granted(evidence.history, "tasks/submit").map(({ result }) => result.task_id));
  t.deepEqual([submitted.size, tasks.length], [SINGLE_SERVER_TASKS, SINGLE_SERVER_TASKS]);
  t.true(endings.succeeded > SINGLE_SERVER_TASKS / 2, "Most tasks must have run.");
  // An agent that takes longer than a lease to restart reports late, so either cause will do.
  t.truthy(endings.interrupted ?? endings.lease_lost, "The faults must have hit running attempts.");
  for (const [kind, mutate] of Object.entries(taskMutations)) t.deepEqual(violationsAfter(evidence, mutate), [kind]);
});

test.serial("a fleet on three servers keeps every guarantee through every kind of fault", async (t) => {
  testbed = await startTestbed(SEED);
  run = await runChaos(testbed, { hosts: HOSTS, rounds: 1, longestMs: 3000 }, t.log);
  const counts = countsOf(run, testbed);
  t.log(`seed ${SEED}: ${JSON.stringify(counts)}`);
  t.deepEqual({ stuck: run.stuck, violations: violationsIn(run) }, { stuck: undefined, violations: [] });
  t.is(Object.keys(counts.faults).length, KINDS_OF_FAULT);
  t.is(Object.keys(counts.scenarios).length, SCENARIOS);
  t.true(counts.agents >= HOSTS);
  t.true(counts.answers.token_used > 0, "Machines must have raced for a token.");
  t.true(counts.answers.revoked > 0, "Revoked hosts must have tried to come back.");
});

test.serial("the checker notices each violation that is injected into that run", (t) => {
  for (const [kind, mutate] of Object.entries(fleetMutations))
    t.true(violationsAfter(run, mutate).includes(kind), kind);
});

test.serial("the checker fails a fleet whose unique indexes are dropped", async (t) => {
  const { race } = directClientsOn(testbed);
  const expected = [];
  for (const [index, kind] of [
    ["tokens_1", "one token, two hosts"],
    ["instance_id_1", "one instance, two ids"],
  ]) {
    // The members' links pass through this process, so the checker's long computations can cause an election.
    const hosts = testbed.db.collection("hosts");
    await eventually(
      `${index} is dropped`,
      async () => !(await hosts.indexExists(index)) || !(await hosts.dropIndex(index)),
    );
    expected.push(kind);
    // The checker sees none of the new records: what the clients were told is enough.
    const told = () => kindsIn({ ...run, history }).filter((found) => found.startsWith("one "));
    await eventually(kind, () => race().then(() => told().includes(kind)));
    t.deepEqual(told(), expected);
  }
});
