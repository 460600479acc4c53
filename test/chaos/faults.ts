import { setTimeout as sleep } from "node:timers/promises";
import { SLOW } from "../support/shaped-link.ts";
import { eventually, note, seen } from "./history.ts";
import { now } from "./recorder.js";
import { seededRandom } from "./seeded-random.ts";
import { HEARTBEAT_MS } from "./testbed.ts";

/** In seconds. */
const JUMPS = [-30 * 86_400, -3600, -90, 90, 3600, 30 * 86_400];
const isOff = (wall: number, seconds: number) => Math.abs(wall - Date.now() - seconds * 1000) < 45_000;

/** Keeps a fault in place for as long as `meanwhile` takes. */
async function during(begin, end, meanwhile) {
  await begin();
  await meanwhile();
  await end();
}

const killed = (target, hold) => during(target.kill, target.start, hold);
const frozen = ({ signal }, hold) =>
  during(
    () => signal("SIGSTOP"),
    () => signal("SIGCONT"),
    hold,
  );

/** Each run is long enough to take hosts in. */
async function crashLoop(node, meanwhile: Promise<unknown>) {
  const over = Promise.allSettled([meanwhile]);
  do await node.kill().then(node.start);
  while (!(await Promise.race([over, sleep(2000)])));
  await meanwhile;
}

/** `provoke` asks for a reply through the relay, whose clients an earlier fault may all have driven away. */
function lossy(relay, hold, provoke = () => {}) {
  const before = relay.repliesLost;
  return during(relay.loseReplies, relay.heal, () =>
    hold(eventually("a reply is lost", () => relay.repliesLost > before || void provoke())),
  );
}

const jumped = ({ clock }, seconds, meanwhile) =>
  during(
    () => clock.set(seconds),
    () => clock.set(0),
    meanwhile,
  );

/**
 * Each kind of fault, by what it strikes. One gets its target, and `hold`, which waits out the fault's seeded time and
 * anything that it is given: mostly, a sign that the fault has taken effect.
 */
function faultsOn({ mongo }, clients, workload) {
  /** Notes the time in which a server can learn nothing, with a host that stays connected through it. */
  async function blackout(node, sever, hold) {
    const probeHost = await clients.newHost();
    const link = await clients.probe(node, probeHost);
    sever();
    const sent = now();
    // A server drops a host after three silent intervals, and must not take refused heartbeats for silence.
    await hold(sleep(4 * HEARTBEAT_MS));
    note({ op: "blackout", urls: [node.server.url, node.frontUrl], probeHost: probeHost.host_id, sent });
    node.back.heal();
    await link.close();
  }

  /** MongoDB aborts when it cannot write. A checkpoint, which it would make within a minute, brings that on. */
  async function outOfSpace(member, meanwhile) {
    const disk = mongo.diskOf(member);
    const { child } = member.process;
    const aborted = () => child.exitCode !== null || child.signalCode || member.command({ fsync: 1 }).then(() => false);
    await during(disk.fill, disk.free, () => eventually("the primary aborts", aborted).then(meanwhile));
    await member.start();
  }

  async function onPrimary(strike, hold) {
    const member = await mongo.primary();
    const target = {
      ...member,
      kill: () => member.process.stop("SIGKILL"),
      signal: (name) => member.process.child.kill(name),
    };
    const successor = async () =>
      (await Promise.all(mongo.members.filter((other) => other !== member).map(({ hello }) => hello()))).some(
        (hello) => hello?.isWritablePrimary,
      );
    await strike(target, () => hold(eventually("another member is primary", successor)));
  }

  return {
    server: {
      "server killed": killed,
      "server crash-loops": (node, hold) => crashLoop(node, hold(sleep(5000), clients.abandonLease())),
      "server frozen": frozen,
      "server's clock jumps": (node, hold, jump) => {
        const shows = async () => isOff(Date.parse((await clients.askAt(node, "server/info", {})).time), jump);
        return jumped(node, jump, () => eventually("the server's clock is off", shows).then(() => hold()));
      },
      "hosts' links cut": ({ front }, hold) => during(front.cut, front.heal, hold),
      "hosts' links half open": ({ front }, hold) => during(front.silence, front.heal, hold),
      "replies to hosts lost": ({ front, frontUrl: url }, hold) =>
        lossy(front, hold, () => clients.askAt({ server: { url } }, "server/info", {}).catch(() => {})),
      "database links cut": (node, hold) => blackout(node, node.back.cut, hold),
      "database links half open": (node, hold) => blackout(node, node.back.silence, hold),
      "change stream unreadable": (node, hold) =>
        blackout(node, node.back.blockChangeStreams, (...signs) => hold(...signs, clients.abandonLease())),
      "database's replies lost": ({ back }, hold) => lossy(back, hold),
    },
    agents: {
      "agents killed": killed,
      "agents frozen": frozen,
      "agents' clock jumps": (group, hold, jump) => {
        const shows = (entry) => entry.group === group.name && isOff(entry.wall, jump);
        return jumped(group, jump, () => seen("the agents' clock is off", shows).then(() => hold()));
      },
      "agents' disk full": (group, hold) => {
        const refused = (entry) => entry.group === group.name && entry.op === "exit" && !entry.refused;
        const meanwhile = () =>
          hold(seen("a new agent cannot save its identity", refused), workload.addAgents(1, [group]));
        return during(group.disk.fill, group.disk.free, meanwhile);
      },
      "agents' flows forgotten": (group, hold) => {
        group.link.forgetFlows();
        const since = now();
        const back = ({ op, code, sent, group: name }) =>
          name === group.name && op === "connect" && code === "ok" && sent > since;
        return hold(seen("an agent connects again", back));
      },
      "agents' link slow": ({ link }, hold) =>
        during(
          () => Object.assign(link, SLOW),
          () => Object.assign(link, { roundTripMs: 0, bitsPerSecond: Infinity }),
          () => hold(sleep(2 * HEARTBEAT_MS)),
        ),
    },
    database: {
      "primary killed": (_, hold) => onPrimary(killed, hold),
      "primary frozen": (_, hold) => onPrimary(frozen, hold),
      "primary cut off from the other members": (_, hold) =>
        onPrimary((member, meanwhile) => during(() => mongo.isolate(member), mongo.reconnect, meanwhile), hold),
      "primary's disk full": (_, hold) => onPrimary(outOfSpace, hold),
      "primary steps down": () =>
        eventually("the primary steps down", async () =>
          (await mongo.primary()).command({ replSetStepDown: 5, secondaryCatchUpPeriodSecs: 3 }),
        ),
    },
  };
}

/**
 * Inflicts every kind of fault once a round, in a seeded order, two at a time on different targets. Each strikes a
 * fleet that has just been seen to work, as `lateAgents` more agents join, and a host is revoked during each.
 */
export async function inflictFaults(testbed, clients, workload, { rounds, longestMs, lateAgents, report }) {
  const rng = seededRandom(testbed.seed, "faults");
  const targets = { server: testbed.nodes, agents: testbed.groups, database: [{ name: "the replica set" }] };
  const kinds = Object.entries(faultsOn(testbed, clients, workload)).flatMap(([area, faults]) =>
    Object.entries(faults).map(([kind, inflict]) => ({ area, kind, inflict })),
  );
  const plan = Array.from({ length: rounds }, () => rng.shuffled(kinds))
    .flat()
    .map((fault) => ({
      ...fault,
      target: rng.pick(targets[fault.area]),
      ms: Math.max(1000, rng.below(longestMs)),
      jump: rng.pick(JUMPS),
    }));
  const each = Math.ceil(lateAgents / plan.length);

  async function strike({ area, kind, inflict, target, ms, jump }) {
    const revoke = area === "server" ? await clients.hostToRevokeOn(target) : workload.revokeAgent;
    await seen("agents report results", ({ op, code, group }) => op === "result" && code === "ok" && group, 3);
    await workload.addAgents(each);
    report(`${kind}: ${target.name}${kind.includes("clock") ? `, by ${jump} s` : ""}`);
    const sent = now();
    await inflict(target, (...signs) => Promise.all([sleep(ms), revoke(), ...signs]), jump);
    note({ op: "fault", kind, name: target.name, sent });
  }

  async function lane() {
    while (plan.length > 0) {
      const index = plan.findIndex(({ target }) => !target.hasFault);
      // The other lane has the only target that is left.
      if (index < 0) return;
      const [fault] = plan.splice(index, 1);
      fault.target.hasFault = true;
      await strike(fault);
      fault.target.hasFault = false;
    }
  }
  await Promise.all([lane(), lane()]);
}

/** Cuts every host off at the same moment, for long enough that each has been refused several times. */
export async function cutEveryLink({ nodes }, hosts: number) {
  for (const { front } of nodes) front.cut();
  const sent = now();
  // The agents share a machine, which their first retries saturate. Until those are over, they dial in step.
  await sleep(Math.max(5000, 40 * hosts));
  note({ op: "fault", kind: "every host cut off", sent });
  for (const { front } of nodes) front.heal();
}
