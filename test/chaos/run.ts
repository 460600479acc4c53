import { random, tally } from "../support/raw-client.ts";
import { reconnections } from "./checker.ts";
import { directClientsOn } from "./direct-clients.ts";
import { evidenceOf } from "./evidence.ts";
import { cutEveryLink, inflictFaults } from "./faults.ts";
import { eventually, history, note } from "./history.ts";
import { now } from "./recorder.js";
import { startScenarios } from "./scenarios.ts";
import { UNFINISHED, workloadOn } from "./workload.ts";

/** Waits, and does nothing that an operator would. Then every agent gets one more task, to show that it works. */
async function recover({ db, nodes, devicesEach }, workload, report) {
  const faultsEndedAt = now();
  const count = (collection, filter) => db.collection(collection).countDocuments(filter);
  await workload.stop();
  await eventually("every agent is back", async () => {
    const ids = [...workload.agents().values()];
    const beating = new Set(
      history
        .filter(({ op, code, sent }) => op === "heartbeat" && code === "ok" && sent > faultsEndedAt)
        .map(({ who }) => who),
    );
    const online = await count("devices", { host_id: { $in: ids }, "state.presence": { $ne: "offline" } });
    return (
      ids.every((id) => beating.has(id)) && online === (workload.names.length - workload.revoked.size) * devicesEach
    );
  });
  report("every agent is back");

  const controller = nodes[0].server.admin;
  const ask = (operation, fields) => controller.request(operation, fields, { retryMs: 60_000 });
  const devices = await db
    .collection("devices")
    .find({ host_id: { $in: [...workload.agents().values()] }, name: "board-0" })
    .toArray();
  const lastSubmittedAt = now();
  const terms = { action: "plain", max_attempts: 3 };
  await Promise.all(
    devices.map(({ _id }) => ask("tasks/submit", { ...terms, device_id: _id, idempotency_key: random() })),
  );
  await eventually("every task has ended", async () => {
    // The greedy host has left, so nothing else would end the tasks that wait for it.
    const orphans = await db.collection("tasks").distinct("_id", { action: "hold", state: "queued" });
    await Promise.all(orphans.map((task_id) => ask("tasks/cancel", { task_id })));
    return (await count("tasks", UNFINISHED)) === 0;
  });
  report("every task has ended");
  await eventually("every agent has heard that its result is stored, or that it is revoked", () => {
    const done = history.filter(({ op, code, sent }) => op === "result" && code === "ok" && sent > lastSubmittedAt);
    const reported = new Set(done.map(({ who }) => who));
    const refused = new Set(history.filter((entry) => entry.refused).map(({ name }) => name));
    return (
      devices.every(({ host_id }) => reported.has(host_id)) && [...workload.revoked].every((name) => refused.has(name))
    );
  });
}

/**
 * The scenarios run once before the faults, and then throughout. Half of the hosts join before the faults, and
 * the rest among them. `stuck` says what was waited for in vain, if anything.
 */
export async function runChaos(testbed, { hosts, rounds, longestMs }, report = (_line: string) => {}) {
  const clients = directClientsOn(testbed);
  const scenarios = await startScenarios(testbed, clients);
  const workload = workloadOn(testbed, clients, scenarios);
  const initialAgents = Math.ceil(hosts / 2);
  try {
    await scenarios.runBeforeFaults();
    report("each scenario has run once");
    await workload.addAgents(initialAgents);
    await eventually("the first agents are online", () => workload.agents().size === initialAgents);
    report(`${initialAgents} agents are online`);
    await workload.start();
    await inflictFaults(testbed, clients, workload, { rounds, longestMs, lateAgents: hosts - initialAgents, report });
    await cutEveryLink(testbed, hosts);
    report("the faults have stopped");
    await recover(testbed, workload, report);
    await scenarios.close();
  } catch (error) {
    note({ op: "stuck", message: error.message });
  }
  const agents = workload.names.filter((name) => !workload.revoked.has(name));
  const stuck = history.find(({ op }) => op === "stuck")?.message;
  return { ...(await evidenceOf(testbed, history)), agents, revoked: [...workload.revoked], stuck };
}

export function countsOf({ history, stored, agents, revoked }, { nodes }) {
  const requests = history.filter(({ code }) => code);
  const attempts = stored.tasks.flatMap((task) => task.attempts);
  return {
    agents: agents.length + revoked.length,
    faults: tally(
      history
        .filter(({ op }) => op === "fault")
        .map(({ kind }) => kind)
        .sort(),
    ),
    scenarios: tally(history.filter(({ op, complete }) => op === "scenario" && complete).map(({ kind }) => kind)),
    repliesLost: nodes.reduce((sum, { front, back }) => sum + front.repliesLost + back.repliesLost, 0),
    granted: tally(requests.filter(({ code }) => code === "ok").map(({ op }) => op)),
    answers: tally(requests.map(({ code }) => code)),
    tasks: tally(stored.tasks.map(({ state }) => state)),
    attempts: tally(attempts.map(({ cause, outcome }) => cause ?? outcome)),
    reconnections: reconnections(history),
  };
}
