// Upgrades that go wrong, in a service under real systemd.
import test from "ava";
import { version } from "../../system/version.ts";
import { until } from "../support/process.ts";
import { startServer } from "../support/server.ts";
import { PATIENCE_MS, SERVER_ADDRESS, startGuest } from "./guest.ts";

const HOME = "/usr/local/lib/muster";
const OLD = "0.0.1+aaaaaaaaaaaa";

const server = await startServer({ env: { MUSTER_ADVERTISE: SERVER_ADDRESS } });
const guest = await startGuest(server.port);
test.afterEach.always(async (t) => {
  if (!t.passed) t.log((await guest.run("journalctl --no-pager -n 80 -u 'muster*'")).stdout);
});
test.after.always(() => Promise.all([guest.stop(), server.dispose()]));

const eventually = (condition) => until(condition, undefined, PATIENCE_MS);
const host = async () => (await server.admin.request("hosts/list", {})).items[0];
const dropIn = (unit: string, setting: string) =>
  `mkdir /etc/systemd/system/${unit}.service.d && printf '[Service]\\nEnvironment=${setting}\\n' >$_/test.conf`;

test.serial("a new agent that crashes is rolled back, though the upgrader is killed and the disk fills", async (t) => {
  await guest.sh(JSON.parse((await server.cli("token", "create", "--json")).stdout).install);
  await guest.sh(`set -e; cd ${HOME}; systemctl stop muster-agent; mv releases/${version} releases/${OLD}
    echo '${JSON.stringify({ version: OLD })}' >releases/${OLD}/dist/release/release.json; ln -sfn releases/${OLD} current
    echo 'remote_upgrade: true' >>/etc/muster/agent.yaml
    echo 'if (process.argv[1].includes("/trial/")) process.exit(7)' >/etc/muster/crash.cjs
    ${dropIn("muster-agent", "NODE_OPTIONS=--require=/etc/muster/crash.cjs")}
    ${dropIn("muster-agent-upgrade", "MUSTER_TRIAL_TIME=30s")}
    systemctl daemon-reload; systemctl start muster-agent`);
  await eventually(async () => (await host()).upgrade.allowed);

  const rollout = server.cli("hosts", "upgrade", "guest");
  const trial = guest.sh(`until [ -L ${HOME}/trial ]; do sleep 0.2; done
    systemctl kill --signal=KILL muster-agent-upgrade; fallocate -l 100G /filler; cat /dev/zero >>/filler; true`);
  await Promise.race([trial, rollout]);
  const { code, stdout } = await rollout;
  t.is(code, 1);
  t.regex(stdout, /failed .*the old one runs again/);
  t.like(await host(), { online: true, agent_version: OLD });
  await eventually(async () => (await guest.sh(`ls ${HOME}/releases`)) === OLD);
});

test.serial("the service's user cannot write the code, the config or root's pin", async (t) => {
  const paths = `${HOME} ${HOME}/server.txt /etc/muster /etc/systemd/system`;
  t.is(
    await guest.sh(`setpriv --reuid muster-agent --regid muster-agent --init-groups find ${paths} -writable ! -type l`),
    "",
  );
});
