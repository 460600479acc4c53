// Judges a run by what its clients saw, and by what the database holds at its end. Each check yields violations.
import { byId, granted } from "./evidence.ts";
import { taskInvariants } from "./task-checks.ts";

const REVOCATION_MS = 1000;
const BURST_MS = 250;

/** Takes pairs, and yields each key that came with more than one value. */
function* ambiguous(what: string, pairs) {
  const values = new Map();
  for (const [key, value] of pairs) values.set(key, (values.get(key) ?? new Set()).add(value));
  for (const set of values.values()) if (set.size > 1) yield `${what}: ${[...set].join(", ")}`;
}

function* nothingAcknowledgedIsLost({ history, stored }) {
  const [hosts, devices] = [byId(stored.hosts), byId(stored.devices)];
  for (const { fields, result } of granted(history, "enroll")) {
    if (hosts.get(result.host_id)?.instance_id !== fields.instance_id) yield `host lost: ${result.host_id}`;
  }
  for (const { who, fields, result } of granted(history, "devices/enroll")) {
    const device = devices.get(result.device_id);
    if (device?.host_id !== who || device.local_ref !== fields.local_ref) yield `device lost: ${result.device_id}`;
  }
  for (const { fields } of granted(history, "hosts/revoke")) {
    if (hosts.get(fields.host_id)?.state.admission !== "revoked") yield `revocation lost: ${fields.host_id}`;
  }
}

/** What is stored counts too, since the reply that would have shown a second id may have been lost. */
function* nothingGetsTwoIds({ history, stored: { hosts, devices, tasks } }) {
  const joins = granted(history, "enroll");
  const spent = hosts.flatMap(({ _id, tokens = [] }) => tokens.map((token) => [token, _id]));
  yield* ambiguous("one token, two hosts", [
    ...joins.map(({ fields, result }) => [fields.token, result.host_id]),
    ...spent,
  ]);
  yield* ambiguous("one instance, two ids", [
    ...joins.map(({ fields, result }) => [fields.instance_id, result.host_id]),
    ...hosts.map(({ _id, instance_id }) => [instance_id, _id]),
  ]);
  yield* ambiguous("one reference, two ids", [
    ...granted(history, "devices/enroll").map(({ who, fields, result }) => [
      `${who} ${fields.local_ref}`,
      result.device_id,
    ]),
    ...devices.map(({ _id, host_id, local_ref }) => [`${host_id} ${local_ref}`, _id]),
  ]);
  yield* ambiguous(
    "one submission, two tasks",
    tasks.filter(({ member_of }) => !member_of).map(({ _id, idempotency_key }) => [idempotency_key, _id]),
  );
}

/** A lease was surely held from when its offer arrived until its last granted renewal was sent. */
function* noDeviceHasTwoHolders({ history }) {
  const leases = new Map();
  for (const {
    result: { assignment },
    ended,
  } of granted(history, "claim")) {
    if (assignment && !leases.has(assignment.lease_id))
      leases.set(assignment.lease_id, { ...assignment, from: ended, to: 0 });
  }
  for (const { fields, sent } of granted(history, "renew")) {
    const lease = leases.get(fields.lease_id);
    if (lease) lease.to = Math.max(lease.to, sent);
  }
  const holders = new Map();
  for (const lease of [...leases.values()].filter(({ from, to }) => from < to).sort((a, b) => a.from - b.from)) {
    const holder = holders.get(lease.device_id);
    if (holder?.to > lease.from) yield `two holders: ${holder.task_id} and ${lease.task_id} on ${lease.device_id}`;
    if (!(holder?.to > lease.to)) holders.set(lease.device_id, lease);
  }
}

/** Time counts from an acknowledgement's arrival to a request's departure, so a slow machine cannot fail this. */
function* revocationsTakeEffect({ history }) {
  const revokedAt = new Map(
    granted(history, "hosts/revoke")
      .reverse()
      .map(({ fields, ended }) => [fields.host_id, ended]),
  );
  const closedAt = new Map(history.filter(({ op }) => op === "close").map(({ link, ended }) => [link, ended]));
  for (const { who, op, code, sent, url, link, group } of history) {
    if (code !== "ok" || !revokedAt.has(who)) continue;
    const lateMs = Math.round(sent - revokedAt.get(who));
    if (lateMs > REVOCATION_MS) yield `served after revocation: ${op} of ${who} at ${url}, ${lateMs} ms later`;
    // An agent that is killed notes no close. A direct client never hangs up by itself.
    if (op === "connect" && !group && !closedAt.has(link)) yield `still connected after revocation: ${who} at ${url}`;
  }
  for (const { urls, probeHost, sent: from, ended: to } of history.filter(({ op }) => op === "blackout")) {
    const within = history.filter(
      ({ url, sent, ended }) => urls.includes(url) && sent > from + REVOCATION_MS && ended < to,
    );
    for (const { op, code, url } of within)
      if (code === "ok" && op !== "connect") yield `served in a blackout: ${op} at ${url}`;
    if (!within.some(({ who, code }) => who === probeHost && code === "unavailable"))
      yield `silent in a blackout: ${urls[0]}`;
    if (history.some(({ op, who, ended }) => op === "close" && who === probeHost && ended > from && ended < to)) {
      yield `dropped in a blackout: ${probeHost} at ${urls[0]}`;
    }
  }
}

function* nothingCrashes({ history }) {
  for (const { op, name, message } of history) if (op === "crash") yield `crashed: ${name}\n${message}`;
}

/** `agents` has the name of each agent that must be back at work, and `revoked` of each that must have given up. */
function* theFleetRecovers({ history, stored, agents, revoked }) {
  for (const name of revoked) {
    if (!history.some((entry) => entry.name === name && entry.refused)) yield `revoked, and still trying: ${name}`;
  }
  const faultsEndedAt = history.findLast(({ op }) => op === "fault")?.ended;
  const since = history.filter(({ sent }) => sent > faultsEndedAt);
  const idOf = new Map(history.filter(({ op }) => op === "online").map(({ name, who }) => [name, who]));
  const working = new Set(
    granted(since, "result")
      .filter(({ fields }) => fields.outcome === "succeeded")
      .map(({ who }) => who),
  );
  const hosts = byId(stored.hosts);
  for (const name of agents) {
    const id = idOf.get(name);
    const records = [hosts.get(id), ...stored.devices.filter(({ host_id }) => host_id === id)];
    if (!working.has(id)) yield `not back at work: ${name} ${id}`;
    else if (records.some((record) => record?.state.presence === "offline")) yield `shown offline: ${name} ${id}`;
  }
  const { burst, all } = reconnections(history);
  if (burst > all / 2) yield `reconnected in a burst: ${burst} of ${all} within ${BURST_MS} ms`;
}

/** How agents came back after the last fault. Those whose process had just stalled count towards no burst. */
export function reconnections(history) {
  const faultsEndedAt = history.findLast(({ op }) => op === "fault")?.ended;
  const returns = granted(history, "connect").filter(({ group, who, sent }) => group && who && sent > faultsEndedAt);
  const firsts = [...new Map(returns.reverse().map((entry) => [entry.who, entry])).values()];
  const times = firsts.filter(({ stalled }) => !stalled).map(({ dialled, sent }) => dialled ?? sent);
  const bursts = times.map((start) => times.filter((time) => time >= start && time < start + BURST_MS).length);
  return {
    all: firsts.length,
    burst: Math.max(0, ...bursts),
    lastMs: Math.round(Math.max(...firsts.map(({ ended }) => ended)) - faultsEndedAt),
  };
}

/** Every violation, as `KIND: details`. A run that names no `agents` has had no last cut to recover from. */
export function violationsIn(run): string[] {
  const invariants = [
    nothingAcknowledgedIsLost,
    nothingGetsTwoIds,
    noDeviceHasTwoHolders,
    revocationsTakeEffect,
    ...taskInvariants,
    nothingCrashes,
    ...(run.agents ? [theFleetRecovers] : []),
  ];
  return invariants.flatMap((invariant) => [...invariant(run)]);
}

export const kindOf = (violation: string) => violation.split(":")[0];
