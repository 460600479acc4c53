import { execFileSync } from "node:child_process";
import ava from "ava";
import { Connection } from "../../../client/transport/connection.ts";
import { fleetOf, newMachine, occurrences, proxyTo, SURVIVE_SIZE_LIMIT } from "../../support/agent.ts";
import { until } from "../../support/process.ts";
import { startServer } from "../../support/server.ts";

const test = ava.serial;
const onLinux = process.platform === "linux" ? test : test.skip;
const server = await startServer({ args: ["--heartbeat-seconds", "1"] });
const fleet = fleetOf(server);
ava.after.always(() => server.dispose());

const requestRotation = (hostId) => server.admin.request("hosts/rotate", { host_id: hostId });

async function assertRotated(t, machine, old) {
  await until(async () => machine.identity().secret !== old.secret && !machine.identity().next_secret);
  t.false((await fleet.host(old.host_id)).rotation_requested);
  const credential = { id: old.host_id, secret: old.secret };
  t.like(await t.throwsAsync(Connection.open({ url: server.url, ca: server.ca, scope: "host", credential })), {
    reason: "bad_credential",
  });
}

test("a host rotates its secret when asked, at once or when it next connects", async (t) => {
  const machine = newMachine(t);
  const hostId = await machine.visit("--join", (await fleet.newToken()).join);
  const first = machine.identity();
  await requestRotation(hostId);
  const agent = machine.start();
  await assertRotated(t, machine, first);

  const second = machine.identity();
  await requestRotation(hostId);
  await assertRotated(t, machine, second);
  await agent.stop();
  t.false(agent.output().includes(second.secret));
  t.is(await machine.visit(), hostId);
});

for (const step of ["rotate", "rotate reply"]) {
  test(`an agent killed with its ${step} on the way finishes the same rotation`, async (t) => {
    const [machine, proxy] = [newMachine(t), await proxyTo(t, server)];
    const agent = machine.start("--join", proxy.join());
    const hostId = await agent.online();
    const held = proxy.holdAt(step);
    await requestRotation(hostId);
    await held;
    await agent.stop("SIGKILL");
    const old = machine.identity();

    t.is(await machine.start().online(), hostId);
    await assertRotated(t, machine, old);
    t.is(machine.identity().secret, old.next_secret);
  });
}

test("a rotation that the server could not store is repeated with the same secret", async (t) => {
  const [machine, proxy] = [newMachine(t), await proxyTo(t, server)];
  const unavailable = { ok: false, error: { code: "unavailable", message: "No database." } };
  proxy.answer(({ name }) => (name === "rotate" && proxy.named("rotate").length === 1 ? unavailable : undefined));
  const hostId = await machine.start("--join", proxy.join()).online();
  const old = machine.identity();
  await requestRotation(hostId);
  await assertRotated(t, machine, old);
  const { secret } = machine.identity();
  t.deepEqual(
    proxy.named("rotate").map(({ body }) => body.secret),
    [secret, secret],
  );
});

const limitFiles = (agent, bytes) => execFileSync("prlimit", [`--pid=${agent.child.pid}`, `--fsize=${bytes}:`]);

onLinux("a full disk leaves the old secret working, and the rotation happens once there is room", async (t) => {
  const [machine, proxy] = [newMachine(t, SURVIVE_SIZE_LIMIT), await proxyTo(t, server)];
  const agent = machine.start("--join", proxy.join());
  const hostId = await agent.online();
  const old = machine.identity();
  limitFiles(agent, 0);
  await requestRotation(hostId);
  await agent.waitFor("Cannot save");
  const beats = proxy.named("heartbeat reply").length;
  await until(async () => proxy.named("heartbeat reply").length >= beats + 2);
  t.deepEqual(proxy.named("rotate"), []);
  t.deepEqual(machine.identity(), old);
  t.is(occurrences(agent.output(), "Cannot save"), 1);

  limitFiles(agent, "unlimited");
  await assertRotated(t, machine, old);
});

onLinux("a disk that fills after the server has the new secret locks nobody out", async (t) => {
  const [machine, proxy] = [newMachine(t, SURVIVE_SIZE_LIMIT), await proxyTo(t, server)];
  const agent = machine.start("--join", proxy.join());
  const hostId = await agent.online();
  const old = machine.identity();
  const held = proxy.holdAt("rotate reply");
  await requestRotation(hostId);
  const release = await held;
  limitFiles(agent, 0);
  release();
  await agent.waitFor("Cannot save");
  await agent.stop("SIGKILL");

  t.is(await machine.start().online(), hostId);
  await assertRotated(t, machine, old);
});
