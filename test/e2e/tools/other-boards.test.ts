import { execFileSync } from "node:child_process";
import { chmodSync, chownSync, existsSync, mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { dirname, join, relative } from "node:path";
import test from "ava";
import { newPty } from "../../support/consoles.ts";
import { CHECKOUT, deployed, spawnWithMounts } from "../../support/deploy.ts";
import { MAIN, runMuster, spawnProgram, tempDir, until } from "../../support/process.ts";
import { awaiting, EXEC, fileWith, newLab, sh } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";
import { fakeMachine, hardware } from "../../support/sysfs.ts";

const server = await sharedServer(test);
const asRoot = process.getuid() === 0 ? test.serial : test.skip;

/** Shell that prints the name of each file that it can open. */
const opens = (files) =>
  Object.entries(files)
    .map(([name, path]) => `(true <> ${path}) 2> /dev/null && printf '${name} '; `)
    .join("")
    .concat("true");

/** Its device files are plain files, which only Landlock can close. So root gets what a plain user would. */
async function labWith(t, machine, config, spawn?) {
  const lab = await newLab(t, server, { machine, spawn, config: { devices: [], share_adb: false, ...config } });
  const idOf = async (serial) => (await lab.devices()).find(({ labels }) => labels.serial === serial).device_id;
  return Object.assign(lab, { on: async (serial) => ({ device_id: await idOf(serial) }) });
}

test.serial("an action gets its own board's files and a relay's, but no other board's", async (t) => {
  const machine = fakeMachine();
  const [mine, other] = [machine.plug("1", hardware.ft232("MINE")), machine.plug("2", hardware.pico("OTHER"))];
  const [relay, probe] = [machine.plug("3", hardware.relay("R")), machine.plug("4", hardware.dapProbe("DAP"))];
  mkdirSync(join(probe.folder, "1-4:1.0/0003:C251:F001.0001/hidraw/hidraw0"), { recursive: true });
  writeFileSync(join(machine.dev, "hidraw0"), "");
  const files = { port: mine.ttys[0], usb: mine.node, relay: relay.node, null: "/dev/null", pty: "/dev/ptmx" };
  const theirs = { "other-port": other.ttys[0], "other-usb": other.node, probe: join(machine.dev, "hidraw0") };
  const script = opens({ ...files, ...theirs });
  const actions = [
    EXEC,
    { name: "named", run: [...sh(script), "--relay=/dev/ttyACM0"] },
    { name: "power", run: sh(script), recovery: true },
  ];
  const hooks = [{ after: sh(`(${script}) > ~/hook`) }];
  const lab = await labWith(t, machine, { actions, hooks });
  const on = await lab.on("MINE");
  const own = "port usb relay null pty ";
  t.is((await lab.sh(script, on)).stdout, own);
  t.is(lab.read("hook"), `${own}other-port other-usb probe `);
  t.is((await lab.run("named", on)).stdout, `${own}other-port `);
  t.is((await lab.run("power", on)).stdout, lab.read("hook"));

  // adb's server may be started from any sandbox, and must find every phone.
  lab.save({ devices: [], actions: [EXEC] });
  await until(() => lab.agent.output().includes("Reloaded"));
  t.is((await lab.sh(script, on)).stdout, `${own}other-usb `);
});

test.serial("an action follows a board that may re-enumerate, and is told why if it could not", async (t) => {
  const machine = fakeMachine();
  const [bridge, native] = [hardware.ft232("BRIDGE"), hardware.pico("NATIVE")];
  machine.plug("1", bridge);
  machine.plug("2", native);
  const run = sh(`touch ~/began; ${awaiting("go")}; true <> "$(cat ~/file)"`);
  const actions = [
    { name: "flash", run },
    { name: "declared", run, reenumerates: true },
  ];
  const lab = await labWith(t, machine, { actions });
  async function across(action, socket, model, returned = model) {
    const on = await lab.on(model.serial);
    const task = await lab.submit(action, on);
    await until(() => existsSync(join(lab.home, "began")));
    machine.unplug(socket);
    writeFileSync(join(lab.home, "file"), machine.plug(socket, returned).node);
    lab.touch("go");
    const ended = await lab.ended(task);
    for (const name of ["go", "began"]) rmSync(join(lab.home, name));
    return ended;
  }
  t.is((await across("flash", "2", native, hardware.picoRom())).state, "succeeded");
  t.is((await across("declared", "1", bridge)).state, "succeeded");
  const refused = await across("flash", "1", bridge);
  t.regex(refused.stderr, /Permission denied/);
  t.regex(refused.remarks, /reenumerates: true/);
});

const [USER, DIALOUT] = [54_321, 54_322];
const UNIT = deployed("systemd/muster-agent.service");

/** Starts `muster` as a plain user, with what this unit gives it. The test's folders become that user's. */
function underUnit(unit) {
  return (args, { env }) => {
    // The checkout and Node may be in root's home folder.
    const own = tempDir();
    const [checkout, node] = [join(own, "muster"), join(own, "node")];
    mkdirSync(checkout);
    writeFileSync(node, "");
    const folders = [own, dirname(args.at(-1)), env.HOME, env.MUSTER_HARDWARE_ROOT, dirname(env.MUSTER_DEV_ROOT)];
    execFileSync("chown", ["-Rh", `${USER}`, ...folders]);
    const asService = ["sh", join(CHECKOUT, "test/support/as-service.sh"), unit, `${USER}`, `${DIALOUT}`];
    const mounts = [
      [CHECKOUT, checkout],
      [process.execPath, node],
    ];
    const command = [...asService, node, join(checkout, relative(CHECKOUT, MAIN)), ...args];
    return spawnWithMounts(mounts, command, { env: { ...env, XDG_CACHE_HOME: own }, cwd: "/" });
  };
}

/** A port that a plain user can open only by its group. */
async function newPort(t) {
  const path = await newPty(t, "exec cat");
  chmodSync(dirname(path), 0o755);
  chownSync(path, 0, DIALOUT);
  chmodSync(path, 0o660);
  return path;
}

/** Two boards with native USB. `reach` tells whose ports an action on a board can open. */
async function twoBoards(t, spawn, config = {}) {
  const machine = fakeMachine();
  const ports = { MINE: await newPort(t), OTHER: await newPort(t) };
  machine.plug("1", hardware.pico("MINE"), { wires: [ports.MINE] });
  machine.plug("2", hardware.pico("OTHER"), { wires: [ports.OTHER] });
  const lab = await labWith(t, machine, { actions: [EXEC], ...config }, spawn);
  const reach = async (serial) => (await lab.sh(opens(ports), await lab.on(serial))).stdout;
  const doctor = async () => (await runMuster(["agent", "doctor", "--state-dir", lab.stateDir])).stdout;
  return { lab, ports, reach, doctor };
}

for (const [who, user, spawn] of [
  ["root", 0, undefined],
  ["the service's user", USER, underUnit(UNIT)],
]) {
  asRoot(
    `under ${who}, a board that may re-enumerate is kept from other boards' ports, and gets new ones`,
    async (t) => {
      const { lab, ports, reach, doctor } = await twoBoards(t, spawn);
      t.deepEqual([await reach("MINE"), await reach("OTHER")], ["MINE ", "OTHER "]);
      const newTerminal = `/usr/bin/python3 -c 'import os; os.openpty()'`;
      const unmask = `umount "$(realpath ${ports.OTHER})" 2> /dev/null`;
      const later = opens({ new: '"$(cat ~/file)"', OTHER: ports.OTHER });
      const script = `id -u; touch ~/began; ${awaiting("go")}; ${unmask}; ${later}; ${newTerminal}`;
      const task = await lab.start(script, await lab.on("MINE"));
      await until(() => existsSync(join(lab.home, "began")));
      writeFileSync(join(lab.home, "file"), await newPort(t));
      lab.touch("go");
      t.like(await lab.ended(task), { stdout: `${user}\nnew `, state: "succeeded" });
      t.notRegex(lab.agent.output() + (await doctor()), /other boards/);
    },
  );
}

for (const isolation of ["landlock", "none"]) {
  asRoot(`the service's programs get none of its capabilities, with isolation: ${isolation}`, async (t) => {
    const { lab } = await twoBoards(t, underUnit(UNIT), { isolation });
    const { stdout } = await lab.sh("grep -E '^Cap(Prm|Amb)' /proc/self/status", await lab.on("MINE"));
    t.regex(stdout, /^CapPrm:\s0+\nCapAmb:\s0+\n$/);
  });
}

asRoot("an agent that cannot close other boards' ports says so once, and so does doctor", async (t) => {
  const unit = fileWith(readFileSync(UNIT, "utf8").replace(/^(PrivateUsers|AmbientCapabilities)=.*/gm, ""));
  const { lab, reach, doctor } = await twoBoards(t, underUnit(unit));
  t.deepEqual([await reach("MINE"), await reach("OTHER")], ["MINE OTHER ", "MINE OTHER "]);
  t.is(lab.agent.output().match(/can open other boards' ports/g)?.length, 1);
  t.regex(await doctor(), /programs .*can open other boards' ports.*muster agent install/);
});

asRoot("doctor warns of an agent that has the capabilities, but is refused a mount namespace", async (t) => {
  const refusing = ["--map-root-user", "sh", "-c", 'echo 0 > /proc/sys/user/max_mnt_namespaces && exec "$@"', "sh"];
  const spawn = (args, options) => spawnProgram("unshare", [...refusing, process.execPath, MAIN, ...args], options);
  const { reach, doctor } = await twoBoards(t, spawn);
  t.regex(await doctor(), /programs .*can open other boards' ports/);
  t.is(await reach("MINE"), "MINE OTHER ");
});
