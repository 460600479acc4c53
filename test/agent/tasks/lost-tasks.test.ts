import test from "ava";
import { until } from "../../support/process.ts";
import { isRunning, newLab } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";
import { startTunnel } from "../../support/tunnel.ts";

const server = await sharedServer(test);

/** An endless action whose lease has lapsed. Its agent is frozen. */
async function lostTask(t, fields = {}) {
  const lab = await newLab(t, server);
  const task = await lab.start("echo $$ > ~/pid; while :; do sleep 1; done", { lease_ms: 3000, ...fields });
  const pid = await lab.pid();
  lab.agent.child.kill("SIGSTOP");
  await until(async () => (await lab.get(task)).ended_at);
  return { lab, task, pid };
}

async function occupantOf({ deviceId }) {
  const { attention } = await server.admin.request("fleet/status", {});
  return attention.find(({ concern }) => concern === "occupied")?.examples.find(({ id }) => id === deviceId)?.detail;
}

test("a lost task that runs on is named by inspect, status and those that wait, and can be cancelled", async (t) => {
  const { lab, task, pid } = await lostTask(t);
  lab.agent.child.kill("SIGCONT");
  const next = await lab.start("true");
  const advice = new RegExp(`${task.task_id} \\(exec\\) may still be running.*muster tasks cancel ${task.task_id}`);
  t.like(await lab.get(task), { state: "lost", holds: lab.deviceId });
  t.regex((await lab.get(next)).waiting.message, advice);
  t.regex((await server.cli("inspect", lab.deviceId)).stdout, advice);
  t.regex(await occupantOf(lab), advice);
  t.true(isRunning(pid));

  t.is((await server.cli("tasks", "cancel", task.task_id)).code, 0);
  t.is((await lab.ended(next)).state, "succeeded");
  t.false(isRunning(pid));
  t.like(await lab.get(task), { holds: null, stopping: false, attempts: [{ late: { outcome: "cancelled" } }] });
  t.is(await occupantOf(lab), undefined);
});

test("a lost task that is cancelled while its host is away is stopped when the host returns", async (t) => {
  const tunnel = await startTunnel(t, server.port);
  const lab = await newLab(t, server, { link: { join: (join) => join.replace(`:${server.port}`, `:${tunnel.port}`) } });
  const task = await lab.start("echo $$ > ~/pid; while :; do sleep 1; done", { lease_ms: 3000 });
  const pid = await lab.pid();
  tunnel.shut();
  await until(async () => (await lab.get(task)).state === "lost");
  t.like(await lab.cancel(task), { state: "lost", stopping: true });
  t.true(isRunning(pid));
  tunnel.reopen();
  await until(() => !isRunning(pid));
  t.is((await lab.sh("true")).state, "succeeded");
});

test("an action that passed in time is not called timed out because its host could not say so", async (t) => {
  const lab = await newLab(t, server);
  const task = await lab.start("echo $$ > ~/pid; sleep 0.5", { timeout_ms: 3000, lease_ms: 6000 });
  await lab.pid();
  lab.agent.child.kill("SIGSTOP");
  await until(async () => (await lab.get(task)).ended_at);
  t.like(await lab.get(task), { state: "lost", cause: "lease_lost" });
});
