// Compares what the servers say of each task with what its programs wrote in the action logs.
import { isFinal, RESERVE } from "../../schemas/entities/work-constants.ts";
import { byId, granted } from "./evidence.ts";

/** A connected host gets this long, and this many granted heartbeats, to stop a cancelled action. */
const CANCEL_MS = 15_000;
const CANCEL_HEARTBEATS = 8;
/** A fault may cost a lease for this long after it has ended. */
const RECOVERY_MS = 20_000;

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (groups.has(key)) groups.get(key).push(item);
    else groups.set(key, [item]);
  }
  return groups;
}

/** Makes a lookup of the last time that an attempt took a step, with any value or with the one given. */
function stepsIn(actionLogs) {
  const attempts = groupBy(Object.values(actionLogs).flat(), ({ task_id, attempt }) => `${task_id} ${attempt}`);
  return (taskId: string, number: number) => (name: string, value?: unknown) =>
    attempts
      .get(`${taskId} ${number}`)
      ?.findLast((line) => line.step === name && (value === undefined || line.value === `${value}`));
}

const duringAFault = (history, { sent, ended }) =>
  history.some((fault) => fault.op === "fault" && fault.sent < ended && fault.ended > sent);

/** When a host that is cancelled at this moment has had every chance to obey, or undefined if it has yet to. */
export function cancelDeadline(history, hostId: string, cancelledAt: number) {
  const beats = granted(history, "heartbeat").filter(({ who, sent }) => who === hostId && sent > cancelledAt);
  return beats.slice(CANCEL_HEARTBEATS - 1).find(({ ended }) => ended > cancelledAt + CANCEL_MS)?.ended;
}

function* attemptsTakeTurns({ actionLogs, stored }) {
  const tasks = byId(stored.tasks);
  const started = new Set();
  for (const [device, lines] of Object.entries(actionLogs)) {
    const [left, overlapping] = [new Set(), new Set()];
    let current: string | undefined;
    for (const { step, task_id, attempt: number } of lines) {
      const attempt = `${task_id} ${number}`;
      if (left.has(attempt)) overlapping.add(`${attempt} (${tasks.get(task_id)?.action})`);
      else if (attempt !== current) {
        left.add(current);
        current = attempt;
      }
      if (step !== "start") continue;
      if (started.has(attempt)) yield `ran twice: ${attempt}`;
      started.add(attempt);
      if (tasks.get(task_id)?.attempts[number - 1]?.device_id !== device) yield `unrecorded attempt: ${attempt}`;
    }
    for (const attempt of overlapping) yield `two attempts at once: ${attempt} used ${device} after it was handed on`;
  }
}

function* everyTaskEnds({ history, stored }) {
  const tasks = byId(stored.tasks);
  for (const { result } of granted(history, "tasks/submit", "reservations/create")) {
    if (!isFinal(tasks.get(result.task_id)?.state)) yield `never ended: ${result.task_id}`;
  }
  for (const { fields } of granted(history, "result")) {
    const { task_id, lease_id, outcome, exit_code } = fields;
    const task = tasks.get(task_id);
    const attempt = task?.attempts.find((each) => each.lease_id === lease_id);
    // A host does not know why it was told to stop, so the server may put it otherwise.
    const restated = outcome === "cancelled" && (attempt?.cause === "timeout" || task?.action === RESERVE);
    // A repeat that only reports on uploads has no exit code.
    const same = (report) => report?.outcome === outcome && report.exit_code === (exit_code ?? report.exit_code);
    if (!(same(attempt) || same(attempt?.late) || (restated && attempt?.outcome)))
      yield `result not stored: ${task_id}`;
  }
}

/** `lost`, `interrupted` and a lab fault claim nothing about the action, so they are never wrong here. */
function* verdictsAreTrue({ history, actionLogs, stored }) {
  const stepsOf = stepsIn(actionLogs);
  const asked = (operation) => history.filter(({ op }) => op === operation);
  const cancelled = new Set(asked("tasks/cancel").map(({ fields }) => fields.task_id));
  const renewals = groupBy(asked("renew"), ({ fields }) => fields.lease_id);
  for (const task of stored.tasks) {
    // Direct clients report on `hold` without running anything.
    if (task.action === "hold" || task.action === RESERVE) continue;
    const last = task.attempts.at(-1);
    if (task.state === "succeeded" && last?.outcome !== "succeeded") yield `false success: ${task._id}`;
    if (last?.outcome === "succeeded" && task.state !== "succeeded") yield `false failure: ${task._id}`;
    for (const [index, attempt] of task.attempts.entries()) {
      const { outcome, cause, exit_code, late, lease_id } = attempt;
      const did = stepsOf(task._id, index + 1);
      const name = `${task._id} ${index + 1} (${task.action})`;
      if (did("before", 1) && did("start")) yield `ran after a failed hook: ${name}`;
      if ([outcome, late?.outcome].includes("succeeded") && !did("exit", 0)) yield `false success: ${name}`;
      if (cause === "action" && !(exit_code && did("exit", exit_code)))
        yield `wrong exit code: ${name} is said to have exited with ${exit_code}, not ${did("exit")?.value}`;
      if (cause === "rejected") yield `false rejection: ${name}`;
      if (cause === "cancelled" && !cancelled.has(task._id)) yield `false cancellation: ${name}`;
      if (cause !== "timeout") continue;
      // The limit runs from the first renewal at the earliest. Half of it allows for a host that is slow to notice.
      const tookMs = did("after")?.at - renewals.get(lease_id)?.[0].sent;
      if (!task.timeout_ms || (did("exit") && tookMs < task.timeout_ms / 2))
        yield `false timeout: ${name} exited with ${did("exit")?.value} after ${Math.round(tookMs)} ms`;
    }
  }
}

/** A fault may rightly cost an attempt its outputs. A slow link may not. */
function* outputsArrive({ history, actionLogs }) {
  const stepsOf = stepsIn(actionLogs);
  for (const entry of history.filter(({ op }) => op === "outputs")) {
    const did = stepsOf(entry.task_id, 1);
    if (!did("exit") || duringAFault(history, entry)) continue;
    if (!entry.digests.includes(did("output").value)) yield `output lost: ${entry.task_id}`;
  }
}

function* leasesOutlastForgottenFlows({ history, stored }) {
  const tasks = byId(stored.tasks);
  for (const entry of history.filter(({ op }) => op === "forgotten")) {
    if (tasks.get(entry.task_id)?.state !== "lost" && !tasks.get(entry.task_id)?.attempts[0].late) continue;
    if (!duringAFault(history, { ...entry, sent: entry.sent - RECOVERY_MS }))
      yield `lease lost to a forgotten flow: ${entry.task_id}`;
  }
}

function* reservationsFollowTheirHooks({ history, actionLogs, stored }) {
  const stepsOf = stepsIn(actionLogs);
  for (const { task_id, ended } of history.filter(({ op }) => op === "reserved")) {
    if (!(stepsOf(task_id, 1)("before", 0)?.at < ended)) yield `granted before its hook passed: ${task_id}`;
  }
  const failedCommands = new Set(
    granted(history, "reservations/release").flatMap(({ fields }) => (fields.exit_code ? fields.task_id : [])),
  );
  for (const { _id, state, cause } of stored.tasks.filter(({ action }) => action === RESERVE)) {
    const hookFailed = stepsOf(_id, 1)("before", 1);
    if (state === "succeeded" ? hookFailed || failedCommands.has(_id) : cause === "action" && !failedCommands.has(_id))
      yield `wrong verdict on a reservation: ${_id} is ${state}`;
  }
}

function* groupsAreAllOrNone({ history, stored }) {
  const tasks = byId(stored.tasks);
  const renewals = groupBy(
    history.filter(({ op }) => op === "renew"),
    ({ fields }) => fields.task_id,
  );
  for (const { task_id, members, ended } of history.filter(({ op }) => op === "group reserved")) {
    const begun = members.filter((id) => renewals.get(id)?.some(({ sent }) => sent < ended));
    const devices = new Set(begun.map((id) => tasks.get(id)?.attempts[0]?.device_id));
    if (devices.size !== tasks.get(task_id)?.roles.length) yield `group granted in part: ${task_id}`;
  }
  const membersOf = groupBy(stored.tasks, ({ member_of }) => member_of?.group);
  for (const group of stored.tasks.filter(({ roles, state }) => roles && isFinal(state))) {
    const { _id, state, held_devices = [] } = group;
    const members = membersOf.get(_id) ?? [];
    if (members.some((member) => !isFinal(member.state))) yield `member outlived its group: ${_id}`;
    if (state === "succeeded" && group.members.some(({ task_id }) => tasks.get(task_id)?.state !== "succeeded"))
      yield `group succeeded without a member: ${_id}`;
    const inUse = members.filter((member) => member.held_devices).map(({ member_of }) => member_of.device_id);
    if (`${held_devices.toSorted()}` !== `${inUse.sort()}`) yield `group's locks are not its members': ${_id}`;
  }
}

function* runningActionsCanBeSeenAndStopped({ history, actionLogs, stored }) {
  const stepsOf = stepsIn(actionLogs);
  const tasks = byId(stored.tasks);
  for (const { fields, ended } of granted(history, "tasks/cancel")) {
    for (const [index, { host_id }] of tasks.get(fields.task_id)?.attempts.entries() ?? []) {
      const lastUse = stepsOf(fields.task_id, index + 1)("drive")?.at;
      if (lastUse > ended + CANCEL_MS && lastUse > cancelDeadline(history, host_id, ended))
        yield `ran on after a cancel: ${fields.task_id}, for ${Math.round(lastUse - ended)} ms`;
    }
  }
  for (const entry of history.filter(({ op }) => op === "occupant")) {
    if (!(stepsOf(entry.task_id, 1)("drive")?.at > entry.ended)) continue;
    // `status` gives only a few examples, and faults make many.
    const views = ["tasks/get", "inspect", ...(entry.beforeFaults ? ["status"] : [])];
    const blind = views.filter((view) => !entry.namedBy.includes(view));
    if (blind.length > 0) yield `occupant not named: ${entry.task_id}, by ${blind.join(", ")}`;
  }
}

export const taskInvariants = [
  attemptsTakeTurns,
  everyTaskEnds,
  verdictsAreTrue,
  outputsArrive,
  leasesOutlastForgottenFlows,
  reservationsFollowTheirHooks,
  groupsAreAllOrNone,
  runningActionsCanBeSeenAndStopped,
];
