import test from "ava";
import { fleetOf } from "../../support/agent.ts";
import { until } from "../../support/process.ts";
import { EXEC, newLab } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);
const fleet = fleetOf(server);
const problemsOf = async (lab) => (await fleet.host(lab.hostId)).problems;

test("tasks that fail for want of a program flag the host until one runs, and never quarantine the board", async (t) => {
  const lab = await newLab(t, server, { config: { actions: [EXEC, { name: "flash", run: ["no-such-hunter2"] }] } });
  for (const _ of [1, 2, 3]) t.regex((await lab.run("flash")).message, /cannot find the program no-such-hunter2/);
  const [problem] = await until(async () => (await problemsOf(lab)).length > 0 && problemsOf(lab));
  t.like(problem, { kind: "task", blocks_work: false });
  t.notRegex(problem.message, /hunter2/);
  t.is((await lab.sh("true")).state, "succeeded");
  t.is((await lab.device()).state, "enrolled");
  await until(async () => (await problemsOf(lab)).length === 0);
});

test("a health check that the host cannot start flags the host, and not the board", async (t) => {
  const lab = await newLab(t, server, { config: { hooks: [{ health: ["no-such-program"] }] } });
  await until(async () => (await problemsOf(lab)).some(({ kind }) => kind === "health"));
  t.is((await lab.sh("true")).state, "succeeded");
  t.is((await lab.device()).state, "enrolled");
});
