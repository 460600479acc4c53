import { cpSync, existsSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { parse } from "yaml";
import { HOST_REFUSED_EXIT_CODE } from "../../../cli/exit-codes.ts";
import { formatProfile } from "../../../client/profile.ts";
import { fleetOf, newMachine, writeTree } from "../../support/agent.ts";
import { checker, deployed, readDeployed, run, settingsOf } from "../../support/deploy.ts";
import { freePort, MAIN, spawnProgram, tempDir, until } from "../../support/process.ts";
import { startServer } from "../../support/server.ts";

const SILENT = { code: 0, stdout: "", stderr: "" };

let server;
test.before(async () => {
  server = await startServer();
});
test.after.always(() => server?.dispose());

function passes(t, { code, stdout, stderr }) {
  t.is(code, 0, stdout + stderr);
  return stdout;
}

/** A PATH that has this checkout's `muster`. */
function pathWithMuster() {
  const folder = tempDir();
  symlinkSync(MAIN, join(folder, "muster"));
  return `${folder}:${process.env.PATH}`;
}

for (const [name, worstExposure] of [
  ["server", 20],
  ["agent", 31],
]) {
  test(`systemd accepts the ${name}'s unit and user, and rates it as hardened`, async (t) => {
    const unit = deployed(`systemd/muster-${name}.service`);
    t.deepEqual(await run("systemd-analyze", ["verify", unit]), SILENT);
    passes(t, await run("systemd-analyze", ["security", "--offline=true", `--threshold=${worstExposure}`, unit]));
    const root = tempDir();
    writeTree(root, { "etc/sysusers.d/muster.conf": readDeployed(`systemd/muster-${name}.sysusers`) });
    passes(t, await run("systemd-sysusers", [`--root=${root}`]));
    const text = readFileSync(unit, "utf8");
    t.regex(readFileSync(join(root, "etc/passwd"), "utf8"), new RegExp(`^${settingsOf(text, "User")}:`));
    t.deepEqual(settingsOf(text, "KillMode"), ["mixed"]);
  });
}

test("the agent's unit hides no device, and lets a refused host rest", (t) => {
  const unit = readDeployed("systemd/muster-agent.service");
  t.deepEqual(settingsOf(unit, "(?:PrivateDevices|DeviceAllow|DevicePolicy|ProtectClock|DynamicUser)"), []);
  t.true(settingsOf(unit, "RestartPreventExitStatus")[0].split(" ").includes(`${HOST_REFUSED_EXIT_CODE}`));
});

const compose = (file, env) =>
  run(
    checker("conda/bin/docker-compose"),
    ["--file", deployed(`docker/${file}`), "--env-file", "/dev/null", "config", "--format", "json"],
    { env },
  );

for (const [file, serverCount] of [
  ["compose.yaml", 1],
  ["compose.cluster.yaml", 3],
]) {
  test(`Compose accepts ${file}, which publishes servers alone and sets only what a server reads`, async (t) => {
    const config = await compose(file, { SERVER_NAME: "lab.example.com", MONGO_PASSWORD: "0123abcd" });
    const services = Object.values(JSON.parse(passes(t, config)).services);
    const servers = services.filter(({ build }) => build);
    t.is(servers.length, serverCount);
    t.deepEqual(
      services.filter(({ ports }) => ports),
      servers,
    );
    const help = (await run(process.execPath, [MAIN, "server", "--help"])).stdout;
    for (const { build, environment, ports } of servers) {
      t.true(existsSync(join(build.context, build.dockerfile)));
      for (const variable of Object.keys(environment)) t.true(help.includes(variable), variable);
      const listened = [environment.MUSTER_PORT ?? "8883", environment.MUSTER_HTTP_PORT ?? "8443"];
      t.deepEqual(
        ports.map(({ published, target }) => [published, `${target}`]),
        listened.map((port) => [port, port]),
      );
    }
    t.regex((await compose(file, { SERVER_NAME: "", MONGO_PASSWORD: "x" })).stderr, /SERVER_NAME.*hosts reach/);
  });
}

test("the cluster has no default password", async (t) => {
  const { code, stderr } = await compose("compose.cluster.yaml", { SERVER_NAME: "lab", MONGO_PASSWORD: "" });
  t.not(code, 0);
  t.regex(stderr, /MONGO_PASSWORD.*openssl rand/);
});

test("cloud-init accepts the user data once it is filled in", async (t) => {
  const { join: joinString } = await fleetOf(server).newToken();
  const file = join(tempDir(), "user-data");
  const env = { JOIN_STRING: joinString, REPOSITORY_URL: "https://example.com/muster.git" };
  passes(t, await run("sh", ["-c", 'envsubst <"$0" >"$1"', deployed("cloud-init.yaml"), file], { env }));
  const python = { env: { PYTHONPATH: checker("debian/usr/lib/python3/dist-packages") } };
  const schema = [checker("debian/usr/bin/cloud-init"), "schema", "--config-file", file];
  t.regex(passes(t, await run("/usr/bin/python3", schema, python)), /^Valid/);
  const { write_files, runcmd } = parse(readFileSync(file, "utf8"));
  t.like(write_files[0], { permissions: "0600", content: `${joinString}\n` });
  t.regex(runcmd[0], /git\+https:\/\/example\.com/);
});

test("ShellCheck accepts the scripts", async (t) => {
  const scripts = ["factory/stamp.sh", "fetch-checkers.sh", "install.sh", "systemd/start-agent.sh"].map(deployed);
  t.deepEqual(await run(checker("conda/bin/shellcheck"), scripts), SILENT);
});

test("actionlint accepts the workflow, and its muster run passes with a runner's key", async (t) => {
  const lint = ["-shellcheck", checker("conda/bin/shellcheck"), deployed("github-actions.yaml")];
  t.deepEqual(await run(checker("conda/bin/actionlint"), lint), SILENT);

  const { join: joinString } = await fleetOf(server).newToken({ labels: { pool: "ci" } });
  await newMachine(t).start("--join", joinString, "--simulated").online();
  const { profile } = await server.admin.request("keys/create", { name: "ci", role: "runner", pools: ["ci"] });
  const cwd = tempDir();
  writeTree(cwd, { "build/firmware.bin": "firmware" });
  const step = parse(readDeployed("github-actions.yaml")).jobs.test.steps.find(({ env }) => env?.MUSTER_PROFILE);
  const env = { PATH: pathWithMuster(), MUSTER_PROFILE: formatProfile(profile), GITHUB_SHA: "0".repeat(40) };
  passes(t, await run("bash", ["-ec", step.run], { cwd, env }));
  t.true(existsSync(join(cwd, "results/report.json")));
});

const alerts = () => parse(readDeployed("prometheus/alerts.yaml")).groups.flatMap(({ rules }) => rules);

test("each alert has a unit test, which promtool passes", async (t) => {
  const cases = parse(readDeployed("prometheus/alerts.test.yaml")).tests.flatMap((each) => each.alert_rule_test);
  const fired = cases.filter(({ exp_alerts }) => exp_alerts).map(({ alertname }) => alertname);
  t.deepEqual(
    fired,
    alerts().map(({ alert }) => alert),
  );
  passes(t, await run(checker("debian/usr/bin/promtool"), ["test", "rules", deployed("prometheus/alerts.test.yaml")]));
});

test("Prometheus scrapes a server with the shipped config, and knows every metric that the alerts name", async (t) => {
  const folder = tempDir();
  const { profile } = await server.admin.request("keys/create", { name: "prometheus", role: "viewer" });
  cpSync(deployed("prometheus"), folder, { recursive: true });
  writeTree(folder, { "ca.pem": server.ca, "muster.key": `${profile.key_id}.${profile.secret}\n` });
  const config = readDeployed("prometheus/prometheus.yaml").replace("8443", server.httpPort);
  writeFileSync(join(folder, "prometheus.yaml"), `global: { scrape_interval: 2s }\n${config}`);
  const address = `127.0.0.1:${await freePort()}`;
  const flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data", `--web.listen-address=${address}`];
  const prometheus = spawnProgram(checker("debian/usr/bin/prometheus"), flags, { cwd: folder });
  t.teardown(() => prometheus.stop("SIGKILL"));
  await prometheus.waitFor("ready to receive");
  const ask = async (path) => (await (await fetch(`http://${address}/api/v1/${path}`)).json()).data;
  // Metadata appears piece by piece during the first scrape.
  await until(async () => (await ask("targets")).activeTargets[0]?.health === "up");
  const known = await ask("metadata");
  for (const { expr } of alerts()) {
    for (const [name] of expr.matchAll(/\b(muster|process)_\w+/g)) t.truthy(known[name.replace(/_bucket$/, "")], name);
  }
});
