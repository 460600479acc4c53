import { execFileSync } from "node:child_process";
import test from "ava";
import { fleetOf, newMachine } from "../support/agent.ts";
import { startServer } from "../support/server.ts";

// Needs Debian's libfaketime. The variant for threaded programs is the one that suits Node.
const library = execFileSync("dpkg", ["--listfiles", "libfaketime"], { encoding: "utf8" })
  .split("\n")
  .find((path) => path.endsWith("/libfaketimeMT.so.1")) as string;
const AT_1970 = { LD_PRELOAD: library, FAKETIME: "@1970-01-01 00:00:10", FAKETIME_DONT_FAKE_MONOTONIC: "1", TZ: "UTC" };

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
