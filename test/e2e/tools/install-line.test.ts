import { once } from "node:events";
import * as fs from "node:fs";
import { createServer as createProxy } from "node:http";
import { createServer } from "node:https";
import { connect } from "node:net";
import { join } from "node:path";
import { pipeline } from "node:stream";
import test from "ava";
import { parse } from "yaml";
import { version } from "../../../system/version.ts";
import { fleetOf } from "../../support/agent.ts";
import { readDeployed, run } from "../../support/deploy.ts";
import { bareMachine } from "../../support/installed.ts";
import { finished, freePort, tempDir } from "../../support/process.ts";
import { startServer } from "../../support/server.ts";
import { smallDisk } from "../../support/small-disk.ts";

const server = await startServer();
const fleet = fleetOf(server);
test.after.always(() => server.dispose());

const newToken = async (...flags) => JSON.parse((await server.cli("token", "create", "--json", ...flags)).stdout);
const stateOf = async ({ token_id }) => (await fleet.token(token_id)).state;

test("with only sh, curl and Node, the line installs an agent that joins, works and starts again", async (t) => {
  const machine = bareMachine(t);
  const made = await newToken("--label", "site=bare");
  // The first address is dead, as when one of several servers is.
  const line = made.install.replace(/ 127\.0\.0\.1:\d+$/, ` 127.0.0.1:${await freePort()}$&`);
  const agent = machine.sh(line, { MUSTER_SIMULATED: "1" });
  const hostId = await agent.online();
  t.like(await fleet.host(hostId), { state: "active", agent_version: version });
  t.true((await server.cli("hosts", "list")).stdout.includes(version));
  t.is((await server.cli("run", "power-cycle", "--on", "site=bare")).code, 0);
  const pid = fs.readFileSync(join(machine.stateDir, "agent.lock"), "utf8").trim();
  t.false(fs.readFileSync(`/proc/${pid}/cmdline`, "utf8").includes(made.token));
  t.true(fs.statSync(join(machine.installation.pathOf("current"), "dist/release/archive.br")).size < 10e6);

  await agent.killAll("SIGINT");
  t.is(await machine.muster("agent").online(), hostId);
});

test("the line with no token installs the command, with the binaries of every host, and repairs it", async (t) => {
  const machine = bareMachine(t);
  const line = (await server.cli("installer", "--websocket")).stdout;
  t.regex((await machine.run(line)).stdout, /is installed. Run it as: \S+\/bin\/muster\n$/);
  const release = machine.installation.pathOf("current");
  const binaries = fs.readdirSync(`${release}/`, { recursive: true }).filter((name) => name.endsWith(".node"));
  for (const wanted of [
    /koffi.*linux_armhf/,
    /koffi.*linux_arm64/,
    /koffi.*musl_arm64/,
    /koffi.*musl_x64/,
    /usb.*arm-gnueabihf/,
    /usb.*arm64-gnu/,
    /bindings-cpp.*armv7.glibc/,
  ]) {
    t.regex(binaries.join("\n"), wanted);
  }

  fs.writeFileSync(join(release, "dist/command/program.cjs"), "damaged");
  t.is((await machine.run(line)).code, 0);
  t.is((await finished(machine.muster(`hosts list --profile ${server.profilePath}`))).code, 0);
});

test("the workflow for GitHub puts the server's own command on the runner's PATH", async (t) => {
  const machine = bareMachine(t);
  const step = parse(readDeployed("github-actions.yaml")).jobs.test.steps.find(({ env }) => env?.INSTALL_LINE);
  const env = { RUNNER_TEMP: machine.home, GITHUB_PATH: join(machine.home, "path") };
  t.is((await machine.run(step.run, { ...env, INSTALL_LINE: (await server.cli("installer")).stdout })).code, 0);
  const added = fs.readFileSync(env.GITHUB_PATH, "utf8").trim();
  t.is((await machine.run("muster --version", { PATH: `${added}:${machine.bin}` })).stdout, `${version}\n`);
});

test("with no Node or an old one, the line names the command that installs one, and spends no token", async (t) => {
  const made = await newToken();
  const machine = bareMachine(t, ["sh", "curl", "apt-get"]);
  t.regex((await machine.run(made.install)).stderr, /needs Node 20.19.*apt install nodejs/);

  const preload = join(machine.home, "old.cjs");
  fs.writeFileSync(preload, 'Object.defineProperty(process.versions, "node", { value: "18.19.0" });');
  fs.symlinkSync(process.execPath, join(machine.bin, "node"));
  const old = await machine.run(made.install, { NODE_OPTIONS: `--require=${preload}` });
  t.is(old.code, 1);
  t.regex(old.stderr, /needs Node 20.19.*\n.*apt-get install -y nodejs\n$/);
  t.deepEqual(fs.readdirSync(machine.prefix), []);
  t.is(await stateOf(made), "unused");
});

test("nothing runs that was altered on the way, and an ingress that alters nothing will do", async (t) => {
  const folder = tempDir();
  const subject = ["-subj", "/CN=ingress", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"];
  await run("openssl", ["req", "-x509", "-nodes", ...subject, "-keyout", "key", "-out", "cert"], { cwd: folder });
  const [key, cert] = ["key", "cert"].map((name) => fs.readFileSync(join(folder, name)));
  let alter = (_path, body) => body;
  const ingress = createServer({ key, cert }, async ({ url }, response) => {
    const body = await (await fetch(`http://127.0.0.1:${server.httpPort}${url}`)).arrayBuffer();
    response.end(alter(url, Buffer.from(body)));
  }).listen(0, "127.0.0.1");
  t.teardown(() => ingress.close());
  await once(ingress, "listening");
  const line = (await server.cli("installer", "--ingress", `127.0.0.1:${ingress.address().port}`)).stdout;
  const machine = bareMachine(t);

  alter = (_path, body) => `: >${machine.prefix}/ran\n${body}`;
  const script = await machine.run(line);
  t.regex(
    script.stderr,
    /No server gave the installer that this line names.*when the server is upgraded.*muster installer/,
  );
  alter = (path, body) => (path.endsWith("/archive") ? body.fill(0, 1e6, 1e6 + 4) : body);
  const archive = await machine.run(line);
  t.regex(archive.stderr, /its digest is wrong/);
  t.deepEqual([script.code, archive.code, fs.readdirSync(machine.prefix)], [1, 1, []]);

  alter = (_path, body) => body;
  t.is((await machine.run(line)).code, 0);
});

test("the line goes through HTTPS_PROXY to a name that only the proxy knows", async (t) => {
  const proxy = createProxy().listen(0, "127.0.0.1");
  proxy.on("connect", (_request, client) => {
    client.write("HTTP/1.1 200 OK\r\n\r\n");
    const upstream = connect(server.httpPort, "127.0.0.1");
    pipeline(client, upstream, client, () => upstream.destroy());
  });
  t.teardown(() => proxy.close());
  await once(proxy, "listening");
  const line = (await server.cli("installer", "--websocket", "lab.invalid:443")).stdout;
  const address = `http://127.0.0.1:${proxy.address().port}`;
  const env = { HTTPS_PROXY: address, https_proxy: "", NO_PROXY: "", no_proxy: "" };
  t.like(await bareMachine(t).run(line, env), { code: 0, stderr: "" });
});

test("on a disk that is too small the line says so, leaves nothing, and spends no token", async (t) => {
  const [disk, made] = [await smallDisk(t, 4), await newToken()];
  const env = { MUSTER_PREFIX: disk.path, HOME: tempDir() };
  const { code, stderr } = await finished(disk.spawn(["sh", "-c", made.install], { env }));
  t.is(code, 1);
  t.regex(stderr, /Cannot write to .*ENOSPC/);
  t.deepEqual(fs.readdirSync(disk.outside("lib/muster/releases")), []);
  t.is(await stateOf(made), "unused");
});
