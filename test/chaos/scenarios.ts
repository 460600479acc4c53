// Short sequences of real use, each on a board of its own. They judge nothing: the checker reads what they leave.
import { rmSync, writeFileSync } from "node:fs";
import { connect } from "../../client/index.ts";
import { isFinal } from "../../schemas/entities/work-constants.ts";
import { MusterError } from "../../schemas/errors.ts";
import { ignoring } from "../../system/bugs.ts";
import { random } from "../support/raw-client.ts";
import { LINGERING, OUTPUT_BYTES, readActionLog, switchFile } from "./actions.ts";
import { DEADLINE_TIMEOUT_MS, eventually, history, note } from "./history.ts";
import { now } from "./recorder.js";
import { seededRandom } from "./seeded-random.ts";
import { cancelDeadline } from "./task-checks.ts";

const LONG_RETRY = { retryMs: 300_000 };
/** A board may be quarantined or offline for a while, and a scenario must still end. */
const START_WITHIN_MS = 30_000;

/** One board's tasks. */
function boardOn({ folder }, controller, device_id: string) {
  const ask = (operation, fields) => controller.request(operation, fields, LONG_RETRY);
  const terms = { device_id, start_within_ms: START_WITHIN_MS };
  const did = ({ task_id }, step) =>
    readActionLog(folder, device_id).findLast((line) => line.task_id === task_id && line.step === step);
  const hasEnded = async ({ task_id }) => isFinal((await ask("tasks/get", { task_id })).state);
  const ends = (task) => eventually(`${task.task_id} has ended`, () => hasEnded(task), DEADLINE_TIMEOUT_MS);
  const submit = (action, fields = {}) =>
    ask("tasks/submit", { ...terms, action, idempotency_key: random(), ...fields });
  return {
    controller,
    terms,
    ask,
    did,
    submit,
    hasEnded,
    ends,
    run: (action, fields = {}) => submit(action, fields).then(ends),
    /** Resolves with whether the task has taken the step, or has ended without. */
    async reaches(task, step) {
      const over = () => did(task, step) || hasEnded(task);
      await eventually(`${task.task_id} gets to ${step}`, over, DEADLINE_TIMEOUT_MS);
      return did(task, step) !== undefined;
    },
    async withSwitch(name, meanwhile) {
      writeFileSync(switchFile(folder, device_id, name), "");
      return meanwhile().finally(() => rmSync(switchFile(folder, device_id, name)));
    },
  };
}

/** A script is cancelled, runs out of time or just ends, with a process still on the board and the next task waiting. */
const handOver = (action: string) => async (board, rng) => {
  const ending = rng.pick(["cancel", "time limit", ...(action === "under-timeout" ? [] : ["exit"])]);
  const limit = ending === "time limit" && { timeout_ms: 3000 };
  const task = await board.submit(action, { params: { seconds: ending === "exit" ? 1 : 9 }, ...limit });
  const drove = await board.reaches(task, "drive");
  const next = await board.submit("plain", { params: { seconds: 1 } });
  if (ending === "cancel") await board.ask("tasks/cancel", { task_id: task.task_id });
  await Promise.all([board.ends(task), board.ends(next)]);
  return drove && board.did(next, "exit");
};

/** Resolves with the reservation's id, whether or not it was granted. */
async function reserve({ controller, terms, ask, ends }, exit_code: number) {
  const idempotency_key = random();
  // The library sends the same request, and so gets the same reservation.
  const fields = { ...terms, idempotency_key, client_lease_ms: 45_000, require_match: false };
  const { task_id } = await ask("reservations/create", fields);
  try {
    const reservation = await controller.reserve(fields);
    note({ op: "reserved", task_id });
    await ask("reservations/release", { task_id, exit_code });
    await reservation.detach();
  } catch (error) {
    if (!(error instanceof MusterError)) throw error;
    await ask("tasks/cancel", { task_id });
  }
  await ends({ task_id });
  return { task_id };
}

async function reservations(board, rng) {
  const refused = await board.withSwitch("broken", async () => {
    await board.run("plain");
    return reserve(board, 0);
  });
  const [released, failed] = [await reserve(board, 0), await reserve(board, rng.pick([1, 7]))];
  return [refused, released, failed].every((task) => board.did(task, "before"));
}

/** Holds two boards, and then releases them or has one cancelled. Resolves with whether they were granted. */
async function reservePair({ controller, ask, ends }, [tx, rx]: string[], ending: string) {
  const roles = { tx: { device_id: tx }, rx: { device_id: rx } };
  const terms = { roles, start_within_ms: START_WITHIN_MS, client_lease_ms: 45_000, require_match: false };
  const fields = { ...terms, idempotency_key: random() };
  const { task_id } = await ask("reservations/create", fields);
  const pair = await controller.reserve(fields).catch(ignoring((error) => error instanceof MusterError));
  if (pair) {
    const members = pair.info.members.map((member) => member.task_id);
    note({ op: "group reserved", task_id, members });
    for (const member of members) note({ op: "reserved", task_id: member });
    await ask(ending, { task_id: members[1] });
  } else await ask("tasks/cancel", { task_id });
  await ends({ task_id }).finally(() => pair?.detach());
  return pair !== undefined;
}

/** Two groups want the same boards, on two hosts, in opposite orders. Tasks want each board too. */
async function severalDevices(board, _rng, { partnerId }) {
  const ids = [board.terms.device_id, partnerId];
  await board.ask("devices/release", { device_id: partnerId });
  const [released, cancelled] = await Promise.all([
    reservePair(board, ids, "reservations/release"),
    reservePair(board, ids.toReversed(), "tasks/cancel"),
    ...ids.map((device_id) => board.run("plain", { device_id }).then(() => board.run("plain", { device_id }))),
  ]);
  return released && cancelled;
}

/** The upload takes 20 s, which is far past the time limit. Its link is cut halfway. */
async function largeOutput({ controller, terms, did }, rng, { group: { link } }) {
  const sent = now();
  const job = { ...terms, action: "large-output", params: { code: rng.pick([0, 0, 3]) }, timeout_ms: 6000 };
  const halfway = link.bytes.up + OUTPUT_BYTES / 2;
  let task: Awaited<ReturnType<typeof controller.run>>;
  const cut = eventually("half is sent", () => task || link.bytes.up > halfway, DEADLINE_TIMEOUT_MS).then(link.cut);
  await Promise.all([controller.run(job).then((ended) => (task = ended)), cut]);
  const digests = (task.attempts.at(-1)?.files ?? []).map(({ sha256 }) => sha256);
  note({ op: "outputs", task_id: task.task_id, digests, sent });
  return did(task, "exit");
}

/** While an endless action runs, its host's connections go silent. New ones work. */
async function forgottenFlow(board, _rng, { group }) {
  const task = await board.submit("endless", { lease_ms: 20_000 });
  const { task_id } = task;
  if (!(await board.reaches(task, "drive"))) return false;
  group.link.forgetFlows();
  const sent = now();
  const renewed = ({ op, code, fields, sent: at }) =>
    op === "renew" && code === "ok" && fields.task_id === task_id && at > sent;
  const over = () => history.some(renewed) || board.hasEnded(task);
  await eventually("the lease is renewed, or lost", over, DEADLINE_TIMEOUT_MS);
  note({ op: "forgotten", task_id, sent });
  await board.withSwitch("stop", () => board.reaches(task, "exit").then(() => board.ends(task)));
  await board.ask("tasks/cancel", { task_id });
  await board.run("plain");
  return true;
}

/** An endless action's host is frozen until its lease has lapsed. Then an operator looks at the board, and cancels. */
async function lapsedLease(board, _rng, { group, host_id, beforeFaults }) {
  const { ask, did, terms } = board;
  const task = await board.submit("endless", { lease_ms: 4000 });
  const { task_id } = task;
  if (!(await board.reaches(task, "drive"))) return false;
  group.signal("SIGSTOP");
  await board.ends(task).finally(() => group.signal("SIGCONT"));
  const resumedAt = now();
  await eventually("the frozen host is back", () =>
    history.some(
      ({ op, code, who, sent }) => op === "heartbeat" && code === "ok" && who === host_id && sent > resumedAt,
    ),
  );

  const { timeline: _, names: __, ...inspection } = await ask("fleet/inspect", { reference: terms.device_id });
  const attention = JSON.stringify((await ask("fleet/status", {})).attention);
  const named = {
    "tasks/get": (await ask("tasks/get", { task_id })).holds === terms.device_id,
    inspect: JSON.stringify(inspection).includes(task_id),
    status: attention.includes(task_id) || attention.includes(terms.device_id),
  };
  const lookedAt = now();
  note({
    op: "occupant",
    task_id,
    beforeFaults,
    namedBy: Object.keys(named).filter((view) => named[view]),
    ended: lookedAt,
  });
  const usedSince = (time) => did(task, "drive").at > time;
  await eventually("the action shows that it still runs", () => did(task, "after") || usedSince(lookedAt));

  await ask("tasks/cancel", { task_id });
  const cancelledAt = now();
  const stops = () => did(task, "after") || usedSince(cancelDeadline(history, host_id, cancelledAt));
  await eventually("the cancelled action stops, or has had its chance", stops);
  await board.withSwitch("stop", () => eventually("the endless action has ended", () => did(task, "after")));
  await board.run("plain");
  return usedSince(lookedAt);
}

/** Each resolves with whether it got as far as what it is there to try. */
const SCENARIOS = {
  ...Object.fromEntries(LINGERING.map((action) => [action, handOver(action)])),
  reservations,
  "several devices": severalDevices,
  "large output": largeOutput,
  "lapsed lease": lapsedLease,
  "forgotten flow": forgottenFlow,
};

/** Gives each scenario a host outside the default pool. Faults strike those hosts too, but none is revoked. */
export async function startScenarios(testbed, clients) {
  const { seed, nodes, groups, spareGroups, profile, db } = testbed;
  const controller = await connect({ ...profile, urls: nodes.map(({ frontUrl }) => frontUrl) });
  const tokens = await clients.newTokens(Object.keys(SCENARIOS).length + 1, { pool: "scenarios" });
  function addHost(group, index: number) {
    const name = `scenario-${index}`;
    group.add(name, tokens[index].join);
    return eventually(`${name} has its boards`, () => {
      const host_id = history.find((entry) => entry.op === "online" && entry.name === name)?.who;
      return host_id && db.collection("devices").findOne({ host_id, name: "board-1" });
    });
  }
  const runners = await Promise.all(
    Object.entries(SCENARIOS).map(async ([title, scenario], index) => {
      const group = spareGroups[title] ?? groups[index % groups.length];
      const { _id: device_id, host_id } = await addHost(group, index);
      // The next process of agents starts on another server.
      const partner =
        scenario === severalDevices ? await addHost(groups[(index + 1) % groups.length], tokens.length - 1) : undefined;
      const [board, rng] = [boardOn(testbed, controller, device_id), seededRandom(seed, title)];
      return async (beforeFaults: boolean) => {
        await board.ask("devices/release", { device_id });
        const complete = Boolean(await scenario(board, rng, { group, host_id, partnerId: partner?._id, beforeFaults }));
        note({ op: "scenario", kind: title, complete });
        return complete;
      };
    }),
  );
  return {
    /** Runs each to its end once, before any fault. A slow machine may need a second try. */
    runBeforeFaults: () =>
      Promise.all(
        runners.map(async (runScenario) => (await runScenario(true)) || (await runScenario(true)) || runScenario(true)),
      ),
    repeatable: runners.map((runScenario) => () => runScenario(false)),
    close: () => controller.close(),
  };
}
