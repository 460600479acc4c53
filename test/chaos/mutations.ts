// One way to corrupt the record of a correct run for each kind of violation.
const first = ({ history }, operation, fits = (_entry) => true) =>
  history.find((entry) => entry.op === operation && (entry.code ?? "ok") === "ok" && fits(entry));

function without(run, fits) {
  run.history = run.history.filter((entry) => !fits(entry));
}

function forget({ stored }, collection, id) {
  stored[collection] = stored[collection].filter(({ _id }) => _id !== id);
}

function answerAgain(run, operation, result) {
  run.history.push({ ...first(run, operation), result });
}

function inBlackout(run, entry) {
  const { urls, probeHost, ended } = first(run, "blackout");
  run.history.push({ url: urls[0], who: probeHost, sent: ended - 2, ended: ended - 1, ...entry });
}

const idOfAgent = (run) => first(run, "online", ({ name }) => name === run.agents[0]).who;

/** Changes a task that succeeded at its only attempt, or its board's action log. `line` makes a step of that attempt. */
const onSuccess = (mutate) => (run) => {
  const cancelled = new Set(run.history.filter(({ op }) => op === "tasks/cancel").map(({ fields }) => fields.task_id));
  const found = run.stored.tasks.find(
    ({ _id, action, state, attempts }) =>
      action === "plain" &&
      state === "succeeded" &&
      attempts.length === 1 &&
      !cancelled.has(_id) &&
      first(run, "result", ({ fields }) => fields.task_id === _id),
  );
  const task = structuredClone(found);
  const [attempt] = task.attempts;
  const actionLog = [...run.actionLogs[attempt.device_id]];
  run.stored.tasks = run.stored.tasks.map((each) => (each === found ? task : each));
  run.actionLogs = { ...run.actionLogs, [attempt.device_id]: actionLog };
  const exit = actionLog.findIndex(({ task_id, step }) => task_id === task._id && step === "exit");
  mutate({
    run,
    task,
    attempt,
    actionLog,
    exit,
    line: (step, fields = {}) => ({ ...actionLog[exit], step, ...fields }),
  });
};

/** The same, as though the host and the server had agreed on another verdict. */
const misjudged = (cause: string, fields = {}, terms = {}) =>
  onSuccess(({ run, task, attempt }) => {
    without(run, (entry) => entry.op === "result" && entry.fields.task_id === task._id);
    Object.assign(task, { state: "failed", cause, ...terms });
    Object.assign(attempt, { outcome: "failed", cause, ...fields });
  });

/** Each of these causes its own kind of violation and no other, in a run of any shape. */
export const taskMutations = {
  "two attempts at once": onSuccess(({ actionLog, exit, line }) =>
    actionLog.splice(exit, 0, line("after", { task_id: "t_other" })),
  ),
  "ran twice": onSuccess(({ actionLog, exit, line }) => actionLog.splice(exit, 0, line("start"))),
  "unrecorded attempt": onSuccess(({ actionLog, line }) => actionLog.push(line("start", { attempt: 2 }))),
  "never ended": (run) => answerAgain(run, "tasks/submit", { task_id: "t_other" }),
  "result not stored": onSuccess(({ attempt }) => Object.assign(attempt, { exit_code: 9 })),
  "false success": onSuccess(({ actionLog, exit, line }) => actionLog.splice(exit, 1, line("exit", { value: "3" }))),
  "false failure": onSuccess(({ task }) => Object.assign(task, { state: "failed" })),
  "ran after a failed hook": onSuccess(({ actionLog, exit, line }) =>
    actionLog.splice(exit, 0, line("before", { value: "1" })),
  ),
  "wrong exit code": misjudged("action", { exit_code: 3 }),
  "false rejection": misjudged("rejected"),
  "false cancellation": misjudged("cancelled"),
  "false timeout": misjudged("timeout", {}, { timeout_ms: 3_600_000 }),
  "output lost": onSuccess(({ run, task, actionLog, exit, line }) => {
    actionLog.splice(exit, 0, line("output", { value: "digest" }));
    run.history.push({ op: "outputs", task_id: task._id, digests: [], sent: 0, ended: 0 });
  }),
  "lease lost to a forgotten flow": onSuccess(({ run, task, attempt }) => {
    attempt.late = { outcome: "succeeded", exit_code: 0 };
    run.history.push({ op: "forgotten", task_id: task._id, sent: 0, ended: 0 });
  }),
  "granted before its hook passed": onSuccess(({ run, task }) =>
    run.history.push({ op: "reserved", task_id: task._id, ended: 0 }),
  ),
  "wrong verdict on a reservation": onSuccess(({ run, task }) => {
    task.action = "reserve";
    run.history.push({ op: "reservations/release", code: "ok", fields: { task_id: task._id, exit_code: 7 } });
  }),
  "group granted in part": onSuccess(({ run, task }) => {
    Object.assign(task, { roles: [{}, {}], members: [] });
    run.history.push({ op: "group reserved", task_id: task._id, members: [task._id], ended: Infinity });
  }),
  "member outlived its group": onSuccess(({ run, task }) => {
    Object.assign(task, { roles: [{}], members: [] });
    run.stored.tasks.push({ _id: "t_other", state: "held", attempts: [], member_of: { group: task._id } });
  }),
  "group succeeded without a member": onSuccess(({ task }) =>
    Object.assign(task, { roles: [{}], members: [{ task_id: "t_other" }] }),
  ),
  "group's locks are not its members'": onSuccess(({ task }) =>
    Object.assign(task, { roles: [{}], members: [], held_devices: ["d_other"] }),
  ),
  "ran on after a cancel": onSuccess(({ run, task, attempt, actionLog, exit, line }) => {
    actionLog.splice(exit, 0, line("drive", { at: Infinity }));
    const heartbeat = { op: "heartbeat", code: "ok", who: attempt.host_id, sent: 1, ended: 60_000 };
    run.history.push({ op: "tasks/cancel", code: "ok", fields: { task_id: task._id }, ended: 0 });
    run.history.push(...Array(10).fill(heartbeat));
  }),
  "occupant not named": onSuccess(({ run, task, actionLog, exit, line }) => {
    actionLog.splice(exit, 0, line("drive"));
    run.history.push({ op: "occupant", task_id: task._id, namedBy: ["tasks/get"], ended: 0 });
  }),
};

export const fleetMutations = {
  "host lost": (run) => forget(run, "hosts", first(run, "enroll").result.host_id),
  "device lost": (run) => forget(run, "devices", first(run, "devices/enroll").result.device_id),
  "revocation lost": (run) => run.history.push({ ...first(run, "hosts/revoke"), fields: { host_id: idOfAgent(run) } }),
  "never ended": (run) => forget(run, "tasks", first(run, "tasks/submit").result.task_id),
  "result not stored": (run) => forget(run, "tasks", first(run, "result").fields.task_id),
  "one reference, two ids": (run) => answerAgain(run, "devices/enroll", { device_id: "d_other" }),
  "one submission, two tasks": ({ stored }) => {
    stored.tasks = [...stored.tasks, { ...stored.tasks[0], _id: "t_other" }];
  },
  "two holders"(run) {
    const { fields, sent } = first(run, "renew");
    const claim = first(run, "claim", ({ result }) => result.assignment?.lease_id === fields.lease_id);
    const assignment = { ...claim.result.assignment, lease_id: "l_other" };
    run.history.push({ ...claim, result: { assignment } }, { op: "renew", code: "ok", fields: assignment, sent });
  },
  "served after revocation"(run) {
    const { fields, ended } = first(run, "hosts/revoke");
    run.history.push({ op: "heartbeat", code: "ok", who: fields.host_id, sent: ended + 1001 });
  },
  "still connected after revocation": (run) => without(run, ({ op, group }) => op === "close" && !group),
  "served in a blackout": (run) => inBlackout(run, { op: "heartbeat", code: "ok" }),
  "dropped in a blackout": (run) => inBlackout(run, { op: "close" }),
  "silent in a blackout": (run) => without(run, ({ code }) => code === "unavailable"),
  crashed: (run) => run.history.push({ op: "crash" }),
  "revoked, and still trying": (run) => without(run, ({ refused }) => refused),
  "not back at work"(run) {
    const id = idOfAgent(run);
    without(run, ({ op, who }) => op === "result" && who === id);
  },
  "shown offline"(run) {
    const id = idOfAgent(run);
    run.stored.hosts = run.stored.hosts.map((host) =>
      host._id === id ? { ...host, state: { presence: "offline" } } : host,
    );
  },
  "reconnected in a burst"(run) {
    const faultsEndedAt = run.history.findLast(({ op }) => op === "fault").ended;
    const hurried = (entry) =>
      entry.op === "connect" && entry.sent > faultsEndedAt
        ? { ...entry, dialled: faultsEndedAt + 1, stalled: false }
        : entry;
    run.history = run.history.map(hurried);
  },
};
