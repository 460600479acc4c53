import { rmSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { until } from "../../support/process.ts";
import { awaiting, EXEC, newLab, sh } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";
import { fakeMachine, hardware } from "../../support/sysfs.ts";

const server = await sharedServer(test);
const health = sh("echo check >> ~/checks; if [ -e ~/sick ]; then echo no pulse; exit 1; fi");
const inState = (lab, state) => until(async () => (await lab.device()).state === state);

test("an idle device is quarantined when its check fails, and released when it passes", async (t) => {
  const lab = await newLab(t, server, { config: { hooks: [{ health, health_interval: "100ms" }] } });
  lab.touch("sick");
  await inState(lab, "quarantined");
  t.regex((await lab.device()).quarantine.reason, /health hook failed.*no pulse/);
  const waiting = await lab.start("true");
  rmSync(join(lab.home, "sick"));
  t.is((await lab.ended(waiting)).state, "succeeded");
});

test("a board that an action breaks is quarantined before the next task, until a recovery action mends it", async (t) => {
  const actions = [EXEC, { name: "mend", run: sh("rm ~/sick"), recovery: true }];
  const lab = await newLab(t, server, { config: { actions, hooks: [{ health, before: sh("[ ! -e ~/sick ]") }] } });
  const [breaking, next] = [await lab.start("touch ~/sick"), await lab.start("true")];
  const broke = await lab.ended(breaking);
  t.is(broke.state, "succeeded");
  t.regex(broke.remarks, /quarantined.*no pulse/);
  t.like(await lab.get(next), { state: "queued", waiting: { reason: "quarantined" } });
  t.is((await lab.run("mend")).state, "succeeded");
  t.is((await lab.ended(next)).state, "succeeded");
});

test("an offer that arrives during a check is taken up at once, and runs only after it", async (t) => {
  const slow = sh(`echo begin >> ~/order; ${awaiting("go")}; echo end >> ~/order`);
  const lab = await newLab(t, server, { config: { hooks: [{ health: slow }] } });
  await until(() => lab.read("order"));
  const task = await lab.start("echo act >> ~/order");
  await until(async () => (await lab.get(task)).state === "running");
  lab.touch("go");
  t.like(await lab.ended(task), { state: "succeeded", attempt: 1 });
  t.is(lab.read("order"), "begin\nend\nact\nbegin\nend\n");
});

test("a task that waited for a check does not run if the check fails", async (t) => {
  const lab = await newLab(t, server, { config: { hooks: [{ health: sh(`${awaiting("go")}; false`) }] } });
  const task = await lab.start("echo act");
  await until(async () => (await lab.get(task)).state === "running");
  lab.touch("go");
  t.like(await lab.ended(task), { cause: "lab", stdout: "" });
});

test("a device is checked again when it comes back", async (t) => {
  const machine = fakeMachine();
  machine.plug("1", hardware.ft232("A"));
  const lab = await newLab(t, server, { machine, config: { devices: [], hooks: [{ health }] } });
  await until(() => lab.read("checks"));
  machine.unplug("1");
  await until(async () => !(await lab.device()).online);
  lab.touch("sick");
  machine.plug("1", hardware.ft232("A"));
  await t.notThrowsAsync(inState(lab, "quarantined"));
});

test("a recovery action finds an absent board's socket after a restart, but not once another board is in it", async (t) => {
  const machine = fakeMachine();
  machine.plug("8", hardware.hub());
  machine.plug("8.2", hardware.ft232("A"));
  const actions = [{ name: "power-cycle", run: ["echo", "{hub}", "{hub_port}"], recovery: true }];
  const lab = await newLab(t, server, { machine, config: { devices: [], actions } });
  await lab.agent.stop();
  machine.unplug("8.2");
  await lab.launch().online();
  t.like(await lab.run("power-cycle"), { state: "succeeded", stdout: "1-8 2\n" });

  await lab.agent.stop();
  machine.plug("8.2", hardware.ft232("B"));
  await lab.launch().online();
  t.like(await lab.run("power-cycle"), { cause: "lab", stdout: "" });
});
