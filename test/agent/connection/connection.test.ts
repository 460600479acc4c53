import { cpSync } from "node:fs";
import ava from "ava";
import { fleetOf, newMachine, occurrences, proxyTo } from "../../support/agent.ts";
import { until } from "../../support/process.ts";
import { startServer } from "../../support/server.ts";

const test = ava.serial;
// With heartbeats this rare, only an answer to the server's probe can show that an agent is alive.
const server = await startServer({ args: ["--heartbeat-seconds", "600"] });
const fleet = fleetOf(server);
ava.after.always(() => server.dispose());

const logins = (proxy) => proxy.named("connect").filter((step) => step.body.username).length;
const refusal = (code) => ({ ok: false, error: { code, message: "No." } });
const fastHeartbeats = { ok: true, result: { heartbeat_ms: 50, state: "active" } };

test("a clone is refused while the first keeps working, and a reset makes it a host of its own", async (t) => {
  const [original, clone, proxy] = [newMachine(t), newMachine(t), await proxyTo(t, server)];
  const first = original.start("--join", proxy.join((await fleet.newToken()).token));
  const hostId = await first.online();
  cpSync(original.stateDir, clone.stateDir, { recursive: true });

  const second = clone.start();
  await second.waitFor(/Another agent is connected.*muster agent reset/);
  await until(async () => logins(proxy) >= 5);
  await second.stop();
  t.is(occurrences(second.output(), "Another agent is connected"), 1);
  t.notRegex(second.output(), /is online/);
  t.notRegex(first.output(), /keeps trying/);
  t.like(await fleet.host(hostId), { online: true, conflict: { address: "127.0.0.1" } });

  t.is((await clone.run("reset")).code, 0);
  t.not(await clone.start().online(), hostId);
  t.true((await fleet.host(hostId)).online);
});

test("an agent notices a dead link, and is not locked out by its old connection", async (t) => {
  const [machine, proxy] = [newMachine(t), await proxyTo(t, server)];
  proxy.answer(({ name }) => (name === "heartbeat" ? fastHeartbeats : undefined));
  const agent = machine.start("--join", proxy.join());
  const hostId = await agent.online();
  proxy.cutLinks();
  proxy.answer(() => undefined);

  await agent.waitFor("has stopped answering");
  await agent.waitFor("Connected to");
  t.like(await fleet.host(hostId), { online: true, conflict: null });
  t.is(logins(proxy), 2);
});

test("an unavailable reply to a heartbeat keeps the link, and an unknown device renews it", async (t) => {
  const [machine, proxy] = [newMachine(t), await proxyTo(t, server)];
  const replies = [fastHeartbeats, fastHeartbeats, ...Array(5).fill(refusal("unavailable")), refusal("not_found")];
  let loginsAtLastRefusal = 0;
  const agent = machine.start("--join", proxy.join(), "--simulated");
  await agent.online();
  // A late reply from the real server would set the real pace again.
  await until(() => proxy.named("heartbeat").length === proxy.named("heartbeat reply").length);
  proxy.answer(({ name }) => {
    if (replies.length === 1) loginsAtLastRefusal = logins(proxy);
    return name === "heartbeat" ? replies.shift() : undefined;
  });
  proxy.push({ type: "probe" });

  await agent.waitFor("Connected to");
  t.is(loginsAtLastRefusal, 1);
  t.is(proxy.named("devices/enroll").length, 4);
});

test("heartbeats and probes do not wait for devices to enroll, and a failed enrollment is repeated", async (t) => {
  const [machine, proxy] = [newMachine(t), await proxyTo(t, server)];
  const replies = { "devices/enroll": { request_id: "never answered" }, heartbeat: fastHeartbeats };
  proxy.answer(({ name }) => replies[name]);
  const stuck = machine.start("--join", proxy.join(), "--simulated");
  await until(async () => proxy.named("heartbeat").length >= 5);
  t.notRegex(stuck.output(), /is online/);
  await stuck.stop();

  replies["devices/enroll"] = refusal("unavailable");
  proxy.steps.length = 0;
  const agent = machine.start("--simulated");
  await until(async () => proxy.named("devices/enroll").length > 0);
  replies["devices/enroll"] = undefined;
  t.is((await fleet.deviceIds(await agent.online())).length, 2);
  t.is(logins(proxy), 1);
});

test("an event of an unknown type is ignored", async (t) => {
  const [machine, proxy] = [newMachine(t), await proxyTo(t, server)];
  await machine.start("--join", proxy.join()).online();
  const beats = proxy.named("heartbeat reply").length;
  proxy.push({ type: "from-the-future" });
  proxy.push({ type: "probe" });
  await until(async () => proxy.named("heartbeat reply").length > beats);
  t.is(logins(proxy), 1);
});

test("a revoked agent says so and exits, then and at every later start", async (t) => {
  const machine = newMachine(t);
  const agent = machine.start("--join", (await fleet.newToken()).join);
  const hostId = await agent.online();
  await server.admin.request("hosts/revoke", { host_id: hostId });
  t.is(await agent.exited, 4);
  t.true(agent.output().includes(`Host ${hostId} has been revoked`));

  const unused = await fleet.newToken();
  for (const args of [[], ["--join", unused.join]]) {
    const { code, stderr } = await machine.run(...args);
    t.is(code, 4);
    t.regex(stderr, /has been revoked.*muster agent reset/);
  }
  t.is((await fleet.token(unused.token_id)).state, "unused");
});

test("an agent waits for a server that is down, whether it has joined or not", async (t) => {
  const [joined, newcomer] = [newMachine(t), newMachine(t)];
  const enrolledAgent = joined.start("--join", (await fleet.newToken()).join);
  const hostId = await enrolledAgent.online();
  const issued = await fleet.newToken();
  await server.stop();
  const waiting = newcomer.start("--join", issued.join);
  await waiting.waitFor("Cannot reach");
  await server.start();

  await Promise.all([waiting.online(), enrolledAgent.waitFor("Connected to")]);
  t.true((await fleet.host(hostId)).online);
  t.is(occurrences(enrolledAgent.output(), "ECONNREFUSED"), 1);
});
