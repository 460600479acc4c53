// One way to spoil a sound run for each kind of breach. The breaches of tasks are forged in test/tasks/chaos.test.ts.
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
  const { urls, bystander, ended } = first(run, "blackout");
  run.history.push({ url: urls[0], who: bystander, sent: ended - 2, ended: ended - 1, ...entry });
}

const idOfAgent = (run) => first(run, "online", ({ name }) => name === run.agents[0]).who;

export const forgeries = {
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
  "reconnected in a crowd"(run) {
    const calm = run.history.findLast(({ op }) => op === "fault").ended;
    const hurried = (entry) =>
      entry.op === "connect" && entry.sent > calm ? { ...entry, dialled: calm + 1, stalled: false } : entry;
    run.history = run.history.map(hurried);
  },
};
