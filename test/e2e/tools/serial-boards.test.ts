import { execFileSync } from "node:child_process";
import { existsSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { BREAK_PULSE, ESP32_BOOTLOADER, RESET_PULSE } from "../../../schemas/protocol/stream-constants.ts";
import { RESERVE, watched } from "../../support/consoles.ts";
import { runMuster, spawnProgram, tempDir, until } from "../../support/process.ts";
import { awaiting, newLab, sh } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";
import { fakeMachine, hardware } from "../../support/sysfs.ts";

const PYTHON = "/usr/bin/python3";
const PATIENTLY = { timeoutMs: 60_000 };
const SERIAL = { name: "serial", builtin: "serial" };
const server = await sharedServer(test);
const source = (name) => join(import.meta.dirname, "boards", name);
const LD_PRELOAD = join(tempDir(), "modem-lines.so");
execFileSync("cc", ["-shared", "-fPIC", "-o", LD_PRELOAD, source("modem-lines.c")]);

/** Shell that boots the board, and waits until it has printed its banner. */
const BOOT = "touch $BOARD/boot; while [ -e $BOARD/boot ]; do sleep 0.02; done";

/** A host with one modelled board. Programs find the board's folder in $BOARD. With `off`, it starts unplugged. */
async function labWith(t, kind, { model = hardware.pico("A"), off = false, actions = [], hooks = [], uart = {} } = {}) {
  const folder = tempDir();
  const file = (name) => join(folder, name);
  const board = spawnProgram(PYTHON, [source("board.py"), kind, folder]);
  t.teardown(() => board.stop());
  await board.waitFor("ready");
  const machine = fakeMachine();
  const plug = () => machine.plug("1", model, { wires: [file("pty")] });
  if (!off) plug();
  const env = { LD_PRELOAD, MODEM_LOG: file("lines"), MODEM_BROKEN: file("broken"), BOARD: folder };
  const config = {
    uart,
    devices: [{ name: "dut", match: { serial: "A" }, optional: true }],
    actions: [RESERVE, SERIAL, ...actions.map((action) => ({ ...action, env }))],
    hooks: hooks.map((hook) => ({ ...hook, env })),
    sandbox: { read: [LD_PRELOAD], write: ["~", folder] },
  };
  const lab = await newLab(t, server, { machine, env, config });
  return Object.assign(lab, {
    file,
    plug,
    /** What has happened to DTR and RTS: see modem-lines.c. */
    lines: () => readFileSync(file("lines"), "utf8").trim().replaceAll("\n", " "),
    serial: (params, fields = {}) => lab.run("serial", { params: { timeout_ms: 60_000, ...params }, ...fields }),
    async reserve() {
      const reservation = await server.admin.reserve({ device_id: lab.deviceId });
      t.teardown(() => reservation.release());
      return { reservation, ...(await watched(reservation)) };
    },
  });
}

test.serial("a port that has no break takes DTR and RTS, and a change that fails says so", async (t) => {
  const lab = await labWith(t, "uart");
  const { serial, reservation } = await lab.reserve();
  await serial.setLines(...ESP32_BOOTLOADER);
  t.is(lab.lines(), "o11 s01 s10 s00");
  await t.throwsAsync(serial.setLines(...BREAK_PULSE), { message: /cannot send a break/ });
  await serial.configure({ baud: 250_000, stop_bits: 2 });
  t.is(lab.lines(), "o11 s01 s10 s00", "new settings do not open the port again");

  const script =
    "import os, serial; p = serial.serial_for_url(os.environ['MUSTER_SERIAL_URL']); p.rts = False; p.baudrate = 300";
  await reservation.release();
  const env = { MUSTER_PROFILE: server.profilePath };
  t.is((await runMuster(["reserve", lab.deviceId, "--", PYTHON, "-c", script], { env })).code, 0);
  t.regex(lab.lines(), /o11 s10$/);

  const next = await lab.reserve();
  writeFileSync(lab.file("broken"), "");
  await t.throwsAsync(next.serial.setLines({ dtr: false }), { message: /lines cannot be set .*EIO/ });
  t.like(await next.serial.status(), { lines: { dtr: true } });
});

test.serial("the lines rest at the config's levels: after opening, a reset, an action and a return", async (t) => {
  const actions = [{ name: "script", run: ["true"] }];
  const lab = await labWith(t, "tinyusb", { actions, uart: { rts: false, open_wait: 0 } });
  const { serial, reservation, notices } = await lab.reserve();
  await serial.setLines(...RESET_PULSE);
  await reservation.run({ action: "script" });
  t.is(lab.lines(), "o11 s10 s01 s00 s10");

  await serial.setLines({ dtr: false, rts: true });
  await serial.configure({ baud: 1200, stop_bits: 2 });
  lab.machine.unplug("1");
  await until(() => notices.at(-1).state === "away");
  lab.plug();
  serial.write("hello\n");
  await serial.expect("got hello", PATIENTLY);
  t.like(await serial.status(), { lines: { dtr: true, rts: false }, settings: { baud: 115_200, stop_bits: 2 } });
});

test.serial("by default no input is lost to the bootloader of a board that its port's opening resets", async (t) => {
  const lab = await labWith(t, "arduino", { model: hardware.ch340("A") });
  t.like(await lab.serial({ send: "one", expect: "got \\w+\\n" }), { output: { match: "got one\n" } });
  await until(() => !existsSync(lab.file("open")));
  const { serial } = await lab.reserve();
  serial.write("two\n");
  t.is((await serial.expect(/got (\w+)\n/, PATIENTLY))[1], "two");
});

test.serial("sent characters keep the config's pace", async (t) => {
  const lab = await labWith(t, "uart", { uart: { char_delay: "50ms", open_wait: 0 } });
  t.is((await lab.serial({ send: "slow", expect: "got slow" })).state, "succeeded");
  t.regex((await lab.serial({ send: "x".repeat(100), timeout_ms: 500 })).message, /did not take the text/);
});

test.serial("a banner that follows a tool's use of the port is not missed", async (t) => {
  const useAndClose = "import serial, sys; serial.Serial(sys.argv[1], exclusive=True).close()";
  const actions = [
    { name: "flash", run: [...sh(`${PYTHON} -c "${useAndClose}" "$0" && ${BOOT}`), "{tty}"] },
    { name: "probe", run: sh(BOOT), uses_serial: true },
    { name: "replug", run: [...sh(`touch ~/began; ${awaiting("go")}; ${BOOT}`), "{tty}"] },
  ];
  const lab = await labWith(t, "uart", { actions });
  const { serial, reservation } = await lab.reserve();
  for (const [index, action] of ["flash", "probe"].entries()) {
    t.is((await reservation.run({ action })).state, "succeeded");
    t.is((await serial.expect(/banner (\d)/, PATIENTLY))[1], `${index + 1}`);
  }

  const running = reservation.run({ action: "replug" });
  await until(() => existsSync(join(lab.home, "began")));
  lab.machine.unplug("1");
  await until(() => !existsSync(lab.file("open")));
  lab.plug();
  await until(() => existsSync(lab.file("open")));
  lab.touch("go");
  await running;
  t.is((await serial.expect(/banner (\d)/, PATIENTLY))[1], "3");
});

test.serial("a tool's close is the port's last if it asks for a bootloader, or if the config says so", async (t) => {
  const touch = 'stty -F "$0" 1200; until [ -e $BOARD/bootloader ]; do sleep 0.02; done';
  const actions = [
    { name: "touch", run: [...sh(touch), "{tty}"], timeout: "1m" },
    {
      name: "alone",
      run: sh("while [ -e $BOARD/open ]; do sleep 0.02; done"),
      uses_serial: "exclusive",
      timeout: "1m",
    },
  ];
  const lab = await labWith(t, "uart", { actions });
  const { reservation } = await lab.reserve();
  for (const action of ["touch", "alone"]) {
    await until(() => existsSync(lab.file("open")));
    t.is((await reservation.run({ action })).state, "succeeded");
  }
});

test.serial("the boot output of a board that `before` switches on is kept, for a run and a console", async (t) => {
  const lab = await labWith(t, "uart", { hooks: [{ before: sh(BOOT) }] });
  t.like(await lab.serial({ expect: "banner \\d" }), { output: { match: "banner 1" } });
  const sent = await lab.serial({ send: "hello", expect: "banner|got hello" });
  t.like(sent, { output: { match: "got hello" } });
  t.regex(sent.stdout, /^banner 2/);
  t.is((await (await lab.reserve()).serial.expect(/banner (\d)/, PATIENTLY))[1], "3");
});

test.serial("a run waits for a UART that appears late for as long as its timeout allows", async (t) => {
  const lab = await labWith(t, "uart", {
    off: true,
    uart: { open_wait: 0 },
    actions: [{ name: "name", run: ["echo", "{tty}"] }],
    hooks: [{ before: sh("touch ~/on") }],
  });
  for (const [action, params] of [
    ["serial", { send: "late", expect: "got late", timeout_ms: 60_000 }],
    ["name", {}],
  ]) {
    const task = await lab.submit(action, { params });
    await until(() => existsSync(join(lab.home, "on")));
    const poweredAt = performance.now();
    await until(() => performance.now() - poweredAt > 3500);
    lab.plug();
    t.is((await lab.ended(task)).state, "succeeded");
    lab.machine.unplug("1");
    rmSync(join(lab.home, "on"));
  }
  const never = await lab.serial({ expect: "boot", timeout_ms: 100 });
  t.is(never.cause, "lab");
  t.regex(never.message, /did not open within 3000 ms. dut has no serial port now/);
});
