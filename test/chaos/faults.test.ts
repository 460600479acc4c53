// CHAOS_SEED picks other tasks and another order of faults. The processes' timing is their own.
import test from "ava";
import { tally } from "../support/raw-client.ts";
import { breachesIn, kindOf } from "./checker.ts";
import { granted } from "./evidence.ts";
import { fleetForgeries, taskForgeries } from "./forgeries.ts";
import { eventually, history } from "./history.ts";
import { runLoneServer } from "./lone-server.ts";
import { startRig } from "./rig.ts";
import { countsOf, runChaos } from "./run.ts";
import { witnessesOn } from "./witnesses.ts";

const SEED = Number(process.env.CHAOS_SEED ?? 1);
const HOSTS = Number(process.env.CHAOS_HOSTS ?? 200);
const LONE_TASKS = 2000;
const KINDS_OF_FAULT = 19;
const SCENARIOS = 7;

const kindsIn = (evidence) => [...new Set(breachesIn(evidence).map(kindOf))];
let rig: Awaited<ReturnType<typeof startRig>>;
let run: Awaited<ReturnType<typeof runChaos>>;
test.after.always(() => rig?.stop());

function forged(evidence, forge) {
  const copy = { ...evidence, history: [...evidence.history], stored: { ...evidence.stored } };
  forge(copy);
  return kindsIn(copy);
}

test.serial("thousands of tasks on a lone server keep every promise, and each forged breach is noticed", async (t) => {
  const lone = await startRig(SEED, { servers: 1, devicesEach: 4 });
  t.teardown(() => lone.stop().then(() => history.splice(0)));
  const evidence = await runLoneServer(lone, LONE_TASKS);
  const { tasks } = evidence.stored;
  const endings = tally(tasks.flatMap(({ attempts }) => attempts).map(({ cause, outcome }) => cause ?? outcome));
  t.log(`seed ${SEED}: ${JSON.stringify(endings)}`);
  t.deepEqual(breachesIn(evidence), []);
  const submitted = new Set(granted(evidence.history, "tasks/submit").map(({ result }) => result.task_id));
  t.deepEqual([submitted.size, tasks.length], [LONE_TASKS, LONE_TASKS]);
  t.true(endings.succeeded > LONE_TASKS / 2, "Most tasks must have run.");
  // An agent that takes longer than a lease to restart reports late, so either cause will do.
  t.truthy(endings.interrupted ?? endings.lease_lost, "The faults must have hit running attempts.");
  for (const [kind, forge] of Object.entries(taskForgeries)) t.deepEqual(forged(evidence, forge), [kind]);
});

test.serial("hundreds of hosts on three servers keep every promise through every kind of fault", async (t) => {
  rig = await startRig(SEED);
  run = await runChaos(rig, { hosts: HOSTS, rounds: 1, longestMs: 3000 }, t.log);
  const counts = countsOf(run, rig);
  t.log(`seed ${SEED}: ${JSON.stringify(counts)}`);
  t.deepEqual({ stuck: run.stuck, breaches: breachesIn(run) }, { stuck: undefined, breaches: [] });
  t.is(Object.keys(counts.faults).length, KINDS_OF_FAULT);
  t.is(Object.keys(counts.scenarios).length, SCENARIOS);
  t.true(counts.agents >= HOSTS);
  t.true(counts.answers.token_used > 0, "Machines must have raced for a token.");
  t.true(counts.answers.revoked > 0, "Revoked hosts must have tried to come back.");
});

test.serial("the checker notices each breach that is forged into that run", (t) => {
  for (const [kind, forge] of Object.entries(fleetForgeries)) t.true(forged(run, forge).includes(kind), kind);
});

test.serial("the checker fails a fleet whose unique indexes are dropped", async (t) => {
  const { race } = witnessesOn(rig);
  const expected = [];
  for (const [index, kind] of [
    ["tokens_1", "one token, two hosts"],
    ["instance_id_1", "one instance, two ids"],
  ]) {
    await rig.db.collection("hosts").dropIndex(index);
    expected.push(kind);
    // The checker sees none of the new records: what the clients were told is enough.
    const told = () => kindsIn({ ...run, history }).filter((found) => found.startsWith("one "));
    await eventually(kind, () => race().then(() => told().includes(kind)));
    t.deepEqual(told(), expected);
  }
});
