import { join } from "node:path";
import ava, { type ExecutionContext } from "ava";
import { pino } from "pino";
import { runAgent } from "../../../agent/index.ts";
import { fleetOf, newMachine, proxyTo } from "../../support/agent.ts";
import { tempDir, until } from "../../support/process.ts";
import { startServer } from "../../support/server.ts";

const test = ava.serial;
const server = await startServer();
const fleet = fleetOf(server);
ava.after.always(() => server.dispose());

const LOGIN = ["handshake", "connect", "connack", "subscribe", "suback"];
const STEPS = [
  "handshake",
  ...[...LOGIN, "enroll", "enroll reply"],
  ...[...LOGIN, "describe", "devices/list", "describe reply", "devices/list reply"],
  ...["devices/enroll", "devices/enroll", "devices/enroll reply", "devices/enroll reply"],
  ...["heartbeat", "heartbeat reply"],
];

/** An agent that is not to be killed runs in this process, which keeps dozens cheap. Resolves with the host id. */
function survivor(t: ExecutionContext, stateDir: string, joinString?: string) {
  const stop = new AbortController();
  return new Promise<string>((resolve, reject) => {
    const running = runAgent({
      stateDir,
      join: joinString,
      simulated: true,
      log: pino({ level: "silent" }),
      signal: stop.signal,
      onOnline: (host) => resolve(host.host_id),
    }).catch(reject);
    t.teardown(() => {
      stop.abort();
      return running;
    });
  });
}

async function assertJoinedOnce(t: ExecutionContext, tokenId: string, hostId: string) {
  t.like(await fleet.token(tokenId), { state: "used", used_by: hostId });
  t.like(await fleet.host(hostId), { state: "active", online: true });
  t.is((await fleet.deviceIds(hostId)).length, 2);
}

test("the steps below are all that enrollment has", async (t) => {
  const proxy = await proxyTo(t, server);
  await survivor(t, join(tempDir(), "state"), proxy.join((await fleet.newToken()).token));
  // Devices enroll side by side, and heartbeats repeat, so only the first of each kind has a fixed place.
  const names = proxy.steps.map((step) => step.name);
  t.deepEqual(names.slice(0, 14), STEPS.slice(0, 14));
  t.deepEqual([...new Set(names)].sort(), [...new Set(STEPS)].sort());
});

for (const [index, step] of STEPS.entries()) {
  test(`an agent killed before step ${index + 1} (${step}) ends as one host with one token spent`, async (t) => {
    const [machine, proxy, issued] = [newMachine(t), await proxyTo(t, server), await fleet.newToken()];
    const hosts = await fleet.hostCount();
    const held = proxy.holdAt(index);
    const agent = machine.start("--join", proxy.join(issued.token), "--simulated");
    await held;
    await agent.stop("SIGKILL");

    // Without the join string: all that the next start needs was saved before the first step.
    await assertJoinedOnce(t, issued.token_id, await survivor(t, machine.stateDir));
    t.is(await fleet.hostCount(), hosts + 1);
  });
}

test("a server killed at every step, and amid its writes, leaves each agent one host and one token spent", async (t) => {
  const hosts = await fleet.hostCount();
  async function joinUpTo(step: number | string) {
    const [proxy, issued] = [await proxyTo(t, server), await fleet.newToken()];
    const held = proxy.holdAt(step);
    const online = survivor(t, join(tempDir(), "state"), proxy.join(issued.token));
    return { proxy, issued, online, release: await held };
  }
  const parked = await Promise.all([...STEPS.keys()].map(joinUpTo));
  const racing = await Promise.all(Array.from({ length: 12 }, () => joinUpTo("enroll")));

  // The kill comes with the first reply, while the requests behind it are at various points on their way to the disk.
  const firstReply = racing[0].proxy.holdAt("enroll reply");
  const killed = firstReply.then(() => server.stop("SIGKILL"));
  for (const { release } of racing) {
    release();
    await new Promise(setImmediate);
  }
  await killed;
  // A handshake that is held has no link to the server yet, so the kill has not ended it.
  for (const [index, { release }] of parked.entries()) if (STEPS[index] === "handshake") release();
  await server.start();

  for (const { issued, online } of [...parked, ...racing]) await assertJoinedOnce(t, issued.token_id, await online);
  t.is(await fleet.hostCount(), hosts + parked.length + racing.length);
});

test("a server killed at each step of a rotation leaves the host one working secret", async (t) => {
  const hosts = [];
  for (const step of ["rotate", "rotate reply"]) {
    const [machine, proxy] = [newMachine(t), await proxyTo(t, server)];
    const agent = machine.start("--join", proxy.join((await fleet.newToken()).token));
    const hostId = await agent.online();
    const held = proxy.holdAt(step);
    await server.admin.request("hosts/rotate", { host_id: hostId });
    await held;
    hosts.push({ machine, agent, hostId, next: machine.identity().next_secret });
  }
  await server.stop("SIGKILL");
  await server.start();

  for (const { machine, agent, hostId, next } of hosts) {
    await until(async () => machine.identity().next_secret === undefined);
    t.is(machine.identity().secret, next);
    await agent.stop();
    t.is(await machine.visit(), hostId);
    t.false((await fleet.host(hostId)).rotation_requested);
  }
});
