import { setMaxListeners } from "node:events";
import { syncBuiltinESMExports } from "node:module";
import { mock } from "node:test";
import test from "ava";
import { FailoverMonitor } from "../../../client/transport/failover-monitor.ts";

const STEP_MS = 100;
// Unlike the real sleep, the simulated one leaves its listener on the signal.
setMaxListeners(0);

/** A failover monitor on a simulated clock, whose server has trouble when it is told to, and which finds no other. */
function watched(t) {
  let now = 0;
  mock.timers.enable({ apis: ["setTimeout"] });
  mock.method(performance, "now", () => now);
  syncBuiltinESMExports();
  t.teardown(() => {
    mock.reset();
    syncBuiltinESMExports();
  });
  const searches = [];
  const connection = { open: true, closed: new Promise(() => {}), request: async () => {}, failure: undefined };
  const servers = {
    several: true,
    besides() {
      searches.push(now);
      return [];
    },
  };
  const monitor = new FailoverMonitor(connection, servers);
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
  return { monitor, searches, pass, flap };
}

test.serial("searches grow rare, though an overloaded server answers between its silences", async (t) => {
  const { searches, flap } = watched(t);
  await flap(600_000);
  const gaps = searches.slice(1).map((at, index) => at - searches[index]);
  t.true(gaps.length > 6);
  for (const [round, gap] of gaps.entries()) t.true(gap >= Math.min(30_000, 1000 * 2 ** round), `${gaps}`);
});

test.serial("a request does not wait for a search that is not yet due", async (t) => {
  const { monitor, searches, pass, flap } = watched(t);
  while (searches.length < 6) await flap(1);
  await pass(STEP_MS, "silent");
  t.is(await Promise.race([monitor.firstProbe.then(() => "over"), new Promise(setImmediate)]), "over");
  t.is(searches.length, 6);
});

test.serial("after a quiet period, new trouble starts a search at once, and another soon", async (t) => {
  const { searches, pass } = watched(t);
  await pass(300_000, "silent");
  await pass(100_000);
  searches.length = 0;
  await pass(1000 + STEP_MS, "silent");
  t.is(searches.length, 1);
  await pass(3000 + STEP_MS, "silent");
  t.true(searches.length > 1);
});
