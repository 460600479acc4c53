import test from "ava";
import { deviceLifecycle, deviceMachine } from "../../../control-plane/model/device-machine.ts";
import { hostLifecycle, hostMachine } from "../../../control-plane/model/host-machine.ts";

const CAUSE = { cause: "a test", by: "server" };

/** Every step that any sequence of events can reach, taken as the server takes them. */
function allSteps(lifecycle, machine) {
  const states = new Map([["start", lifecycle.begin("enroll", CAUSE).state]]);
  const steps = [];
  for (const from of states.values()) {
    for (const type of machine.events) {
      const step = lifecycle.step(from, { type }, CAUSE);
      if (!step) continue;
      steps.push({ from, type, to: step.state, history: step.history });
      states.set(`${step.state.admission} ${step.state.presence}`, step.state);
    }
  }
  return steps;
}

function moves(steps, region) {
  const moving = steps.filter(({ from, to }) => from[region] !== to[region]);
  return [...new Set(moving.map(({ from, to }) => `${from[region]} > ${to[region]}`))].sort();
}

const hostSteps = allSteps(hostLifecycle, hostMachine);
const deviceSteps = allSteps(deviceLifecycle, deviceMachine);

test("a host's admission moves only as designed", (t) => {
  t.deepEqual(moves(hostSteps, "admission"), [
    "active > draining",
    "active > revoked",
    "draining > active",
    "draining > revoked",
    "pending > active",
    "pending > revoked",
  ]);
});

test("on every path, a revoked host is offline and no event moves it again", (t) => {
  const revocations = hostSteps.filter(({ to }) => to.admission === "revoked");
  t.deepEqual([...new Set(revocations.map(({ from }) => from.presence))].sort(), ["offline", "online"]);
  t.true(revocations.every(({ to }) => to.presence === "offline"));
  t.deepEqual(
    hostSteps.filter(({ from }) => from.admission === "revoked"),
    [],
  );
});

test("a device's admission moves only as designed, and never with its presence", (t) => {
  t.deepEqual(moves(deviceSteps, "admission"), [
    "enrolled > quarantined",
    "enrolled > retired",
    "quarantined > enrolled",
    "quarantined > retired",
    "retired > enrolled",
  ]);
  t.true(deviceSteps.every(({ from, to }) => from.admission === to.admission || from.presence === to.presence));
});

test("each step records every region that it moves, with its cause", (t) => {
  for (const { from, type, to, history } of [...hostSteps, ...deviceSteps]) {
    const moved = ["admission", "presence"].filter((region) => from[region] !== to[region]);
    t.deepEqual(
      history.map(({ at: _, ...entry }) => entry),
      moved.map((region) => ({ event: type, from: from[region], to: to[region], ...CAUSE })),
    );
  }
});
