// With `npm start` running in another terminal: node --test examples/hardware-test/board.test.js
import assert from "node:assert/strict";
import test from "node:test";
import { connect } from "muster";

test("the board boots after a power cycle, and answers", async (t) => {
  const muster = await connect();
  const board = await muster.reserve({ selector: "board=simulated" });
  t.after(() => board.release().finally(() => muster.close()));

  const serial = await board.console();
  assert.equal((await board.run({ action: "power-cycle" })).state, "succeeded");
  await serial.expect("boot: ok");
  serial.write("ping 42\r\n");
  assert.equal((await serial.expect(/ping (\d+)\n/))[1], "42");
});
