import { existsSync, readFileSync, rmSync, statSync } from "node:fs";
import { hostname } from "node:os";
import { join } from "node:path";
import ava from "ava";
import { hasIdentity } from "../../../agent/index.ts";
import { formatJoinString, parseJoinString } from "../../../schemas/protocol/join-string.ts";
import { fleetOf, newMachine, proxyTo, writeTree } from "../../support/agent.ts";
import { freePort, until } from "../../support/process.ts";
import { startServer } from "../../support/server.ts";

const test = ava.serial;
const server = await startServer();
const fleet = fleetOf(server);
const openJoin = (await server.admin.request("server/info", {})).join;
ava.after.always(() => server.dispose());

test("a join string is all that a host needs, and only once", async (t) => {
  const machine = newMachine(t);
  machine.setSerial("PF3K9X1");
  const issued = await fleet.newToken();
  const agent = machine.start("--join", issued.join, "--name", "bench-1", "--label", "site=a=b", "--simulated");
  const hostId = await agent.online();

  const host = await fleet.host(hostId);
  t.like(host, { name: "bench-1", state: "active", online: true, hostname: hostname(), hardware_serial: "PF3K9X1" });
  t.is(host.labels.site, "a=b");
  t.is((await server.admin.request("devices/list", { host_id: hostId, online: true })).items.length, 2);
  t.is(statSync(machine.identityFile).mode & 0o777, 0o600);
  t.false(readFileSync(machine.identityFile, "utf8").includes(issued.token));
  t.false(agent.output().includes(issued.token) || agent.output().includes(machine.identity().secret));
  t.true(await hasIdentity(machine.stateDir));
  await agent.stop();
  t.is(await agent.exited, 0);

  t.is(await machine.visit(), hostId);
});

test("an agent that died before saving the reply repeats its request and gets the original host id", async (t) => {
  const [machine, proxy] = [newMachine(t), await proxyTo(t, server)];
  const issued = await fleet.newToken();
  const held = proxy.holdAt("enroll reply");
  const agent = machine.start("--join", proxy.join(issued.token), "--name", "bench-2", "--label", "site=berlin");
  await held;
  await agent.stop("SIGKILL");
  const original = (await fleet.token(issued.token_id)).used_by;
  t.is(machine.identity().host_id, undefined);

  t.is(await machine.visit(), original);
  const [first, ...retries] = proxy.named("enroll");
  t.deepEqual(retries, [first]);
});

test("an agent restarted with its state intact is the same host, and spends no token", async (t) => {
  const [machine, proxy] = [newMachine(t), await proxyTo(t, server)];
  const [first, second] = [await fleet.newToken(), await fleet.newToken()];
  const hostId = await machine.visit("--join", proxy.join(first.token));

  t.is(await machine.visit("--join", proxy.join(first.token)), hostId);
  t.is(proxy.named("enroll").length, 1);
  t.is(await machine.visit("--join", proxy.join(second.token)), hostId);
  t.is((await fleet.token(second.token_id)).state, "unused");
  t.is(machine.identity().token, undefined);
});

test("a host without a token says that it is pending, and a token later admits it", async (t) => {
  const machine = newMachine(t);
  const agent = machine.start("--join", openJoin);
  const hostId = await agent.online();
  t.true(agent.output().includes(`muster hosts approve ${hostId}`));
  await agent.stop();

  const refused = machine.start("--join", `${openJoin}/not-a-token-of-this-server`);
  t.is(await refused.online(), hostId);
  await refused.waitFor("token was refused");
  await refused.stop();

  t.is(await machine.visit("--join", (await fleet.newToken()).join), hostId);
  t.is((await fleet.host(hostId)).state, "active");
});

test("a refused token ends the first join, and a new join string then works", async (t) => {
  const [other, machine] = [newMachine(t), newMachine(t)];
  const spent = await fleet.newToken();
  await other.visit("--join", spent.join);
  const hosts = await fleet.hostCount();

  for (const [args, advice] of [
    [["--join", `${openJoin}/not-a-token-of-this-server`], /unknown, expired or cancelled.*muster token create/],
    [["--join", spent.join], /Another machine has spent the token/],
    // A restart without the string must not fall back to registering.
    [[], /Another machine has spent the token/],
  ] as const) {
    const { code, stderr } = await machine.run(...args);
    t.is(code, 4);
    t.regex(stderr, advice);
  }
  t.false(await hasIdentity(machine.stateDir));
  t.is(await fleet.hostCount(), hosts);
  t.is((await fleet.host(await machine.visit("--join", (await fleet.newToken()).join))).state, "active");
});

for (const [code, advice] of [
  ["registration_closed", /by token only/],
  ["credential_mismatch", /muster agent reset/],
] as const) {
  test(`${code} ends the first join with the next step`, async (t) => {
    const [machine, proxy] = [newMachine(t), await proxyTo(t, server)];
    proxy.answer(() => ({ ok: false, error: { code, message: "No." } }));
    const result = await machine.run("--join", proxy.join());
    t.is(result.code, 4);
    t.regex(result.stderr, advice);
  });
}

test("a busy server is asked again, with the identical request", async (t) => {
  const [machine, proxy] = [newMachine(t), await proxyTo(t, server)];
  const refusals = [{ code: "rate_limited", retry_after_ms: 50 }, { code: "unavailable" }];
  proxy.answer(() => (refusals.length ? { ok: false, error: { ...refusals.shift(), message: "Later." } } : undefined));
  await machine.visit("--join", proxy.join((await fleet.newToken()).token));
  const [first, ...retries] = proxy.named("enroll");
  t.deepEqual(retries, [first, first]);
});

test("the wrong server gets no secret, and the right join string still works", async (t) => {
  const [machine, impostor] = [newMachine(t), await proxyTo(t, server)];
  const issued = await fleet.newToken();
  const misled = formatJoinString({ ...parseJoinString(issued.join), urls: [impostor.url] });
  const { code, stderr } = await machine.run("--join", misled);
  t.is(code, 1);
  t.regex(stderr, /not the one that issued this join string/);
  t.deepEqual(impostor.steps, [{ name: "handshake" }]);

  const foreign = formatJoinString({ ...parseJoinString(issued.join), fingerprint: "0".repeat(64) });
  t.is((await machine.run("--join", foreign)).code, 1);
  const hostId = await machine.visit("--join", issued.join);
  t.is((await fleet.token(issued.token_id)).used_by, hostId);
});

test("a server that takes over the address after the join gets no secret", async (t) => {
  const [machine, proxy] = [newMachine(t), await proxyTo(t, server)];
  await machine.visit("--join", proxy.join());
  await proxy.changeCertificate();
  proxy.steps.length = 0;
  await machine.start().waitFor("no valid certificate from the trusted CA");
  await until(async () => proxy.steps.length >= 2);
  t.true(proxy.steps.every(({ name }) => name === "handshake"));
});

test("a join string for another CA never replaces the identity", async (t) => {
  const [machine, other] = [newMachine(t), await proxyTo(t, server)];
  const hostId = await machine.visit("--join", openJoin);
  const before = machine.identity();
  const { code, stderr } = await machine.run("--join", other.join());
  t.is(code, 1);
  t.regex(stderr, new RegExp(`${hostId}.*another CA.*muster agent reset`));
  t.deepEqual(machine.identity(), before);
  // It only looks whether this is its own server, in a rotation of the CA.
  t.true(other.steps.every(({ name }) => name === "handshake"));
});

test("a secret that one server may have seen is never sent to another", async (t) => {
  const [machine, first] = [newMachine(t), await proxyTo(t, server)];
  await machine.run("--join", first.join("not-a-token-of-this-server"));
  await machine.visit("--join", openJoin);
  const seen = first.named("enroll")[0].body.secret;
  t.not(machine.identity().secret, seen);
  t.true(readFileSync(`${machine.identityFile}.backup-1`, "utf8").includes(seen));
});

test("a join string for the same CA updates the addresses, and each is tried", async (t) => {
  const [machine, stranger] = [newMachine(t), await proxyTo(t, server)];
  const hostId = await machine.visit("--join", openJoin);
  const urls = [`mqtts://127.0.0.1:${await freePort()}`, stranger.url, server.url];
  t.is(await machine.visit("--join", formatJoinString({ ...parseJoinString(openJoin), urls })), hostId);
  t.deepEqual(machine.identity().server.urls, urls);
});

test("a recovery token gives a reimaged machine its old ids, and ends the old secret", async (t) => {
  const [old, reimaged] = [newMachine(t), newMachine(t)];
  const hostId = await old.visit("--join", (await fleet.newToken()).join, "--simulated");
  const devices = await fleet.deviceIds(hostId);
  t.is(devices.length, 2);

  t.is(await reimaged.visit("--join", (await fleet.newToken({ recovers: hostId })).join, "--simulated"), hostId);
  t.deepEqual(await fleet.deviceIds(hostId), devices);

  const before = old.identity();
  await old.start().waitFor("recovered on another machine");
  t.deepEqual(old.identity(), before);
});

test("a token that makes an enrolled machine another host says so, and keeps the old identity", async (t) => {
  const [machine, proxy] = [newMachine(t), await proxyTo(t, server)];
  const formerId = await machine.visit("--join", proxy.join());
  const admitted = { ok: true, result: { host_id: "h_other", state: "active" } };
  proxy.answer(({ name }) => (name === "enroll" ? admitted : undefined));
  const agent = machine.start("--join", proxy.join("a-token-of-a-restored-server"));
  await agent.waitFor(`made this machine h_other. Its identity as ${formerId} is kept`);
  await until(() => machine.identity().host_id === "h_other");
  t.is(JSON.parse(readFileSync(`${machine.identityFile}.backup-1`, "utf8")).host_id, formerId);
});

test("an agent whose device mappings are gone gets the original ids", async (t) => {
  const machine = newMachine(t);
  const hostId = await machine.visit("--join", openJoin, "--simulated");
  const devices = await fleet.deviceIds(hostId);
  rmSync(join(machine.stateDir, "devices.json"));
  await machine.start("--simulated").online();
  const { items } = await server.admin.request("devices/list", { host_id: hostId, online: true });
  t.deepEqual(items.map((device) => device.device_id).sort(), devices);
});

test("bad settings are named before any token is spent", async (t) => {
  const machine = newMachine(t);
  const issued = await fleet.newToken();
  for (const [args, message] of [
    [[], /has not joined a server.*--join/],
    [["--join", issued.join.slice(0, 40)], /join string is not of the form/],
    [["--join", issued.join, "--label", "site"], /key=value/],
    [["--join", issued.join, "--label", "$where=1"], /Correct --name or --label/],
  ] as const) {
    const { code, stderr } = await machine.run(...args);
    t.not(code, 0);
    t.regex(stderr, message);
  }
  t.false(existsSync(machine.identityFile));

  writeTree(machine.hardwareRoot, { "bad.yaml": "devices: [" });
  const { code, stderr } = await machine.run("--join", issued.join, "--config", join(machine.hardwareRoot, "bad.yaml"));
  t.is(code, 1);
  t.regex(stderr, /bad\.yaml/);
  t.is((await fleet.token(issued.token_id)).state, "unused");
});
