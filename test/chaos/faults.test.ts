// CHAOS_SEED picks other tasks and another order of faults. The processes' timing is their own.
import test from "ava";
import { breachesIn } from "./checker.ts";
import { forgeries } from "./forgeries.ts";
import { eventually, history } from "./history.ts";
import { startRig } from "./rig.ts";
import { countsOf, runChaos } from "./run.ts";
import { witnessesOn } from "./witnesses.ts";

const SEED = Number(process.env.CHAOS_SEED ?? 1);
const HOSTS = 200;
const KINDS_OF_FAULT = 17;

const rig = await startRig(SEED);
test.after.always(() => rig.stop());
const kindsIn = (evidence) => [...new Set(breachesIn(evidence).map((breach) => breach.split(":")[0]))];
let run: Awaited<ReturnType<typeof runChaos>>;

test.serial("hundreds of hosts on three servers keep every promise through every kind of fault", async (t) => {
  run = await runChaos(rig, { hosts: HOSTS, rounds: 1, longestMs: 3000 }, t.log);
  const counts = countsOf(run, rig);
  t.log(`seed ${SEED}: ${JSON.stringify(counts)}`);
  t.deepEqual({ stuck: run.stuck, breaches: breachesIn(run) }, { stuck: undefined, breaches: [] });
  t.is(Object.keys(counts.faults).length, KINDS_OF_FAULT);
  t.true(counts.agents >= HOSTS);
  t.true(counts.answers.token_used > 0, "Machines must have raced for a token.");
  t.true(counts.answers.revoked > 0, "Revoked hosts must have tried to come back.");
});

test.serial("the checker notices each breach that is forged into that run", (t) => {
  for (const [kind, forge] of Object.entries(forgeries)) {
    const copy = { ...run, history: [...run.history], stored: { ...run.stored } };
    forge(copy);
    t.true(kindsIn(copy).includes(kind), kind);
  }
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
