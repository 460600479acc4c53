import * as fs from "node:fs";
import { join } from "node:path";
import test from "ava";
import { Installation } from "../../../system/releases/installation.ts";
import { version } from "../../../system/version.ts";
import { fleetOf, writeTree } from "../../support/agent.ts";
import { CHECKOUT, deployed, run, settingsOf, spawnWithMounts, testWithMounts } from "../../support/deploy.ts";
import { makeOutdated } from "../../support/installed.ts";
import { finished, runMuster, tempDir, until } from "../../support/process.ts";
import { startServer } from "../../support/server.ts";

const UNIT = "etc/systemd/system/muster-agent.service";
const STATE = "var/lib/muster-agent";
const FINGERPRINT = "ab".repeat(32);
const TOKEN = "f3a9c1d07be24455a1c09e7d5b3f8e62";
const SERVER = `muster://127.0.0.1:1,[::1]:1/${FINGERPRINT}`;
const JOIN = `${SERVER}/${TOKEN}`;

let server;
let fleet;
test.before(async () => {
  server = await startServer();
  fleet = fleetOf(server);
});
test.after.always(() => server?.dispose());

const read = (...path) => fs.readFileSync(join(...path), "utf8");
const modeOf = (...path) => fs.statSync(join(...path)).mode & 0o777;
const filesHolding = async (root, text) =>
  (await run("grep", ["-rlF", "-e", text, "."], { cwd: root })).stdout.split("\n").filter(Boolean);

/**
 * A host whose /etc, /var/lib, /boot, /run and /usr/local/bin are folders of this test. No systemd runs: `systemctl`
 * and `udevadm` only record their arguments, and `boot` runs the unit's own commands as its own user.
 */
function newHost(t, image?) {
  const root = tempDir();
  if (image) fs.cpSync(image, root, { recursive: true, verbatimSymlinks: true });
  const record = '#!/bin/sh\necho "$(basename "$0") $*" >>/run/calls\n';
  for (const folder of ["etc", "var/lib", "boot/firmware", "run/systemd/system", "mnt/muster", "usr/local/lib"]) {
    fs.mkdirSync(join(root, folder), { recursive: true });
  }
  writeTree(root, {
    "run/calls": "",
    "usr/local/bin/node": "",
    "usr/local/bin/udevadm": record,
    "usr/local/bin/systemctl": `${record}[ $1 != restart ] || timeout 60 sh -c 'until [ -e /run/state ]; do sleep 0.05; done'
      [ $1 != show ] || cat /run/state`,
  });
  for (const tool of ["udevadm", "systemctl"]) fs.chmodSync(join(root, "usr/local/bin", tool), 0o755);
  fs.symlinkSync("/mnt/muster/dist/cli/main.js", join(root, "usr/local/bin/muster"));
  const mounts = [
    [CHECKOUT, join(root, "mnt/muster")],
    [process.execPath, join(root, "usr/local/bin/node")],
    ...["mnt", "usr/local/bin", "usr/local/lib", "var/lib", "boot", "run", "etc"].map((folder) => [
      join(root, folder),
      `/${folder}`,
    ]),
  ];

  function start(argv, env = {}) {
    const program = spawnWithMounts(mounts, argv, { cwd: "/", env: { PATH: "/usr/local/bin:/usr/bin:/bin", ...env } });
    t.teardown(() => program.stop("SIGKILL"));
    return program;
  }

  async function boot() {
    const unit = read(root, UNIT);
    const [user] = settingsOf(unit, "User");
    const env = Object.fromEntries(settingsOf(unit, "Environment").map((setting) => setting.split("=")));
    const state = `/var/lib/${settingsOf(unit, "StateDirectory")}`;
    await start(["install", "-d", "-m", "700", "-o", user, "-g", user, state]).exited;
    const before = await finished(start(["sh", "-c", settingsOf(unit, "ExecStartPre")[0].replace(/^-\+/, "")], env));
    const asUser = `exec setpriv --reuid ${user} --regid ${user} --init-groups --no-new-privs`;
    const agent = start(["sh", "-c", `${asUser} ${settingsOf(unit, "ExecStart")}`], env);
    const online = async () => (await agent.waitFor(/Host (\w+) is online/))[1];
    const restarts = async () => !settingsOf(unit, "RestartPreventExitStatus")[0].includes(await agent.exited);
    return { ...agent, before, online, restarts };
  }

  /** Runs `muster agent install` or an install line, and boots the service when it asks for that. */
  async function install(args, { stays = true, line = "" } = {}) {
    writeTree(root, { "run/calls": "" });
    fs.rmSync(join(root, "run/state"), { force: true });
    const installer = start(line ? ["sh", "-c", line] : ["muster", "agent", "install", ...args]);
    await until(() => {
      if (installer.child.exitCode !== null) throw new Error(installer.output());
      return read(root, "run/calls").includes("restart");
    });
    const agent = await boot();
    if (!stays) await agent.exited;
    writeTree(root, { "run/state.new": stays ? "running" : "failed" });
    fs.renameSync(join(root, "run/state.new"), join(root, "run/state"));
    return { ...(await finished(installer)), agent };
  }

  return { root, start, boot, install, muster: (...args) => finished(start(["muster", ...args])) };
}

testWithMounts("an installed agent joins as its own user, works, and is not restarted once revoked", async (t) => {
  const host = newHost(t);
  const issued = await fleet.newToken();
  const flags = ["--name", "rack 1", "--label", "site=oslo", "--simulated"];
  const { code, stdout, stderr, agent } = await host.install(["--join", issued.join, ...flags]);
  const hostId = await agent.online();
  t.is(code, 0, stderr);
  t.true(stdout.includes(`This machine is ${hostId}.`));
  t.like(await fleet.host(hostId), { name: "rack 1", state: "active", labels: { site: "oslo" } });
  t.regex(read(host.root, "run/calls"), /udevadm control.*udevadm trigger.*daemon-reload.*restart muster-agent/s);
  t.deepEqual(await filesHolding(host.root, issued.token), []);
  const { uid } = fs.statSync(join(host.root, STATE, "identity.json"));
  t.regex(read(host.root, "etc/passwd"), new RegExp(`^muster-agent:x:${uid}:`, "m"));
  t.is((await server.cli("run", "power-cycle", "--on", "site=oslo")).code, 0);

  await server.admin.request("hosts/revoke", { host_id: hostId });
  t.false(await agent.restarts());

  t.is((await host.muster("agent", "reset", "--state-dir", `/${STATE}`)).code, 0);
  t.is(fs.statSync(join(host.root, STATE, "identity.json")).uid, uid);
  const again = await host.install(["--join", (await fleet.newToken()).join]);
  t.not(await again.agent.online(), hostId);
});

testWithMounts("on a host with no user namespaces, the unit asks for none, and for no capability", async (t) => {
  const host = newHost(t);
  const asked = async () =>
    settingsOf(
      (await host.muster("agent", "install", "--print")).stdout,
      "(?:PrivateUsers|\\w*Capabilit\\w+|WantedBy)",
    );
  fs.writeFileSync(join(host.root, "usr/local/bin/unshare"), "#!/bin/sh\n", { mode: 0o755 });
  t.true((await asked()).includes("yes"));
  fs.appendFileSync(join(host.root, "usr/local/bin/unshare"), "exit 1\n");
  t.deepEqual(await asked(), ["", "multi-user.target"]);
});

testWithMounts("as root the line installs a service, whose code only root's upgrader changes", async (t) => {
  const host = newHost(t);
  fs.rmSync(join(host.root, "usr/local/bin/muster"));
  const issued = JSON.parse((await server.cli("token", "create", "--json")).stdout);
  const installed = await host.install([], { line: issued.install });
  t.is(installed.code, 0, installed.stderr);
  const hostId = await installed.agent.online();
  t.regex(read(host.root, "run/calls"), /restart muster-agent.service muster-agent-upgrade.path/);
  t.deepEqual(await filesHolding(join(host.root, "etc"), issued.token), []);
  const writable =
    "setpriv --reuid muster-agent --regid muster-agent --init-groups find /usr/local/lib /etc/muster -writable";
  t.deepEqual(await finished(host.start(writable.split(" "))), { code: 0, stdout: "", stderr: "" });

  await installed.agent.stop();
  const installation = new Installation(join(host.root, "usr/local/lib/muster"));
  makeOutdated(installation);
  fs.appendFileSync(join(host.root, "etc/muster/agent.yaml"), "remote_upgrade: true\n");
  const old = await host.boot();
  await until(async () => (await fleet.host(hostId)).upgrade.allowed);
  const rollout = server.cli("hosts", "upgrade", hostId);
  const [watched] = settingsOf(read(host.root, UNIT.replace(".service", "-upgrade.path")), "PathChanged");
  await until(() => fs.existsSync(join(host.root, watched)));
  const unit = read(host.root, UNIT.replace(".service", "-upgrade.service"));
  const upgrader = host.start(["sh", "-c", `${settingsOf(unit, "Environment")} exec ${settingsOf(unit, "ExecStart")}`]);
  await upgrader.waitFor("Starting");
  t.true(await old.restarts());
  await host.boot();
  t.is(await upgrader.exited, 0, upgrader.output());
  t.is((await rollout).code, 0);
  t.deepEqual([installation.versionAt("current"), (await fleet.host(hostId)).agent_version], [version, version]);
});

testWithMounts("an install whose token is refused says so, and another server's string changes nothing", async (t) => {
  const host = newHost(t);
  const issued = await fleet.newToken();
  const refused = await host.install(["--join", `${issued.join}x`], { stays: false });
  t.is(refused.code, 1);
  t.regex(refused.stderr, /has stopped.*journalctl/);
  t.false(await refused.agent.restarts());

  t.is((await host.install(["--join", issued.join])).code, 0);
  const moved = await host.muster("agent", "install", "--join", JOIN);
  t.regex(moved.stderr, /another CA/);
  t.deepEqual(await filesHolding(host.root, TOKEN), []);
});

testWithMounts("a Muster that the service could not see is refused before anything is written", async (t) => {
  const host = newHost(t);
  const link = join(host.root, "usr/local/bin/muster");
  fs.rmSync(link);
  fs.writeFileSync(join(host.root, "muster"), '#!/bin/sh\nexec node /mnt/muster/dist/cli/main.js "$@"', {
    mode: 0o755,
  });
  fs.symlinkSync(join(host.root, "muster"), link);
  const { code, stderr } = await host.muster("agent", "install", "--join", JOIN);
  t.is(code, 1);
  t.regex(stderr, /The service could not start/);
  t.deepEqual(fs.readdirSync(join(host.root, "etc")), []);
});

testWithMounts("units flashed from one image and stamped from one batch each join once, as themselves", async (t) => {
  const [image, batch] = [tempDir(), join(tempDir(), "batch.txt")];
  t.is((await runMuster(["agent", "install", "--root", image])).code, 0);
  fs.writeFileSync(batch, (await server.cli("token", "create", "--count", "2", "--label", "batch=b7")).stdout);
  const units = [newHost(t, image), newHost(t, image), newHost(t, image)];
  const stamps = await Promise.all(
    units.map(({ root }) => {
      writeTree(root, { "boot/firmware/config.txt": "" });
      return run(deployed("factory/stamp.sh"), [batch, join(root, "boot/firmware")]);
    }),
  );
  t.deepEqual(stamps.map(({ code }) => code).sort(), [0, 0, 1]);

  const ids = new Set();
  for (const unit of units.filter((_, index) => stamps[index].code === 0)) {
    const first = await unit.boot();
    const hostId = await first.online();
    ids.add(hostId);
    t.like(await fleet.host(hostId), { state: "active", labels: { batch: "b7" } });
    t.deepEqual(fs.readdirSync(join(unit.root, "boot/firmware")), ["config.txt"]);
    await first.stop("SIGKILL");

    writeTree(unit.root, { "boot/firmware/muster-join.txt": "left here by mistake" });
    const second = await unit.boot();
    t.is(second.before.code, 1);
    t.is(await second.online(), hostId);
    await second.stop();
  }
  t.is(ids.size, 2);
});

testWithMounts("an image that names the server is pending until Notepad puts a token on its card", async (t) => {
  const image = tempDir();
  const issued = await fleet.newToken();
  await runMuster(["agent", "install", "--root", image, "--join", issued.join.replace(`/${issued.token}`, "")]);
  const unit = newHost(t, image);
  const first = await unit.boot();
  const hostId = await first.online();
  t.is((await fleet.host(hostId)).state, "pending");
  await first.stop();

  fs.writeFileSync(join(unit.root, "boot/Muster-Join.txt.txt"), `\ufeff${issued.token}\r\n`, "utf16le");
  t.is(await (await unit.boot()).online(), hostId);
  t.is((await fleet.host(hostId)).state, "active");
});

test("under --root the token is in one private file, the config is kept, and the unit is valid", async (t) => {
  const root = tempDir();
  const install = (...args) => runMuster(["agent", "install", "--root", root, ...args]);
  const first = await install("--join", JOIN, "--name", '50% "$HOME" \\');
  t.is(first.code, 0, first.stderr);
  t.false((first.stdout + first.stderr).includes(TOKEN));
  t.deepEqual(await filesHolding(root, TOKEN), ["./etc/muster/muster-join.txt"]);
  t.is(modeOf(root, "etc/muster/muster-join.txt"), 0o600);
  t.regex(read(root, "etc/group"), /^dialout:.*:muster-agent$.*^plugdev:.*:muster-agent$/ms);
  t.is(fs.readlinkSync(join(root, "etc/systemd/system/multi-user.target.wants/muster-agent.service")), `/${UNIT}`);
  t.deepEqual(settingsOf(read(root, UNIT), "ExecStart"), ['/usr/bin/env muster agent "--name=50%% \\"$$HOME\\" \\\\"']);
  t.deepEqual(await run("systemd-analyze", ["verify", join(root, UNIT)]), { code: 0, stdout: "", stderr: "" });

  writeTree(root, { "etc/muster/agent.yaml": "uart: { baud: 9600 }\n" });
  t.is((await install()).code, 0);
  t.is(read(root, "etc/muster/agent.yaml"), "uart: { baud: 9600 }\n");
});

test("--print and bad flags write nothing", async (t) => {
  const root = tempDir();
  const install = (...args) => runMuster(["agent", "install", "--root", root, ...args]);
  const printed = await install("--print", "--join", JOIN);
  t.regex(printed.stdout, /ExecStart=.*u muster-agent.*ID_MM_DEVICE_IGNORE/s);
  t.false(printed.stdout.includes(TOKEN));
  t.regex((await install("--join", JOIN.slice(0, 50))).stderr, /join string is not of the form/);
  t.regex((await install("--name", "a\nExecStart=/bin/true")).stderr, /Correct --name/);
  t.regex((await install("--join-file", join(root, "absent"))).stderr, /Cannot read the join file/);
  t.deepEqual(fs.readdirSync(root), []);
});

async function takeJoin(files) {
  const [boot, state] = [tempDir(), tempDir()];
  writeTree(boot, files);
  const result = await runMuster(["agent", "take-join", boot, "--state-dir", state]);
  return { ...result, left: fs.readdirSync(boot), identity: () => JSON.parse(read(state, "identity.json")) };
}

test("a boot file means the same however it was saved", async (t) => {
  const utf16 = Buffer.from(`\ufeff${JOIN}\r\n`, "utf16le");
  for (const files of [
    { "muster-join.txt": `\ufeff# Unit 7\r\n\r\n ${JOIN}\u00a0\r\n` },
    { "MUSTER-JOIN.TXT": utf16 },
    { "muster-join": Buffer.from(utf16).swap16() },
    { "muster-join.txt": `"${JOIN}",,\r\n,,\r\n` },
    { "muster-join.txt": `“${JOIN}”`, "._muster-join.txt": "\0\x05\x16" },
    { "muster-join.txt": `muster agent --join '${JOIN}'` },
    { "muster-join.txt": SERVER, "muster-join.txt.txt": `${TOKEN} site=berlin` },
  ]) {
    const { stderr, left, identity } = await takeJoin(files);
    t.is(stderr, "");
    t.like(identity(), { token: TOKEN, server: { urls: ["mqtts://127.0.0.1:1", "mqtts://[::1]:1"] } });
    t.false(left.some((name) => /^muster/i.test(name)));
  }
});

test("a boot file that is unclear is named, kept and never quoted", async (t) => {
  for (const [files, cause] of [
    [{ "muster-join.txt": "\r\n" }, /is empty/],
    [{ "muster-join.txt": `${JOIN}\n${JOIN}0\n` }, /has 2 lines/],
    [{ "muster-join.txt": `{\\rtf1 ${JOIN}}` }, /line 1: The join string is not/],
    [{ "muster-join.txt": TOKEN }, /no server is known/],
    [{ "muster-join.txt": JOIN, "muster-join.txt.txt": `${TOKEN}0` }, /different tokens/],
  ]) {
    const { code, stderr, left } = await takeJoin(files);
    t.is(code, 1);
    t.regex(stderr, cause);
    t.false(stderr.includes(TOKEN));
    t.deepEqual(left.sort(), Object.keys(files));
  }
});

test("stamp.sh gives no token twice from a batch saved anew, and none to a card that is not mounted", async (t) => {
  const batch = join(tempDir(), "batch.txt");
  async function stamp(files = { "config.txt": "" }) {
    const boot = tempDir();
    writeTree(boot, files);
    const { code, stderr } = await run(deployed("factory/stamp.sh"), [batch, boot]);
    return code === 0 ? read(boot, "muster-join.txt") : stderr;
  }
  fs.writeFileSync(batch, `${JOIN}1\n${JOIN}2\n`);
  t.is(await stamp(), `${JOIN}1\n`);
  t.regex(await stamp({}), /is empty. Mount/);
  t.regex(await stamp({ "muster-join.txt": JOIN }), /already has/);
  fs.writeFileSync(batch, `\ufeff# Batch 7\r\n"${JOIN}1",\r\n\r\n"${JOIN}2",spare\r\n${SERVER}\r\n`, "utf16le");
  t.is(await stamp(), `${JOIN}2\n`);
  t.regex(await stamp(), /not a join string with a token/);
});
