import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { join } from "node:path";
import test from "ava";
import { freePort, MAIN, spawnProgram, tempDir, until } from "../../support/process.ts";
import { awaiting, BOARD, EXEC, isRunning, newLab, sh } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);
const asRoot = process.getuid() === 0 ? test.serial : test.skip;
const NOBODY = 65534;
const NO_GRANTS = { sandbox: {} };

/** Starts the lab's agent again as a plain user. It keeps one capability, to read a checkout in root's home. */
async function becomeNobody(t, lab) {
  await lab.agent.stop();
  execFileSync("chown", ["-R", `${NOBODY}`, lab.home, join(lab.stateDir, "..")]);
  const user = [`--reuid=${NOBODY}`, `--regid=${NOBODY}`, "--clear-groups"];
  const reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"];
  const flags = ["--state-dir", lab.stateDir, "--config", join(lab.home, "agent.yaml"), "--same-host"];
  const env = { HOME: lab.home, PATH: "/usr/bin:/bin" };
  const agent = spawnProgram("setpriv", [...user, ...reading, process.execPath, MAIN, "agent", ...flags], { env });
  t.teardown(() => agent.stop("SIGKILL"));
  await agent.waitFor("is online");
}

// Ubuntu 24.04's Landlock, and this kernel's.
for (const version of ["4", ""]) {
  const env = { MUSTER_LANDLOCK_ABI: version };
  const on = `with Landlock ${version || "as it is"}`;

  test.serial(`adb's server outlives the task that started it, and serves another meanwhile, ${on}`, async (t) => {
    const port = await freePort();
    const actions = [{ ...EXEC, env: { ANDROID_ADB_SERVER_PORT: port } }];
    const config = { actions, devices: [BOARD, { ...BOARD, name: "other" }], sandbox: { write: ["shared"] } };
    const lab = await newLab(t, server, { env, config });
    fs.mkdirSync(join(lab.home, "shared"));
    t.teardown(() => execFileSync("adb", ["-P", `${port}`, "kill-server"]));
    const [one, other] = await lab.devices();
    const follow = (name) => `adb track-devices > ~/shared/${name} & echo $! > ~/shared/${name}.pid`;
    const first = await lab.start(`adb start-server; ${follow("first")}; wait`, { device_id: one.device_id });
    await until(() => lab.read("shared/first"));
    const script = `${follow("second")}; ${awaiting("go")}; kill $! && adb devices`;
    const second = await lab.start(script, { device_id: other.device_id });
    await until(() => lab.read("shared/second"));

    await lab.cancel(first);
    await lab.ended(first);
    t.false(isRunning(await lab.pid("shared/first.pid")));
    lab.touch("go");
    t.like(await lab.ended(second), { state: "succeeded", stdout: "List of devices attached\n\n", stderr: "" });
    t.regex(lab.read(".android/adbkey"), /PRIVATE KEY/);
  });

  test.serial(`OpenOCD, and Python from a venv in the home folder, work with no grants, ${on}`, async (t) => {
    const home = tempDir();
    execFileSync("/usr/bin/python3", ["-m", "venv", "--without-pip", "--system-site-packages", join(home, ".venv")]);
    const openocd = [
      "openocd",
      "-f",
      "interface/dummy.cfg",
      "-c",
      "gdb_port disabled; tcl_port disabled; telnet_port disabled",
    ];
    const actions = [
      { name: "probe", run: [...openocd, "-c", "jtag newtap chip cpu -irlen 4; init; shutdown"] },
      { name: "test", run: ["python", "{config_dir}/test.py"] },
    ];
    const path = { HOME: home, PATH: `${home}/.venv/bin:/usr/bin:/bin` };
    const lab = await newLab(t, server, { env: { ...env, ...path }, config: { actions, ...NO_GRANTS } });
    fs.writeFileSync(join(lab.home, "beside.py"), "WORD = b'ping'");
    const lines = [
      "import multiprocessing, os, pty, serial, sys, tempfile, beside",
      "far, near = pty.openpty()",
      "serial.Serial(os.ttyname(near)).write(beside.WORD)",
      "tempfile.NamedTemporaryFile().close()",
      "with multiprocessing.Pool(1) as pool: print(os.read(far, 4).decode(), pool.map(abs, [-1]), sys.prefix)",
    ];
    fs.writeFileSync(join(lab.home, "test.py"), lines.join("\n"));
    t.like(await lab.run("test"), { stderr: "", stdout: `ping [1] ${home}/.venv\n` });
    const probed = await lab.run("probe");
    t.is(probed.state, "succeeded", probed.stderr);
  });
}

asRoot("root's programs get no disk and no power over the kernel, but do get a port that appears later", async (t) => {
  const [disk, port] = ["disk", "tty"].map((kind) => `/dev/muster-test-${kind}-${process.pid}`);
  t.teardown(() => {
    for (const node of [disk, port]) fs.rmSync(node, { force: true });
  });
  const image = join(tempDir(), "image");
  fs.writeFileSync(image, Buffer.alloc(4096, 1));
  const loop = String(execFileSync("losetup", ["--find", "--show", image])).trim();
  t.teardown(() => execFileSync("losetup", ["--detach", loop]));
  execFileSync("cp", ["-a", loop, disk]);
  const lab = await newLab(t, server);
  const tries = {
    disk: `head -c 1 ${disk}`,
    mknod: "mknod node c 1 5",
    unmount: `umount ${disk}`,
    shadow: "true < /etc/shadow",
    sysctl: "true >> /proc/sys/kernel/core_pattern",
    port: `head -c 1 ${port}`,
  };
  const script = Object.entries(tries).map(([name, command]) => `(${command}) > /dev/null 2>&1 && echo ${name}`);
  const task = await lab.start(
    `echo $$ > ~/pid; ${awaiting("go")}; ${script.join("; ")}; grep CapEff /proc/self/status`,
  );
  await lab.pid();
  execFileSync("cp", ["-a", "/dev/zero", port]);
  lab.touch("go");
  t.is((await lab.ended(task)).stdout, "port\nCapEff:\t000000000000040b\n");

  lab.save({ actions: [{ name: "dump", run: sh(`head -c 1 ${disk}`) }], sandbox: { read: [disk] } });
  t.like(await lab.run("dump"), { stdout: "\x01" });
});

asRoot("a plain user's programs are isolated and cleaned up too", async (t) => {
  const lab = await newLab(t, server);
  await becomeNobody(t, lab);
  const daemon = `setsid sh -c 'echo $$ > ~/pid; exec sleep 100' & until [ -s ~/pid ]; do sleep 0.05; done`;
  const ended = await lab.sh(`${daemon}; id -u; cat ${lab.stateDir}/identity.json`);
  t.like(ended, { exit_code: 1, stdout: `${NOBODY}\n` });
  t.regex(ended.stderr, /Permission denied/);
  t.false(isRunning(await lab.pid()));
});

asRoot(
  "a process that cannot be killed fails its task, and keeps all but recovery actions off the device",
  async (t) => {
    const actions = [EXEC, { name: "mend", run: ["true"], recovery: true }];
    const lab = await newLab(t, server, { config: { actions, isolation: "none" } });
    await becomeNobody(t, lab);
    // It stands for sudo, in a folder that only the agent's user can enter.
    fs.copyFileSync("/usr/bin/setpriv", join(lab.home, "sudo"));
    fs.chmodSync(join(lab.home, "sudo"), 0o4755);
    const asAnother = `~/sudo --reuid=0 sh -c 'echo $$ > ${lab.home}/pid; exec sleep 100'`;
    const left = await lab.sh(`${asAnother} & until [ -s ~/pid ]; do sleep 0.05; done`);
    const pid = await lab.pid();
    t.is(left.cause, "lab");
    t.regex(left.message, new RegExp(`Process ${pid} \\(sleep\\) cannot be killed`));
    t.like(await lab.sh("echo ran"), { cause: "lab", message: left.message, stdout: "" });
    t.like(await lab.run("mend"), { state: "succeeded" });
    process.kill(pid, "SIGKILL");
    await until(() => !isRunning(pid));
    t.like(await lab.sh("echo ran"), { stdout: "ran\n" });
  },
);
