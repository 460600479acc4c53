// One host's life, in order, on Debian 13 with its own Node.
import { createHash } from "node:crypto";
import test from "ava";
import { version } from "../../system/version.ts";
import { until } from "../support/process.ts";
import { startServer } from "../support/server.ts";
import { PATIENCE_MS, SERVER_ADDRESS, startGuest } from "./guest.ts";

const HOME = "/usr/local/lib/muster";
const CONFIG = {
  remote_upgrade: true,
  actions: [
    { name: "exec", builtin: "exec" },
    { name: "serial", builtin: "serial" },
  ],
};

const server = await startServer({ env: { MUSTER_ADVERTISE: SERVER_ADDRESS } });
const guest = await startGuest(server.port);
test.afterEach.always(async (t) => {
  if (!t.passed) t.log((await guest.run("journalctl --no-pager -n 60 -u 'muster*'")).stdout);
});
test.after.always(() => Promise.all([guest.stop(), server.dispose()]));

const eventually = (condition) => until(condition, undefined, PATIENCE_MS);
const list = async (kind) => (await server.admin.request(`${kind}/list`, {})).items;
const host = async () => (await list("hosts"))[0];
const adapter = async () => (await list("devices")).find(({ local_ref }) => local_ref.includes("A1B2C3"));
const onAdapter = async (...words) => server.cli("run", "--device", (await adapter()).device_id, ...words);
const exec = async (script) => {
  const { device_id } = await adapter();
  const task = await server.admin.run({ action: "exec", device_id, params: { argv: ["sh", "-c", script] } });
  const parts = [];
  for await (const { data } of server.admin.logs(task.task_id)) parts.push(data);
  return { state: task.state, output: String(Buffer.concat(parts)) };
};
const installLine = async () => JSON.parse((await server.cli("token", "create", "--json")).stdout).install;

/** Renames the installed release, so that it differs from the server's. */
async function makeOutdated() {
  const sha256 = createHash("sha256").update("old").digest("hex");
  const old = `0.0.1+${sha256.slice(0, 12)}`;
  await guest.sh(`cd ${HOME} && systemctl stop muster-agent && rm -rf releases/${old} && mv releases/${version} releases/${old} &&
    echo '${JSON.stringify({ version: old, sha256 })}' > releases/${old}/dist/release/release.json &&
    ln -sfn releases/${old} current && sync && systemctl start muster-agent`);
  await eventually(async () => (await host()).online && (await host()).agent_version === old);
  return old;
}

test.serial("the install line makes a service of its own user, with no npm and no Internet", async (t) => {
  t.is(await guest.sh("command -v npm; ldd /usr/bin/node | grep -c libuv"), "1");
  await guest.sh(await installLine());
  await eventually(async () => (await host())?.online);
  t.like(await host(), { name: "guest", state: "active", agent_version: version });
  t.is(await guest.sh("stat -c %U /proc/$(systemctl show --value -p MainPID muster-agent)"), "muster-agent");
  t.is(await guest.sh(`find /var/lib/muster-agent ! -user muster-agent; find ${HOME} ! -user root`), "");
  await guest.sh(`echo '${JSON.stringify(CONFIG)}' > /etc/muster/agent.yaml`);
});

test.serial("an adapter that is plugged in joins, can be used, and keeps its id in another socket", async (t) => {
  const unplug = await guest.plug("A1B2C3", 1);
  await eventually(async () => (await adapter())?.online);
  const { device_id } = await adapter();
  t.like(await onAdapter("serial", "--param", "send=hello", "--param", "expect=hello"), { code: 0 });
  await unplug();
  await eventually(async () => !(await adapter()).online);
  await guest.plug("A1B2C3", 2);
  await eventually(async () => (await adapter()).online);
  t.like(await list("devices"), [{ device_id }]);
});

test.serial("an action can use its port, but not the host's secret or the agent's code", async (t) => {
  t.like(await exec('stty -F "$MUSTER_DEVICE_TTY" speed && id -un'), { state: "succeeded" });
  t.regex((await exec("cat /var/lib/muster-agent/identity.json")).output, /Permission denied/);
  t.regex((await exec(`touch ${HOME}/current/mine`)).output, /Permission denied|Read-only/);
});

test.serial("an action that may re-enumerate cannot open another board's port, and has no capability", async (t) => {
  const unplug = await guest.plug("D4E5F6", 3);
  const actions = [{ ...CONFIG.actions[0], reenumerates: true }];
  await guest.sh(`echo '${JSON.stringify({ ...CONFIG, actions })}' > /etc/muster/agent.yaml`);
  const published = async () =>
    (await list("devices")).filter((each) => each.online && !each.actions.includes("serial"));
  await eventually(async () => (await published()).length === 2);
  const script = 'for port in /dev/serial/by-id/*; do stty -F "$port" speed; done; grep CapPrm /proc/self/status';
  t.regex((await exec(`exec 2>&1; ${script}`)).output, /^\d+\nstty: .*D4E5F6.*: Permission denied\nCapPrm:\s0+\n$/);
  t.notRegex((await guest.run("muster agent doctor --state-dir /var/lib/muster-agent")).stdout, /other boards/);
  await unplug();
});

test.serial("root, which checks upgrades, follows the host to a new CA", async (t) => {
  const { fingerprint } = await server.admin.request("ca/rotate", {});
  await eventually(async () => (await guest.sh(`cat ${HOME}/server.txt`)).includes(fingerprint));
  const writable = `setpriv --reuid muster-agent --regid muster-agent --init-groups find ${HOME} /etc/muster -writable ! -type l`;
  t.is(await guest.sh(`cd / && ${writable}`), "");
});

test.serial("after a reboot the same host is back, and runs work", async (t) => {
  const { host_id } = await host();
  await guest.restartBy(() => guest.run("systemctl reboot"));
  t.like(await exec("echo back"), { state: "succeeded", output: "back\n" });
  t.like(await list("hosts"), [{ host_id }]);
});

test.serial("muster hosts upgrade gives the host the server's version", async (t) => {
  await makeOutdated();
  const upgrade = await server.cli("hosts", "upgrade", "guest");
  t.is(upgrade.code, 0, upgrade.stdout + upgrade.stderr);
  t.like(await host(), { agent_version: version, online: true, state: "active" });
  t.like(await exec("echo new"), { state: "succeeded", output: "new\n" });
  await eventually(async () => (await guest.sh(`readlink ${HOME}/current`)).endsWith(version));
});

test.serial("an upgrade that a power cut interrupts is finished at the next boot", async (t) => {
  await makeOutdated();
  void guest.run("muster agent upgrade");
  await guest.sh(`until [ -L ${HOME}/trial ]; do sleep 0.1; done`);
  await guest.restartBy(() => guest.cutPower());
  await eventually(async () => (await guest.sh(`readlink ${HOME}/current`)).endsWith(version));
  t.like(await exec("echo new"), { state: "succeeded", output: "new\n" });
  t.is((await host()).agent_version, version);
});

test.serial("a new agent that crashes is rolled back, though the upgrader is killed and the disk fills", async (t) => {
  const dropIn = (unit) => `/etc/systemd/system/${unit}.service.d/test.conf`;
  const setIn = (unit, setting) =>
    `printf '[Service]\\nEnvironment=${setting}\\n' | install -D /dev/stdin ${dropIn(unit)}`;
  await guest.sh(`set -e; echo 'if (process.argv[1].includes("/trial/")) process.exit(7)' > /etc/muster/crash.cjs
    ${setIn("muster-agent", "NODE_OPTIONS=--require=/etc/muster/crash.cjs")}
    ${setIn("muster-agent-upgrade", "MUSTER_TRIAL_TIME=30s")}
    systemctl daemon-reload`);
  const old = await makeOutdated();
  const rollout = server.cli("hosts", "upgrade", "guest");
  await guest.sh(`until [ -L ${HOME}/trial ]; do sleep 0.2; done; systemctl kill --signal=KILL muster-agent-upgrade
    fallocate -l 100G /filler; cat /dev/zero >> /filler; true`);
  t.like(await rollout, { code: 1 });
  t.regex((await rollout).stdout, /failed .*the old one runs again/);
  t.like(await host(), { online: true, agent_version: old });
  await guest.sh(`rm /filler ${dropIn("muster-agent")} && systemctl daemon-reload`);
});

test.serial("root resets the identity as the service's user, and a new line joins a new host", async (t) => {
  const { host_id } = await host();
  await guest.sh("systemctl stop muster-agent");
  t.regex(await guest.sh("muster agent reset --state-dir /var/lib/muster-agent"), new RegExp(`${host_id}.*is kept`));
  t.is(await guest.sh("find /var/lib/muster-agent ! -user muster-agent"), "");
  await guest.sh(await installLine());
  await eventually(async () => (await list("hosts")).some((each) => each.online && each.host_id !== host_id));
});
