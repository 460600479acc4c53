import { setMaxListeners } from "node:events";
import { syncBuiltinESMExports } from "node:module";
import { mock } from "node:test";
import test from "ava";
import { FailoverMonitor } from "../../../client/transport/failover-monitor.ts";

const STEP_MS = 100;
// Unlike the real sleep, the simulated one leaves its listener on the signal.
setMaxListeners(0);

/** A lookout on a simulated clock, whose server has trouble when it is told to, and which finds no other. */
function watched(t) {
  let now = 0;
  mock.timers.enable({ apis: ["setTimeout"] });
  mock.method(performance, "now", () => now);
  syncBuiltinESMExports();
  t.teardown(() => {
    mock.reset();
    syncBuiltinESMExports();
  });
  const looks = [];
  const connection = { open: true, closed: new Promise(() => {}), request: async () => {}, failure: undefined };
  const servers = {
    several: true,
    besides() {
      looks.push(now);
      return [];
    },
  };
  const lookout = new FailoverMonitor(connection, servers, "");
  async function pass(ms, trouble?) {
    connection.failure = trouble;
    for (const end = now + ms; now < end; ) {
      if (trouble) connection.onFailure();
      now += STEP_MS;
      mock.timers.tick(STEP_MS);
      await new Promise(setImmediate);
    }
  }
  async function flap(ms) {
    for (const end = now + ms; now < end; await pass(4000)) await pass(1500, "silent");
  }
  return { lookout, looks, pass, flap };
}

test.serial("looks grow rare, though an overloaded server answers between its silences", async (t) => {
  const { looks, flap } = watched(t);
  await flap(600_000);
  const gaps = looks.slice(1).map((at, index) => at - looks[index]);
  t.true(gaps.length > 6);
  for (const [round, gap] of gaps.entries()) t.true(gap >= Math.min(30_000, 1000 * 2 ** round), `${gaps}`);
});

test.serial("a request does not wait for a look that is not yet due", async (t) => {
  const { lookout, looks, pass, flap } = watched(t);
  while (looks.length < 6) await flap(1);
  await pass(STEP_MS, "silent");
  t.is(await Promise.race([lookout.firstProbe.then(() => "over"), new Promise(setImmediate)]), "over");
  t.is(looks.length, 6);
});

test.serial("after a calm, new trouble is looked into at once, and again soon", async (t) => {
  const { looks, pass } = watched(t);
  await pass(300_000, "silent");
  await pass(100_000);
  looks.length = 0;
  await pass(1000 + STEP_MS, "silent");
  t.is(looks.length, 1);
  await pass(3000 + STEP_MS, "silent");
  t.true(looks.length > 1);
});
