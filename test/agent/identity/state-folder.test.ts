import { chmodSync, existsSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import ava from "ava";
import { fleetOf, newMachine, SURVIVE_SIZE_LIMIT } from "../../support/agent.ts";
import { finished, freePort, MAIN, runMuster, spawnProgram } from "../../support/process.ts";
import { startServer } from "../../support/server.ts";

const test = ava.serial;
const server = await startServer();
const fleet = fleetOf(server);
const openJoin = (await server.admin.request("server/info", {})).join;
ava.after.always(() => server.dispose());

const FULL_DISK = ["sh", "-c", 'ulimit -f 0 && exec "$@"', "sh"];
// Root obeys a folder's mode only once it has given up the right not to.
const OBEYING_MODES = process.getuid?.() === 0 ? ["setpriv", "--bounding-set=-dac_override"] : ["env"];

function runUnder([program, ...wrapper]: string[], args: string[]) {
  const command = [...wrapper, process.execPath, MAIN, "agent", ...args];
  return finished(spawnProgram(program, command, { env: SURVIVE_SIZE_LIMIT }));
}

test("a second agent, or a reset, is refused while an agent has the folder", async (t) => {
  const machine = newMachine(t);
  const agent = machine.start("--join", openJoin);
  const hostId = await agent.online();
  for (const args of [[], ["reset"]]) {
    const { code, stderr } = await machine.run(...args);
    t.is(code, 1);
    t.true(stderr.includes(`Another Muster agent (process ${agent.child.pid})`));
  }
  t.is(machine.identity().host_id, hostId);
  t.like(await fleet.host(hostId), { online: true, conflict: null });
});

test("a damaged, newer or missing identity is named, spends no token and is never replaced", async (t) => {
  const machine = newMachine(t);
  const hostId = await machine.visit("--join", openJoin, "--simulated");
  const issued = await fleet.newToken();
  const text = readFileSync(machine.identityFile, "utf8");
  const { secret, instance_id, ...rest } = machine.identity();

  for (const [content, message] of [
    ["", /identity\.json is damaged \(it is empty\).*muster agent reset/],
    [text.slice(0, text.indexOf(secret) + secret.length), /is damaged \(it is not JSON\)/],
    ["null", /is damaged/],
    [JSON.stringify(rest), /is damaged \(instance_id/],
    [text.replace("BEGIN CERTIFICATE-----\\nM", "BEGIN CERTIFICATE-----\\nX"), /is damaged \(server/],
    [text.replace('"format": 1', '"format": 2'), /has format 2.*Upgrade Muster/],
  ] as const) {
    writeFileSync(machine.identityFile, content);
    const { code, stderr } = await machine.run("--join", issued.join);
    t.is(code, 1);
    t.regex(stderr, message);
    t.false(stderr.includes(secret.slice(-8)));
    t.is(readFileSync(machine.identityFile, "utf8"), content);
  }

  rmSync(machine.identityFile);
  t.regex((await machine.run("--join", issued.join)).stderr, /identity\.json is missing.*recovery token/);
  t.false(existsSync(machine.identityFile));
  t.is((await fleet.token(issued.token_id)).state, "unused");

  writeFileSync(machine.identityFile, `\uFEFF${text.replaceAll("\n", "\r\n")}`);
  t.is(await machine.visit(), hostId);
});

test("a full or read-only disk is named, and spends no token", async (t) => {
  const machine = newMachine(t);
  const issued = await fleet.newToken();
  const args = ["--state-dir", machine.stateDir, "--join", issued.join];

  mkdirSync(machine.stateDir, { mode: 0o500 });
  const readOnly = await runUnder(OBEYING_MODES, args);
  t.is(readOnly.code, 1);
  t.regex(readOnly.stderr, /cannot write to .*Make it writable/);
  t.regex((await runUnder(OBEYING_MODES, ["doctor", ...args])).stdout, /FAIL +folder/);

  chmodSync(machine.stateDir, 0o700);
  const full = await runUnder(FULL_DISK, args);
  t.is(full.code, 1);
  t.regex(full.stderr, /Cannot save .*identity\.json.*Free some space/);
  t.regex((await runUnder(FULL_DISK, ["doctor", ...args])).stdout, /FAIL +folder/);
  t.deepEqual(readdirSync(machine.stateDir), ["agent.lock"]);
  t.is((await fleet.token(issued.token_id)).state, "unused");

  t.is(await machine.visit("--join", issued.join), (await fleet.token(issued.token_id)).used_by);
});

test("an agent on other hardware stops, until it is told that it is the same host", async (t) => {
  const machine = newMachine(t);
  machine.setSerial("OLD-1");
  const hostId = await machine.visit("--join", openJoin);
  machine.setSerial("NEW-2");
  const { code, stderr } = await machine.run();
  t.is(code, 1);
  t.regex(stderr, /other hardware.*OLD-1.*NEW-2.*muster agent reset.*--same-host/);
  t.true(stderr.includes(`--state-dir ${machine.stateDir}`));

  t.is(await machine.visit("--same-host"), hostId);
  t.is(await machine.visit(), hostId);
});

test("a reset keeps the old identity in a backup, and the server for the next start", async (t) => {
  const machine = newMachine(t);
  const hostId = await machine.visit("--join", (await fleet.newToken()).join, "--simulated");
  const old = machine.identity();
  const { stdout } = await runMuster(["agent", "--state-dir", machine.stateDir, "reset"]);
  t.true(stdout.includes(`(${hostId}) is kept in ${machine.identityFile}.backup-1`));
  t.deepEqual(JSON.parse(readFileSync(`${machine.identityFile}.backup-1`, "utf8")), old);
  t.deepEqual(machine.identity(), { format: 1, reset: true, server: old.server });

  const newId = await machine.visit("--simulated");
  t.not(newId, hostId);
  t.is((await fleet.host(newId)).state, "pending");
  t.is((await fleet.deviceIds(newId)).length, 2);
});

test("a reset clears the way after a damaged identity, and overwrites no backup", async (t) => {
  const machine = newMachine(t);
  t.regex((await machine.run("reset")).stderr, /no identity in .* to reset/);
  for (const damage of ["first", "second"]) {
    await machine.visit("--join", openJoin, "--simulated");
    writeFileSync(machine.identityFile, damage);
    t.regex((await machine.run("reset")).stdout, /Start the agent with --join/);
  }
  t.is(readFileSync(`${machine.identityFile}.backup-1`, "utf8"), "first");
  t.is(readFileSync(`${machine.identityFile}.backup-2`, "utf8"), "second");
  t.like(await machine.run("reset", "--join", openJoin), { code: 2 });
});

test("doctor passes a healthy host without disturbing its agent", async (t) => {
  const machine = newMachine(t);
  const hostId = await machine.start("--join", openJoin).online();
  const before = await fleet.host(hostId);
  const { code, stdout } = await machine.run("doctor");
  t.is(code, 0, stdout);
  for (const check of ["clock", "folder", "identity", "server"]) t.regex(stdout, new RegExp(`ok +${check}`));
  t.deepEqual(await fleet.host(hostId), before);
});

test("doctor names what is wrong, and changes nothing", async (t) => {
  const machine = newMachine(t);
  const failures = async (...args) => {
    const { code, stdout } = await machine.run("doctor", "--json", ...args);
    t.is(code, 1);
    return JSON.parse(stdout).flatMap(({ ok, check, message }) => (ok ? [] : `${check}: ${message}`));
  };
  const unreachable = openJoin.replace(/\/\/[^/]+/, `//127.0.0.1:${await freePort()}`);
  t.regex((await failures("--join", unreachable)).join(), /^server: Cannot reach/);
  t.false(existsSync(machine.stateDir));

  await machine.visit("--join", openJoin);
  chmodSync(machine.identityFile, 0o644);
  t.regex((await failures()).join(), /^identity: .*open to other users/);
});
