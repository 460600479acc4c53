// Agents in the foreground. test/platforms has the service, under real systemd.
import * as fs from "node:fs";
import { join } from "node:path";
import test from "ava";
import { pinnedServer, pinServer } from "../../../agent/upgrade/pinned-server.ts";
import { fingerprintOf } from "../../../client/transport/pinning.ts";
import { parseJoinString } from "../../../schemas/protocol/join-string.ts";
import { Installation } from "../../../system/releases/installation.ts";
import { version } from "../../../system/version.ts";
import { fleetOf, newMachine } from "../../support/agent.ts";
import { bareMachine, makeOutdated, sabotage } from "../../support/installed.ts";
import { finished, spawnMuster, tempDir, until } from "../../support/process.ts";
import { awaiting, BOARD, EXEC, newLab, sh } from "../../support/real-host.ts";
import { startServer } from "../../support/server.ts";
import { smallDisk } from "../../support/small-disk.ts";

const server = await startServer({ args: ["--heartbeat-seconds", "1"] });
const fleet = fleetOf(server);
test.after.always(() => server.dispose());

const template = tempDir();
test.before(async (t) => {
  const line = (await server.cli("installer")).stdout;
  t.is((await bareMachine({ teardown() {} }, undefined, template).run(line)).code, 0);
});

/** A running agent of another version than the server's. Its programs may write to all that its user can. */
async function outdatedHost(t, name: string, { site = name, allowed = true, env = {} } = {}) {
  const machine = bareMachine(t);
  const { installation, home, prefix } = machine;
  fs.cpSync(join(template, "lib"), join(prefix, "lib"), { recursive: true, verbatimSymlinks: true });
  const old = makeOutdated(installation);
  const config = { devices: [BOARD], actions: [EXEC], sandbox: { write: ["~", prefix] }, remote_upgrade: allowed };
  fs.writeFileSync(join(home, "agent.yaml"), JSON.stringify(config));
  const settings = { PATH: process.env.PATH, MUSTER_CONFIG: join(home, "agent.yaml"), MUSTER_NAME: name, ...env };
  const muster = (words: string, more = {}) =>
    machine.sh(`exec node ${installation.pathOf("current")}/dist/cli/main.js ${words}`, { ...settings, ...more });
  const agent = muster("agent", { MUSTER_JOIN: (await fleet.newToken({ labels: { site } })).join });
  const hostId = await agent.online();
  const view = () => fleet.host(hostId);
  const start = (script: string) =>
    server.admin.request("tasks/submit", { action: "exec", selector: `site=${site}`, params: { argv: sh(script) } });
  const releases = () => fs.readdirSync(join(installation.home, "releases")).sort();
  return { ...machine, old, agent, hostId, view, muster, start, releases };
}

const stateOf = async ({ task_id }) => (await server.admin.request("tasks/get", { task_id })).state;
const reaches = (task, state: string) => until(async () => (await stateOf(task)) === state, `a task that is ${state}`);
const rollOut = (...words: string[]) => server.cli("hosts", "upgrade", ...words, "--yes", "--json");
const resultsOf = ({ stdout }) => Object.fromEntries(JSON.parse(stdout).map(({ name, result }) => [name, result]));

test("an upgrade waits for the host's work, holds new work back, and goes on after a kill", async (t) => {
  const host = await outdatedHost(t, "busy");
  const intruder = await host.start(`echo >>${host.installation.pathOf("current")}/dist/cli/main.js`);
  await reaches(intruder, "failed");
  const running = await host.start(`touch ~/began; ${awaiting("go")}`);
  await until(() => fs.existsSync(join(host.home, "began")));
  const rollout = rollOut("site=busy");
  await until(async () => (await host.view()).problems.some(({ kind }) => kind === "upgrade"));
  const queued = await host.start("true");
  t.is(host.installation.versionAt("next"), version);
  t.is((await host.view()).agent_version, host.old);

  fs.writeFileSync(join(host.home, "go"), "");
  await until(() => host.installation.versionAt("trial"));
  await host.agent.killAll();
  t.deepEqual([await stateOf(running), await stateOf(queued)], ["succeeded", "queued"]);
  const again = host.muster("agent");
  t.deepEqual(resultsOf(await rollout), { busy: "upgraded" });
  t.like(await host.view(), { agent_version: version, upgrade: { allowed: true, requested: null, failure: null } });
  await reaches(queued, "succeeded");
  t.is(host.installation.versionAt("current"), version);
  t.is(await again.stop(), 0);
});

test("an upgrade that waits for work is called off by --cancel, or when the config stops allowing it", async (t) => {
  const host = await outdatedHost(t, "held");
  await host.start(`touch ~/began; ${awaiting("go")}`);
  await until(() => fs.existsSync(join(host.home, "began")));
  const config = join(host.home, "agent.yaml");
  const forbid = () =>
    fs.writeFileSync(config, fs.readFileSync(config, "utf8").replace('upgrade":true', 'upgrade":false'));
  const waiting = async () => (await host.view()).problems.some(({ kind }) => kind === "upgrade");
  const cancel = () => server.cli("hosts", "upgrade", "site=held", "--cancel");
  for (const [callOff, reason] of [
    [cancel, /was cancelled/],
    [forbid, /no longer allows/],
  ]) {
    const rollout = rollOut("held");
    await until(waiting);
    await callOff();
    t.regex((await rollout).stdout, reason);
    await until(async () => !(await waiting()));
    t.deepEqual([host.installation.upgrading, host.installation.active], [false, host.old]);
  }
  t.is((await cancel()).code, 0);
  t.like(await host.view(), { agent_version: host.old, upgrade: { allowed: false, requested: null, failure: null } });
});

test("root's pin leaves a replaced CA without waiting for an upgrade", async (t) => {
  const own = await startServer({ args: ["--heartbeat-seconds", "1"] });
  t.teardown(() => own.dispose());
  const { join: MUSTER_JOIN } = await fleetOf(own).newToken();
  const { installation, prefix, sh } = bareMachine(t);
  fs.cpSync(join(template, "lib"), join(prefix, "lib"), { recursive: true, verbatimSymlinks: true });
  await pinServer(installation, parseJoinString(MUSTER_JOIN));
  await sh(`exec node ${installation.pathOf("current")}/dist/cli/main.js agent`, { MUSTER_JOIN }).online();
  const { fingerprint } = await own.admin.request("ca/rotate", {});
  await until(() => pinnedServer(installation).fingerprint === fingerprint);
  t.false(installation.upgrading);
});

test("agent upgrade does not let another user's state folder choose the code", async (t) => {
  const stateDir = tempDir();
  fs.chownSync(stateDir, 65_534, 65_534);
  const { stderr } = await bareMachine(t).run(`${template}/bin/muster agent upgrade --state-dir ${stateDir}`);
  t.regex(stderr, /is another user's/);
});

test("a release that does not come online is rolled back, and stops the rollout", async (t) => {
  const broken = sabotage("process.exit(7);");
  const env = { ...broken.env, MUSTER_TRIAL_TIME: "2s" };
  const [first, second] = await Promise.all([
    outdatedHost(t, "bad-1", { site: "bad", env }),
    outdatedHost(t, "bad-2", { site: "bad", allowed: false }),
  ]);
  const refused = await rollOut("bad-2");
  t.deepEqual([refused.code, resultsOf(refused)], [1, { "bad-2": "skipped" }]);
  await t.throwsAsync(server.admin.request("hosts/upgrade", { host_id: second.hostId }), { message: /does not allow/ });
  const config = join(second.home, "agent.yaml");
  fs.writeFileSync(config, JSON.stringify({ ...JSON.parse(fs.readFileSync(config, "utf8")), remote_upgrade: true }));
  await until(async () => (await second.view()).upgrade.allowed);

  const rollout = await rollOut("site=bad");
  t.deepEqual([rollout.code, resultsOf(rollout)], [1, { "bad-1": "failed", "bad-2": "not started" }]);
  t.like(await first.view(), { online: true, agent_version: first.old, problems: [] });
  t.regex((await server.cli("hosts", "show", "bad-1")).stdout, /Upgrade +failed: The new agent did not come online/);
  await until(() => first.releases().length === 1);
  t.deepEqual(second.releases(), [second.old]);

  // A version that came some other way ends the failure.
  await first.agent.killAll();
  fs.renameSync(first.installation.folderOf(first.old), first.installation.folderOf(version));
  const other = makeOutdated(first.installation, "other");
  first.muster("agent");
  await until(async () => (await first.view()).agent_version === other);
  t.is((await first.view()).upgrade.failure, null);
});

test("agent upgrade takes the server's version whatever the config allows, which a request alone cannot", async (t) => {
  const host = await outdatedHost(t, "manual", { allowed: false });
  const { sha256 } = await server.admin.request("server/release", {});
  const request = { id: "made-up", version, sha256, url: server.url, fingerprint: fingerprintOf(server.ca) };
  fs.writeFileSync(join(host.stateDir, "upgrade-request.json"), JSON.stringify(request));
  t.regex((await finished(host.muster("agent upgrade --requested"))).stderr, /does not have `remote_upgrade: true`/);
  t.deepEqual(host.releases(), [host.old]);

  const { code, stdout, stderr } = await finished(host.muster("agent upgrade"));
  t.is(code, 0, stderr);
  t.true(stdout.endsWith(`The agent is online with version ${version}.\n`));
  t.is((await host.view()).agent_version, version);
  t.regex((await finished(host.muster("agent upgrade"))).stdout, /has the server's version/);

  // The new agent is a child of the old process, and must not outlive it.
  await host.agent.stop("SIGKILL");
  await until(async () => !(await host.view()).online);
});

test("a full disk leaves the old release whole, and a rollback needs no space", async (t) => {
  const [disk, machine] = [await smallDisk(t, 40), newMachine(t)];
  await machine.visit("--join", (await fleet.newToken()).join);
  fs.cpSync(join(template, "lib/muster"), disk.outside("muster"), { recursive: true, verbatimSymlinks: true });
  const installation = new Installation(disk.outside("muster"));
  const old = makeOutdated(installation);
  const main = join(disk.path, "muster/current/dist/cli/main.js");
  const upgrade = (...flags) =>
    finished(disk.spawn([process.execPath, main, "agent", "upgrade", "--state-dir", machine.stateDir, ...flags]));
  const releases = () => fs.readdirSync(disk.outside("muster/releases"));
  t.regex((await upgrade()).stderr, /Cannot write to .*ENOSPC/);
  t.deepEqual([releases(), installation.active, installation.upgrading], [[old], old, false]);

  fs.mkdirSync(installation.folderOf(version));
  installation.point("next", version);
  disk.keepFull();
  t.regex((await upgrade("--requested")).stdout, /The agent is not running. It tries/);
  t.is(installation.active, version);
  t.regex((await upgrade("--requested", "--trial-time", "1ms")).stderr, /the old one runs again/);
  t.deepEqual([releases(), installation.active, installation.upgrading], [[old], old, false]);
});

test("drain --wait returns once the host's work has ended", async (t) => {
  const lab = await newLab(t, server);
  const task = await lab.start(`echo $$ >~/pid; ${awaiting("go")}`);
  await lab.pid();
  const drain = spawnMuster(["hosts", "drain", lab.hostId, "--wait", "--profile", server.profilePath]);
  await drain.waitFor("1 unfinished");
  lab.touch("go");
  t.is(await drain.exited, 0);
  t.is(await stateOf(task), "succeeded");
});
