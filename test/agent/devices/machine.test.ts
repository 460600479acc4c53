import test from "ava";
import { createActor, SimulatedClock } from "xstate";
import { deviceMachine, statusOf } from "../../../agent/devices/machine.ts";

function newDevice() {
  const clock = new SimulatedClock();
  const actor = createActor(deviceMachine, { clock }).start();
  let address = 0;
  const device = {
    actor,
    wait: (ms) => clock.increment(ms),
    status: () => statusOf(actor.getSnapshot()).status,
    plug: (fault?) => actor.send({ type: "seen", enumeration: `${++address}`, fault }),
    replug() {
      actor.send({ type: "gone" });
      device.plug();
    },
  };
  device.plug();
  return device;
}

test("a device that keeps dropping off stays offline until it has held still", (t) => {
  const device = newDevice();
  device.replug();
  t.is(device.status(), "ready");
  for (let flap = 0; flap < 50; flap++) {
    if (flap % 2) device.plug();
    else device.replug();
    device.wait(900);
    t.is(device.status(), "absent");
  }
  device.wait(100);
  t.is(device.status(), "ready");
});

test("a slow flap is silenced too, and a quiet minute forgives it", (t) => {
  const device = newDevice();
  let returns = 0;
  for (let flap = 0; flap < 100; flap++) {
    device.replug();
    device.wait(3000);
    if (device.status() === "ready") returns++;
  }
  t.is(returns, 7);
  device.wait(7000);
  t.is(device.status(), "ready");
  device.wait(60_000);
  device.replug();
  t.is(device.status(), "ready");
});

test("resets during work do not count as a loose cable", (t) => {
  const device = newDevice();
  device.actor.send({ type: "acquire" });
  for (let reset = 0; reset < 20; reset++) {
    device.replug();
    device.wait(1500);
    t.is(device.status(), "busy");
  }
  device.replug();
  device.actor.send({ type: "release", rebooting: false });
  t.is(device.status(), "ready");
});

test("a board left in mid-reboot keeps its socket for five seconds", (t) => {
  const { actor, wait } = newDevice();
  actor.send({ type: "acquire" });
  actor.send({ type: "release", rebooting: true });
  wait(4999);
  t.is(actor.getSnapshot().value.use, "rebooting");
  wait(1);
  t.is(actor.getSnapshot().value.use, "free");
});
