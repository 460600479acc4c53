import { execFileSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { existsSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { PassThrough } from "node:stream";
import test from "ava";
import { serveConsole } from "../../../client/console/local-port.ts";
import { limits } from "../../../schemas/limits.ts";
import { benchPath } from "../../bench/harness/programs.ts";
import { newPty, RESERVE, watched } from "../../support/consoles.ts";
import { finished, MAIN, runMuster, spawnProgram, tempDir, until } from "../../support/process.ts";
import { awaiting, EXEC, fileWith, newLab, sh } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";
import { fakeMachine, hardware } from "../../support/sysfs.ts";

const PYTHON = "/usr/bin/python3";
const MIB = 2 ** 20;
const server = await sharedServer(test);
const env = { MUSTER_PROFILE: server.profilePath };

async function labWith(t, scripts, { model = hardware.ft232("A"), actions = [], ...config } = {}) {
  const machine = fakeMachine();
  const wires = await Promise.all(scripts.map((script) => newPty(t, script)));
  machine.plug("1", model, { wires });
  const lab = await newLab(t, server, {
    machine,
    config: { devices: [], actions: [RESERVE, EXEC, ...actions], ...config },
  });
  async function reserve() {
    const board = await server.admin.reserve({ device_id: lab.deviceId });
    t.teardown(() => board.release());
    return board;
  }
  return Object.assign(lab, { wires, reserve });
}

async function consoleOnTerminal(t, args) {
  const command = fileWith(`exec '${process.execPath}' '${MAIN}' console ${args}`);
  const terminal = spawnProgram("socat", ["-", `EXEC:sh ${command},pty,setsid,ctty,stderr`], { env, stdio: "pipe" });
  t.teardown(() => terminal.stop());
  await terminal.waitFor("opens the menu");
  return terminal;
}

test.serial("10 MiB of random bytes pass each way at once, unchanged", async (t) => {
  const [toBoard, fromBoard] = [randomBytes(10 * MIB), randomBytes(10 * MIB)];
  const heard = fileWith("");
  const lab = await labWith(t, [`head -c 1 >/dev/null; cat ${fileWith(fromBoard)} & exec cat > ${heard}`]);
  const { serial, bytes, length } = await watched(await lab.reserve());
  serial.write("!");
  await serial.expect(/./s);
  serial.end(toBoard);
  await once(serial, "finish");
  await until(() => length() >= fromBoard.length && statSync(heard).size >= toBoard.length);
  t.true(bytes().equals(fromBoard));
  t.true(readFileSync(heard).equals(toBoard));
});

test.serial("a board is still heard while it takes no input", async (t) => {
  const go = join(tempDir(), "go");
  const script = `head -c 1 >/dev/null; until [ -e ${go} ]; do sleep 0.3; echo busy; done; exec cat >/dev/null`;
  const serial = await (await (await labWith(t, [script])).reserve()).console();
  serial.write(Buffer.alloc(4 * MIB));
  await t.notThrowsAsync(serial.expect("busy\nbusy", { timeoutMs: 30_000 }));
  writeFileSync(go, "");
});

test.serial("a late viewer is told exactly how much the replay has lost", async (t) => {
  const output = Buffer.concat([randomBytes(limits.consoleReplayBytes + 1000), Buffer.from("THE END")]);
  const lab = await labWith(t, [`head -c 1 >/dev/null; cat ${fileWith(output)}; exec cat`]);
  const board = await lab.reserve();
  const early = await watched(board);
  early.serial.write("!");
  await until(() => early.length() + early.notices.reduce((sum, { bytes = 0 }) => sum + bytes, 0) === output.length);
  const late = await watched(board);
  await until(() => late.length() >= limits.consoleReplayBytes);
  t.like(late.notices[0], { type: "gap", bytes: 1007 });
  t.true(late.bytes().equals(output.subarray(1007)));
  await t.throwsAsync((await board.console()).expect("THE END"), { message: /1007 bytes of output were lost/ });
});

test.serial("the console follows a board that is unplugged, and keeps its baud rate and its input", async (t) => {
  const lab = await labWith(t, ["exec cat"]);
  const { serial, notices, text } = await watched(await lab.reserve());
  await t.throwsAsync(serial.configure({ baud: -1 }), { code: "invalid_request" });
  await serial.configure({ baud: 57_600 });
  serial.write("one ");
  await serial.expect("one");
  lab.machine.unplug("1");
  await until(() => notices.at(-1).state === "away");
  serial.write("two");
  // Another board takes the old tty's name.
  lab.machine.plug("2", hardware.ft232("B"), { wires: [await newPty(t, "exec sed -u s/^/stranger/")] });
  const wire = await newPty(t, "exec cat");
  lab.machine.plug("1", hardware.ft232("A"), { wires: [wire] });
  await serial.expect("two");
  t.is(text(), "one two");
  t.is(String(execFileSync("stty", ["-F", wire, "speed"])), "57600\n");
  await t.throwsAsync(serial.setLines({ dtr: false }), { message: /lines cannot be set/ });
});

test.serial("it attaches when a powered-off board's UART appears", async (t) => {
  const devices = [{ name: "dut", match: { serial: "OFF" }, optional: true }];
  const lab = await newLab(t, server, { config: { devices, actions: [{ ...RESERVE, recovery: true }] } });
  const board = await server.admin.reserve({ device_id: lab.deviceId });
  const { serial, notices } = await watched(board);
  await until(() => notices.at(-1)?.state === "away");
  lab.machine.plug("1", hardware.pico("OFF"), { wires: [await newPty(t, "while echo boot; do sleep 0.1; done")] });
  t.truthy(await serial.expect("boot"));
  await board.release();
});

test.serial("an action that needs the port gets it alone, and one that does not leaves the console be", async (t) => {
  const flash = {
    name: "flash",
    run: sh(`exec 3<>"$0"; flock -n 3 && echo image >&3 && head -n 1 <&3`).concat("{tty}"),
  };
  const power = { name: "power", run: sh(`touch ~/began; ${awaiting("go")}`), recovery: true };
  const lab = await labWith(t, ["exec cat"], { actions: [flash, power] });
  const board = await lab.reserve();
  const { serial, notices, text } = await watched(board);
  t.like(await lab.run("flash", { reservation: board.id }), { state: "succeeded", stdout: "image\n" });
  const powering = board.run({ action: "power" });
  await until(() => existsSync(`${lab.home}/began`));
  serial.write("booting");
  await serial.expect("booting");
  lab.touch("go");
  t.is((await powering).state, "succeeded");
  t.is(text(), "booting");
  t.deepEqual(
    notices.map(({ state }) => state),
    ["open", "lent", "open"],
  );
});

test.serial("each port of an adapter has a console of its own", async (t) => {
  const lab = await labWith(t, ["exec sed -u s/^/zero/", "exec sed -u s/^/one/"], { model: hardware.ft4232("Q") });
  const board = await lab.reserve();
  await t.throwsAsync(board.console(), { message: /Name one of: if0, if1/ });
  const serial = await board.console({ port: "if1" });
  serial.write("?\n");
  t.is((await serial.expect(/\w+\?/))[0], "one?");
});

test.serial("pyserial uses the board through MUSTER_SERIAL_URL as if it were local", async (t) => {
  const lab = await labWith(t, ["exec cat"]);
  const script = `
import os, serial, subprocess, sys
port = serial.serial_for_url(os.environ["MUSTER_SERIAL_URL"], baudrate=9600, stopbits=2, timeout=30)
data = bytes(range(256)) + b"\\xff" * 9 + b"\\r\\0\\r\\n" + os.urandom(100_000)
port.write(data)
assert port.read(len(data)) == data
port.baudrate = 460800
print(subprocess.check_output(["stty", "-a", "-F", sys.argv[1]], text=True), port.cts)
try:
    port.parity = serial.PARITY_MARK
except ValueError as error:
    print(error)
`;
  const args = ["reserve", lab.deviceId, "--", PYTHON, "-c", script, lab.wires[0]];
  const { code, stdout, stderr } = await runMuster(args, { env });
  t.is(code, 0, stderr);
  t.regex(stdout, /speed 460800 baud.* cstopb .*False\nremote rejected value for option 'parity'/s);
});

test.serial(
  "pyserial's changes of the lines reach the host as whole sequences, even if the host is slow",
  async (t) => {
    const sequences = [];
    const settings = { baud: 9600, data_bits: 8, parity: "none", stop_bits: 1, flow_control: "none" };
    const status = async () => ({ settings, lines: {} });
    const setLines = (...steps) => new Promise(() => sequences.push(steps));
    const open = () => Object.assign(new PassThrough(), { status, configure: status, setLines });
    const local = await serveConsole(open, "rfc2217://", {});
    t.teardown(local.close);
    const script = `
import serial, sys, time
port = serial.serial_for_url(sys.argv[1])
port.dtr = False; port.rts = True; time.sleep(0.1)
port.dtr = True; port.rts = False; time.sleep(0.05)
port.dtr = False
port.send_break(0.01)
port.close()
`;
    t.like(await finished(spawnProgram(PYTHON, ["-c", script, local.url])), { code: 0, stderr: "" });
    await until(() => sequences.flat().at(-1)?.break === false);
    const steps = sequences.flat().slice(2);
    t.true(steps[1].hold_ms >= 100);
    // Whether two changes count as one moment depends on this machine's load, and is tested without a clock.
    const changes = steps.flatMap(({ hold_ms: _, ...lines }) =>
      Object.entries(lines).map((change) => change.join(" ")),
    );
    t.is(changes.join(), "dtr false,rts true,dtr true,rts false,dtr false,break true,break false");
  },
);

test.serial("on a terminal, Ctrl-C goes to the board, the menu works, and leaving frees the board", async (t) => {
  const lab = await labWith(t, ["exec cat"]);
  const terminal = await consoleOnTerminal(t, lab.deviceId);
  terminal.child.stdin.write("a\x03b");
  // A change of rate discards whatever is still in the port's buffers.
  await terminal.waitFor("a\x03b");
  terminal.child.stdin.write("\x1ds230400\r");
  await terminal.waitFor("230400 baud 8N1, DTR on, RTS on");
  terminal.child.stdin.write("\x1dq");
  await terminal.exited;
  t.is((await lab.ended({ task_id: /t_\w+/.exec(terminal.output())[0] })).state, "succeeded");
});

test.serial("a terminal is asked only live queries, while a pipe and the log get every byte", async (t) => {
  const board = await (await labWith(t, ["exec cat"])).reserve();
  const serial = await board.console();
  const earlier = "one\x1b[6n\x1b[ctwo";
  serial.write(earlier);
  await serial.expect(earlier);
  const log = join(tempDir(), "console.log");
  const [terminal, piped] = await Promise.all([
    consoleOnTerminal(t, `${board.id} --log ${log} --until three`),
    runMuster(["console", board.id, "--until", "two"], { env }),
  ]);
  serial.write("\x1b[5nthree");
  await terminal.waitFor("\x1b[5nthree");
  t.regex(terminal.output(), /one.*two/s);
  t.deepEqual(terminal.output().match(/\[\d?[nc]/g), ["[5n"]);
  t.is(piped.stdout, earlier);
  t.true(readFileSync(log, "utf8").includes(earlier));
});

test.serial("the checks of the consoles' benchmark hold", async (t) => {
  const args = ["--import=tsx", benchPath("main.ts"), "consoles", "--smoke", "--no-peers"];
  const { code, stdout, stderr } = await finished(spawnProgram(process.execPath, args));
  t.is(code, 0, stderr);
  t.regex(stdout, /Bytes that they lost +[\d,]+ B/);
});
