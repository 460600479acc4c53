import { setImmediate as settle } from "node:timers/promises";
import test from "ava";
import { createActor, SimulatedClock } from "xstate";
import { connectionMachine } from "../../../agent/connection/machine.ts";
import { ConnectionRefused, MusterError } from "../../../schemas/errors.ts";

/** Runs the machine on a simulated clock. Each attempt to connect meets the next failure, and then all succeed. */
async function simulate(failures: Error[]) {
  const clock = new SimulatedClock();
  const seen = { attempts: 0, serving: 0, report: undefined };
  const input = {
    needsJoin: () => false,
    join: async () => {},
    async connect() {
      const failure = failures[seen.attempts++];
      if (failure) throw failure;
      return {};
    },
    serve(_link, report) {
      seen.serving++;
      seen.report = report;
      return () => seen.serving--;
    },
    reportFailure() {},
    backoffMs: (count) => 100 * 2 ** count,
  };
  const actor = createActor(connectionMachine, { input, clock }).start();
  await settle();
  async function timeToNextAttempt() {
    const [attempts, start] = [seen.attempts, clock.now()];
    while (seen.attempts === attempts && clock.now() - start < 60_000) clock.increment(10);
    await settle();
    return clock.now() - start;
  }
  return { actor, seen, timeToNextAttempt };
}

const down = new MusterError("unavailable", "Down.");

test("waits grow until the host has been online, not merely connected", async (t) => {
  const { seen, timeToNextAttempt } = await simulate([down, new ConnectionRefused("duplicate")]);
  t.is(await timeToNextAttempt(), 100);
  t.is(await timeToNextAttempt(), 200);
  seen.report({ type: "lost", error: down });
  t.is(seen.serving, 0);
  t.is(await timeToNextAttempt(), 400);
  seen.report({ type: "synced" });
  seen.report({ type: "lost", error: down });
  t.is(await timeToNextAttempt(), 100);
});

test("a wait that the server asks for is kept, with the backoff on top", async (t) => {
  const { timeToNextAttempt } = await simulate([new MusterError("rate_limited", "Later.", 5000)]);
  t.is(await timeToNextAttempt(), 5100);
});

test("an unknown credential is retried, and a revocation ends the machine", async (t) => {
  const revoked = new ConnectionRefused("revoked");
  const { actor, timeToNextAttempt } = await simulate([new ConnectionRefused("bad_credential"), revoked]);
  await timeToNextAttempt();
  t.is(actor.getSnapshot().output?.error, revoked);
});
