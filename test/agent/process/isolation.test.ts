import { once } from "node:events";
import { existsSync, mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:net";
import { join } from "node:path";
import test from "ava";
import { writeTree } from "../../support/agent.ts";
import { MAIN, runMuster, spawnMuster, spawnProgram, tempDir, until } from "../../support/process.ts";
import { awaiting, BOARD, EXEC, fileWith, newLab, sh } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);

/** Shell that prints each of these paths that it can read. */
const readable = (...paths) =>
  `for p in ${paths.join(" ")}; do head -c 1 "$p" > /dev/null 2>&1 && echo "$p"; done; true`;
const succeeding = (commands) =>
  Object.entries(commands)
    .map(([name, command]) => `(${command}) > /dev/null 2>&1 && echo ${name}`)
    .join("; ");

// Those of Ubuntu 22.04, Debian 12, Ubuntu 24.04, Debian 13, and this kernel.
for (const version of ["1", "2", "4", "6", ""]) {
  test.serial(
    `a program reaches nothing of the agent's or of another attempt's, with Landlock ${version || "as it is"}`,
    async (t) => {
      const env = { MUSTER_LANDLOCK_ABI: version, LAB_PASSWORD: "hunter2" };
      const lab = await newLab(t, server, { env, config: { devices: [BOARD, { ...BOARD, name: "other" }] } });
      const [one, other] = await lab.devices();
      const files = { image: await server.admin.upload(fileWith("theirs")) };
      const script = `echo x > out/x; echo x > $TMPDIR/x; pwd > ~/dir; echo $$ > ~/pid; ${awaiting("go")}`;
      const running = await lab.start(script, { device_id: other.device_id, files });
      const [theirs, agent, dir] = [await lab.pid(), lab.agent.child.pid, lab.read("dir").trim()];
      const identity = join(lab.stateDir, "identity.json");
      const secrets = [
        identity,
        ...readdirSync(join(lab.stateDir, "cache")).map((name) => join(lab.stateDir, "cache", name)),
        ...["in/image", "out/x", "../tmp/x", "../journal.jsonl"].map((name) => `${dir}/${name}`),
        `/proc/${agent}/environ`,
        `/proc/${agent}/maps`,
        `/proc/${agent}/root${identity}`,
        `/proc/${theirs}/environ`,
        `/proc/${theirs}/cwd/out/x`,
        server.profilePath,
      ];
      t.deepEqual(
        secrets.filter((path) => !existsSync(path)),
        [],
      );
      const forbiddenActs = succeeding({
        journal: "echo >> ../journal.jsonl",
        thread: `cat /proc/${agent}/task/*/environ | grep hunter2`,
        link: `ln ${identity} mine`,
        symlink: `ln -s ${identity} theirs; cat theirs`,
        remove: `rm ${identity}`,
        signal: `kill -s CONT ${agent}`,
        system: "touch /etc/muster-test-probe && rm /etc/muster-test-probe",
        own: "echo x > $TMPDIR/x && mktemp && echo x > out/x && cat /proc/self/status /etc/passwd",
      });
      const { stdout } = await lab.sh(`${readable(...secrets)}; ${forbiddenActs}`, { device_id: one.device_id });
      t.is(stdout, "own\n");
      lab.touch("go");
      t.like(await lab.ended(running), { state: "succeeded" });
    },
  );
}

test("the config grants more paths, but never a state or data folder inside them", async (t) => {
  const [shelf, desk] = [tempDir(), tempDir()];
  writeTree(shelf, { "sdk/tool": "x", "fleet/data/ca-key.pem": "x", "fleet/data/admin.json": "x" });
  const lab = await newLab(t, server, { config: { sandbox: {} } });
  const parent = join(lab.stateDir, "..");
  const look = `${readable(`${shelf}/sdk/tool`, `${shelf}/fleet/data/*`, `${lab.stateDir}/identity.json`)}`;
  const script = `${look}; ${succeeding({ shelf: `touch ${shelf}/sdk/new`, desk: `touch ${desk}/new`, home: "touch ~/new" })}`;
  t.is((await lab.sh(script)).stdout, "");
  const actions = [{ name: "look", run: sh(script) }];
  lab.save({ actions, sandbox: { read: [shelf, "/no/such/path"], write: [desk, parent, lab.stateDir] } });
  t.is((await lab.run("look")).stdout, `${shelf}/sdk/tool\ndesk\n`);
});

test("a file that the config's command names can be read, and one that a task names cannot", async (t) => {
  const [named, other] = [fileWith("echo named"), fileWith("echo other")];
  const lab = await newLab(t, server, { config: { actions: [EXEC, { name: "named", run: ["sh", named] }] } });
  t.like(await lab.run("named"), { stdout: "named\n" });
  t.like(await lab.run("exec", { params: { argv: ["sh", other] } }), { cause: "action", stdout: "" });
});

test("a program cannot connect to a Unix socket outside its folders until the config allows it", async (t) => {
  const path = join(tempDir(), "control.sock");
  const listener = createServer((socket) => socket.end()).listen(path);
  t.teardown(() => listener.close());
  await once(listener, "listening");
  const run = [
    process.execPath,
    "-e",
    "net.connect(process.argv[1]).on('error', () => process.exit(9)).resume()",
    path,
  ];
  // A plain user with no service manager has nothing to be kept from, and keeps its sockets on an older kernel.
  for (const version of process.getuid() === 0 ? ["4", ""] : []) {
    const lab = await newLab(t, server, {
      env: { MUSTER_LANDLOCK_ABI: version },
      config: { actions: [{ name: "a", run }] },
    });
    t.like(await lab.run("a"), { exit_code: 9 });
    lab.save({ actions: [{ name: "b", run }], sandbox: { unix_sockets: true } });
    t.like(await lab.run("b"), { exit_code: 0 });
  }
  t.true(listener.listening);
});

test("SIGUSR1, which older kernels let a program send, opens no debugger in the agent", async (t) => {
  const lab = await newLab(t, server, { env: { NODE_OPTIONS: "--inspect-port=0" } });
  lab.agent.child.kill("SIGUSR1");
  t.like(await lab.sh("true"), { state: "succeeded" });
  t.notRegex(lab.agent.output(), /Debugger|inspector/);
});

test("without Landlock programs are refused, and doctor says why, until the config says `isolation: none`", async (t) => {
  const env = { MUSTER_LANDLOCK_ABI: "0" };
  const lab = await newLab(t, server, { env });
  const doctor = () =>
    runMuster(["agent", "doctor", "--state-dir", lab.stateDir, "--config", join(lab.home, "agent.yaml")], { env });
  const refused = await lab.sh("touch ~/ran");
  t.is(refused.cause, "lab");
  t.regex(refused.message, /cannot isolate programs.*Linux 5\.13.*isolation: none/);
  t.false(existsSync(join(lab.home, "ran")));
  t.regex((await doctor()).stdout, /FAIL +programs +This host cannot isolate/);
  t.like(await lab.run("power-cycle"), { state: "succeeded" });

  lab.save({ isolation: "none", actions: [{ name: "peek", run: sh(readable(`${lab.stateDir}/identity.json`)) }] });
  t.regex((await lab.run("peek")).stdout, /identity/);
  t.regex((await doctor()).stdout, /ok +programs .*can read this host's secret/);
});

test("a script whose interpreter is missing is the lab's fault", async (t) => {
  const lab = await newLab(t, server, { config: { actions: [{ name: "dos", run: ["./dos.sh"] }] } });
  writeFileSync(join(lab.home, "dos.sh"), "#!/bin/sh\r\ntrue\r\n", { mode: 0o755 });
  const { cause, message } = await lab.run("dos");
  t.is(cause, "lab");
  t.regex(message, /first line names "\/bin\/sh\\r"/);
});

for (const [where, dataName] of [
  ["inside the config's folder, which is HOME", "data"],
  ["the config's own folder", "."],
]) {
  test.serial(
    `under muster up, scripts beside the config run and get no key, when the data folder is ${where}`,
    async (t) => {
      const home = tempDir();
      const data = join(home, dataName);
      const secrets = ["admin.json", "ca-key.pem", "mongodb/password", "agent/identity.json"].map((name) =>
        join(data, name),
      );
      if (dataName !== ".") secrets.push(join(home, ".ssh/id_ed25519"));
      mkdirSync(data, { recursive: true });
      writeTree(home, {
        ".ssh/id_ed25519": "x",
        "lib/greeting": "hello\n",
        "agent.yaml": JSON.stringify({ devices: [BOARD], actions: [{ name: "peek", run: ["./peek.sh"] }] }),
      });
      writeFileSync(join(home, "peek.sh"), `#!/bin/sh\ncat "\${0%/*}/lib/greeting"; ${readable(...secrets)}`, {
        mode: 0o755,
      });
      const flags = ["--data-dir", data, "--config", join(home, "agent.yaml"), "--port", "0", "--http-port", "0"];
      const env = { HOME: home, XDG_CACHE_HOME: process.env.XDG_CACHE_HOME ?? join(process.env.HOME, ".cache") };
      const up = spawnMuster(["up", ...flags], { env });
      t.teardown(() => up.stop());
      await up.waitFor("Try next");
      t.true(secrets.every((path) => readFileSync(path).length > 0));
      const ran = await runMuster(["run", "peek", "--device", "board", "--data-dir", data]);
      t.like(ran, { code: 0, stdout: "hello\n" }, ran.stderr);
    },
  );
}

for (const redirection of ["> up.log", "> >(tee up.log)"]) {
  test.serial(
    `a program cannot read the login link that muster up saved beside the config with ${redirection}`,
    async (t) => {
      const folder = tempDir();
      const [data, log] = [tempDir(), join(folder, "up.log")];
      const actions = [{ name: "peek", run: sh(readable(log, join(folder, "agent.yaml"))) }];
      writeTree(folder, { "agent.yaml": JSON.stringify({ devices: [BOARD], actions }) });
      const up = `exec "$0" "$1" up --data-dir ${data} --config agent.yaml --port 0 --http-port 0 ${redirection}`;
      const started = spawnProgram("bash", ["-c", up, process.execPath, MAIN], { cwd: folder });
      t.teardown(() => started.stop());
      await until(() => existsSync(log) && readFileSync(log, "utf8").includes("Try next"));
      const ran = await runMuster(["run", "peek", "--device", "board", "--data-dir", data]);
      t.like(ran, { code: 0, stdout: `${join(folder, "agent.yaml")}\n` }, ran.stderr);
    },
  );
}
