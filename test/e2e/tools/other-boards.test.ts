import { existsSync, mkdirSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { newPty } from "../../support/consoles.ts";
import { until } from "../../support/process.ts";
import { awaiting, EXEC, newLab, sh } from "../../support/real-host.ts";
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
async function labWith(t, machine, config) {
  const lab = await newLab(t, server, { machine, config: { devices: [], share_adb: false, ...config } });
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

asRoot("under root, a board that may re-enumerate is kept from other boards' ports too", async (t) => {
  const machine = fakeMachine();
  const [mine, other] = [await newPty(t, "exec cat"), await newPty(t, "exec cat")];
  machine.plug("1", hardware.pico("MINE"), { wires: [mine] });
  machine.plug("2", hardware.pico("OTHER"), { wires: [other] });
  const lab = await labWith(t, machine, { actions: [EXEC] });
  const newTerminal = `/usr/bin/python3 -c 'import os; os.openpty()'`;
  for (const serial of ["MINE", "OTHER"]) {
    const ended = await lab.sh(`${opens({ MINE: mine, OTHER: other })}; ${newTerminal}`, await lab.on(serial));
    t.like(ended, { stdout: `${serial} `, state: "succeeded" });
  }
});
