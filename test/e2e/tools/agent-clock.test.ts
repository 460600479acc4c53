import test from "ava";
import { fleetOf, newMachine } from "../../support/agent.ts";
import { FAKE_TIME } from "../../support/faketime.ts";
import { startServer } from "../../support/server.ts";

const AT_1970 = { ...FAKE_TIME, FAKETIME: "@1970-01-01 00:00:10" };

test("a clock at 1970 does not stop an agent from joining or returning, and doctor points it out", async (t) => {
  const server = await startServer();
  t.teardown(() => server.dispose());
  const machine = newMachine(t, AT_1970);
  const hostId = await machine.visit("--join", (await fleetOf(server).newToken()).join);
  t.is(await machine.visit(), hostId);

  const { stdout } = await machine.run("doctor");
  t.regex(stdout, /FAIL +clock +It reads 1970-01-01/);
  t.regex(stdout, /ok +server/);
});
