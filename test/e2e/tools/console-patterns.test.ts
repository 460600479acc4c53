import { execFileSync } from "node:child_process";
import { join } from "node:path";
import test from "ava";
import { newKey, newPty, RESERVE, watched } from "../../support/consoles.ts";
import { freePort, MAIN, runMuster, spawnMuster, spawnProgram, tempDir, until } from "../../support/process.ts";
import { newLab, sh } from "../../support/real-host.ts";
import { ownServer, sharedServer } from "../../support/shared-server.ts";
import { fakeMachine, hardware } from "../../support/sysfs.ts";

const shared = await sharedServer(test);
const SERIAL = { name: "serial", builtin: "serial" };
const BRIEFLY = { timeoutMs: 500 };
const PATIENTLY = { timeoutMs: 60_000 };

/** It numbers its boots, and answers each line. `flood` is 4 MB that end with a banner. */
const BOARD = String.raw`
boots=0
while read -r line; do
  case $line in
    boot*) boots=$((boots + 1)); printf '\033[32mboot\033[0m %s\r\nlogin: ' $boots ;;
    flood*) yes 'some output' | head -c 4000000; printf '\r\nboot 0\r\n' ;;
    quiet*) ;;
    *) printf 'OK\r\n' ;;
  esac
done`;

async function reserved(t, wire, actions, server = shared) {
  const machine = fakeMachine();
  machine.plug("1", hardware.ft232("A"), { wires: [wire] });
  const lab = await newLab(t, server, { machine, config: { devices: [], actions: [RESERVE, SERIAL, ...actions] } });
  const { client, profilePath } = await newKey(t, server, `key-${lab.hostId}`);
  const board = await client.reserve({ device_id: lab.deviceId, for_ms: 600_000 });
  const env = { MUSTER_PROFILE: profilePath, MUSTER_RESERVATION: board.id };
  return {
    board,
    env,
    run: async (action, params = {}) => lab.ended(await board.run({ action, params })),
  };
}

/** `reset` and `off` leave the port to the consoles, and `flash` takes it. */
async function scripted(t, server?) {
  const wire = await newPty(t, BOARD);
  const actions = [
    { name: "reset", run: sh(`echo boot > ${wire}`), uses_serial: false },
    { name: "off", run: ["true"], uses_serial: false },
    { name: "flash", run: ["true", "{tty}"] },
  ];
  return reserved(t, wire, actions, server);
}

/** Shows that --until has been given all the output so far, and has not matched it. */
async function untilKeepsWaiting(t, env, pattern, replayed) {
  const waiting = spawnMuster(["console", "--until", `${pattern}|OK`], { env, stdio: "pipe" });
  t.teardown(() => waiting.stop());
  await waiting.waitFor(replayed);
  waiting.child.stdin.write("hello\n");
  await waiting.waitFor("OK");
  t.is(await waiting.exited, 0);
}

test.serial("--until sees the banner of the last action, and none from before it", async (t) => {
  const { run, env } = await scripted(t);
  await run("reset");
  t.is((await runMuster(["console", "--until", "^boot 1$"], { env })).code, 0);
  await run("off");
  await untilKeepsWaiting(t, env, "login:", "login:");
});

test.serial(
  "a banner that comes while a script has the port is not missed, and what the script read stays its own",
  async (t) => {
    const wire = await newPty(t, BOARD);
    const actions = [
      { name: "reset", run: sh('echo boot > "$MUSTER_DEVICE_TTY"; sleep 0.5') },
      { name: "ask", run: ["sh", "-c", 'echo hello > "$1"; head -c 4 "$1"', "sh", "{tty}"] },
    ];
    const { board, run } = await reserved(t, wire, actions);
    const { serial, text } = await watched(board);
    for (const boots of ["1", "2"]) {
      await run("reset");
      t.is((await serial.expect(/boot (\d)/, PATIENTLY))[1], boots);
      t.is((await run("ask")).stdout, "OK\r\n");
    }
    t.false(text().includes("OK"));
  },
);

test.serial("expect skips an earlier boot, on a console opened before the run or after it", async (t) => {
  const { board, run } = await scripted(t);
  const early = await watched(board);
  await run("reset");
  await until(() => early.text().includes("login:"));
  await run("reset");
  await until(() => early.text().includes(" 2\r\nlogin: "));
  for (const serial of [early.serial, await board.console()]) {
    t.is((await serial.expect(/boot (\d)\r\n/))[1], "2");
  }
  t.truthy(await early.serial.expect("login", { timeoutMs: 0 }));

  const late = await board.console({ replay: false });
  await run("flash");
  await t.throwsAsync(early.serial.expect(":", BRIEFLY), {
    message: /since the action flash began was "". That action had the port/,
  });
  await run("reset");
  t.is((await late.expect(/boot (\d)/))[1], "3");
});

test.serial("output that is still on its way when another process runs an action is not matched", async (t) => {
  const { board, env } = await scripted(t);
  const serial = await board.console();
  // This process reads nothing meanwhile, so the flood is still in the sockets and on the host.
  const muster = (...args) =>
    execFileSync(process.execPath, [MAIN, ...args], { env, maxBuffer: 2 ** 24, stdio: "pipe" });
  muster("run", "serial", "--param", "send=flood", "--param", "expect=boot 0", "--param", "timeout_ms=60000");
  muster("run", "reset");
  t.is((await serial.expect(/boot (\d)/, PATIENTLY))[1], "1");
});

test.serial("a wait that begins during an outage starts from the last action all the same", async (t) => {
  const server = await ownServer(t, shared);
  const { board, run } = await scripted(t, server);
  const { serial, text, notices } = await watched(board);
  await run("reset");
  await until(() => text().includes("login:"));
  await run("reset");
  await server.stop("SIGKILL");
  await until(() => notices.some(({ up }) => up === false));
  const waiting = serial.expect(/boot (\d)/, PATIENTLY);
  await server.start();
  t.is((await waiting)[1], "2");
});

test.serial("the serial action sees what came since the last action, once, and never an earlier boot", async (t) => {
  const { board, run } = await scripted(t);
  const { serial, text, notices } = await watched(board);
  for (const boots of [1, 2]) {
    await run("reset");
    await until(() => text().endsWith(` ${boots}\r\nlogin: `));
  }
  t.like(await run("serial", { expect: "^boot (\\d)$" }), { output: { groups: ["2"] } });
  t.like(await run("serial", { expect: "login:" }), { state: "succeeded" });
  t.like(await run("serial", { expect: "login:", timeout_ms: 300 }), { exit_code: 1 });
  t.is((await serial.expect(/boot (\d)/))[1], "2");

  await run("reset");
  await until(() => text().endsWith(" 3\r\nlogin: "));
  await run("off");
  t.like(await run("serial", { expect: "login:", timeout_ms: 300 }), { exit_code: 1, stdout: "" });
  t.deepEqual(
    notices.map(({ state }) => state),
    ["open"],
  );
});

test.serial("the serial action does not pass on the answer to an earlier send", async (t) => {
  const { board, run } = await scripted(t);
  const { serial, text } = await watched(board);
  await run("serial", { send: "first" });
  await until(() => text().includes("OK"));
  t.like(await run("serial", { send: "quiet", expect: "OK", timeout_ms: 300 }), { exit_code: 1 });
  await t.throwsAsync(serial.expect("OK", BRIEFLY));
  await run("serial", { send: "second" });
  t.like(await run("serial", { expect: "OK" }), { state: "succeeded" });
});

test.serial("a send that the board does not take ends at its time limit, and the port still works", async (t) => {
  const go = join(tempDir(), "go");
  const wire = await newPty(t, `until [ -e ${go} ]; do sleep 0.1; echo busy; done`);
  const { board, run } = await reserved(t, wire, []);
  const send = "x".repeat(30_000);
  const stuck = await until(async () => {
    const ended = await run("serial", { send, timeout_ms: 300 });
    return ended.state === "failed" && ended;
  });
  t.regex(stuck.message, /did not take the text/);
  t.truthy(await (await board.console({ replay: false })).expect("busy"));
});

test.serial("on the simulated board, a power cycle's banner is there for the serial action", async (t) => {
  const lab = await newLab(t, shared);
  const board = await shared.admin.reserve({ device_id: lab.deviceId });
  t.teardown(() => board.release());
  const serial = async (params) =>
    (await board.run({ action: "serial", params: { timeout_ms: 500, ...params } })).state;
  t.is(await serial({ send: "PASS" }), "succeeded");
  await board.run({ action: "power-cycle" });
  t.is(await serial({ expect: "PASS" }), "failed");
  t.is(await serial({ expect: "^ready$" }), "succeeded");
  t.is(await serial({ send: "hello", expect: "^hel+o$" }), "succeeded");
});

test.serial("U-Boot in QEMU is reset, waited for, asked and switched off", async (t) => {
  const [wire, uart, monitor] = [join(tempDir(), "pty"), await freePort(), await freePort()];
  const cable = spawnProgram("socat", ["-d", "-d", `PTY,link=${wire},rawer`, `TCP-LISTEN:${uart},bind=127.0.0.1`]);
  t.teardown(() => cable.stop());
  await cable.waitFor("listening on");
  const qemu = spawnProgram("qemu-system-arm", [
    ...["-M", "virt", "-S", "-display", "none", "-nic", "none", "-bios", "/usr/lib/u-boot/qemu_arm/u-boot.bin"],
    ...["-serial", `tcp:127.0.0.1:${uart}`, "-monitor", `tcp:127.0.0.1:${monitor},server,nowait`],
  ]);
  t.teardown(() => qemu.stop());
  await cable.waitFor("starting data transfer");
  const power = (name, commands) => ({
    name,
    run: sh(`printf '${commands}' | socat -t 5 - TCP:127.0.0.1:${monitor},retry=50,interval=0.1`),
    recovery: true,
  });
  const actions = [power("power-cycle", "system_reset\\ncont\\n"), power("power-off", "stop\\n")];
  const { board, run, env } = await reserved(t, wire, actions);
  const serial = await board.console();
  const ask = (params) => run("serial", { newline: "cr", timeout_ms: 60_000, ...params });

  for (const boot of ["alpha", "beta"]) {
    await run("power-cycle");
    t.is((await runMuster(["console", "--until", "^U-Boot 20"], { env })).code, 0);
    t.like(await ask({ expect: "^=> $" }), { state: "succeeded" });
    t.notRegex((await serial.expect(/.*^=> /ms, PATIENTLY))[0], /alpha/);
    t.like(await ask({ send: `echo ${boot}X\b`, expect: `^(=> )?echo ${boot}\\n${boot}$` }), { state: "succeeded" });
    t.like(await ask({ expect: "=> " }), { state: "succeeded" });
  }
  await run("power-off");
  t.like(await ask({ expect: "U-Boot|=>", timeout_ms: 500 }), { exit_code: 1 });
  await t.throwsAsync(serial.expect(/U-Boot|=>/, BRIEFLY));
});
