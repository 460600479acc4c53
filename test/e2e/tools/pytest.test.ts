import { once } from "node:events";
import { readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { createServer } from "node:net";
import { join } from "node:path";
import test from "ava";
import { newPty, RESERVE } from "../../support/consoles.ts";
import { finished, MAIN, spawnProgram, until } from "../../support/process.ts";
import { folderWith, installPlugin, PYTEST, startPytest } from "../../support/pytest.ts";
import { newLab, sh } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);
const env = { ...installPlugin(), MUSTER_PROFILE: server.profilePath };
const pytest = (t, tests, args, under = []) => startPytest(t, tests, args, { env, under });
const reserve = (...args) => [process.execPath, MAIN, "reserve", ...args, "--"];
const held = async () => (await server.admin.request("reservations/list", {})).items;
const deviceOf = (entry) => /"muster_device" value="(.*?)"/.exec(entry)[1];
const reservationOf = (entry) => /"muster_reservation" value="(.*?)"/.exec(entry)[1];
const recordedExitCode = async (task_id) => (await server.admin.request("reservations/get", { task_id })).exit_code;

const WAIT_FOR_GO = `
def wait_for_go():
    import time
    print("waiting for go", flush=True)
    while not os.path.exists("go"): time.sleep(0.05)
`;

const teardowns = [];
test.before(async () => {
  const forAll = { teardown: (step) => teardowns.push(step) };
  const greeter = createServer((socket) => socket.end("hello")).listen(0, "127.0.0.1");
  await once(greeter.unref(), "listening");
  const devices = [
    ...["a", "b"].map((name) => ({ name, driver: "simulated", labels: { kind: "pair" } })),
    {
      name: "wired",
      path: await newPty(forAll, "exec cat"),
      uart: { baud: 57_600 },
      power: { run: { on: ["true"], off: ["true"] }, off_time: "0s" },
      services: Object.fromEntries(["greeter", "ssh"].map((name) => [name, `127.0.0.1:${greeter.address().port}`])),
    },
    { name: "portless", driver: "none", power: { run: { on: ["false"], off: ["true"] } } },
  ];
  const actions = [
    RESERVE,
    { name: "fails", run: sh("echo bad image >&2; exit 3") },
    { name: "toolless", run: ["/nonexistent/flasher"] },
  ];
  await newLab(forAll, server, { config: { devices, actions } });
});
test.after.always(() => Promise.all(teardowns.map((step) => step())));

test.serial("tests use a board, and each failure is reported with that board and its own console", async (t) => {
  const example = readFileSync(join(import.meta.dirname, "../../../examples/hardware-test/test_board.py"), "utf8");
  const tests = String.raw`${example}
def test_leaves_output(dut):
    dut.write("left over\nend\n")
    dut.expect("left")
def test_expect(dut):
    dut.write("\x1b[31mkernel panic\x1b[0m\n")
    dut.expect("left over", timeout=0.5)
def test_assert(request):
    dut = request.getfixturevalue("dut")
    dut.write("value=7\n")
    assert dut.expect(re.compile(r"(?i)VALUE=(?P<n>\d)"))["n"] == "8"
def test_action(dut):
    dut.run("fails")
def test_results(dut, tmp_path):
    ran = dut.run("fails", check=False)
    assert (ran.exit_code, ran.stderr) == (3, "bad image\n")
    assert dut.run("flash", check=False).exit_code == 126
    dut.run("flash-and-test", files={"firmware": __file__}, params={"suite": "smoke"}, out=tmp_path)
    assert (tmp_path / "report.json").exists()
def test_mistakes(dut):
    with pytest.raises(ValueError, match="no-such.bin"): dut.run("flash", files={"firmware": "no-such.bin"})
    with pytest.raises(ValueError, match="does not support"): dut.expect(re.compile(r"x\Z"))
    with pytest.raises(ValueError, match="timeout"): dut.expect("x", timeout=-1)
def test_interrupted_expect(dut):
    import signal
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        dut.expect("never", timeout=600)
    dut.write("one two")
    assert dut.expect("two").before == "one "
def test_lab(dut):
    dut.run("toolless")
@pytest.mark.xfail
def test_lab_under_xfail(dut):
    dut.run("toolless")
`;
  const { code, output, junit, outcomes } = await pytest(t, tests, ["--muster-on", "kind=pair"]).ended();
  t.deepEqual(outcomes, {
    test_boots_new_firmware_and_answers: "passed",
    test_leaves_output: "passed",
    test_expect: "failure",
    test_assert: "failure",
    test_action: "failure",
    test_results: "passed",
    test_mistakes: "passed",
    test_interrupted_expect: "passed",
    test_lab: "error",
    test_lab_under_xfail: "error",
  });
  t.regex(output, /3 failed, 5 passed, 2 errors/);
  t.regex(output, /"left over" did not appear within 500 ms. The last output.* was "kernel panic\\n"/);
  const title = `Console of ${deviceOf(junit.test_assert)} \\(d_\\w+\\), in t_\\w+ -+\n`;
  for (const text of [output, junit.test_expect]) t.regex(text, new RegExp(`${title}kernel panic(\n|<)`));
  for (const text of [output, junit.test_assert]) t.regex(text, new RegExp(`${title}value=7(\n|<)`));
  t.regex(junit.test_action, /exited with 3/);
  t.regex(junit.test_lab, /message="[^"]*Lab fault: .*flasher/);
  t.deepEqual([code, await recordedExitCode(reservationOf(junit.test_lab))], [1, 1]);
});

test.serial("inside `muster reserve`, tests get its power, services and port, and workers take turns", async (t) => {
  const tests = String.raw`
@pytest.mark.parametrize("n", range(2))
def test_all(dut, n):
    import socket
    assert dut.reservation == os.environ["MUSTER_RESERVATION"]
    os.mkdir("in use")
    assert (dut.power.off(), dut.power.cycle()) == ("off", "on")
    assert socket.create_connection(dut.service("greeter")).recv(5) == b"hello"
    with dut.open_serial() as port:
        port.write(b"\xff\x00")
        assert (port.baudrate, port.read(2)) == (57600, b"\xff\x00")
    os.rmdir("in use")
`;
  const { code, outcomes } = await pytest(t, tests, ["-n", "2"], reserve("wired")).ended();
  t.deepEqual([code, Object.values(outcomes)], [0, ["passed", "passed"]]);
});

test.serial("each xdist worker gets a board of its own, and one too many waits its turn past any limit", async (t) => {
  const tests = `${WAIT_FOR_GO}
@pytest.mark.parametrize("n", range(6))
def test_n(dut, n):
    wait_for_go()
    dut.write(f"test {n}")
    dut.expect(f"test {n}")
`;
  await until(async () => (await held()).length === 0);
  const run = pytest(t, tests, ["-n", "3", "--muster-on", "kind=pair", "--muster-args=--start-within 8s"]);
  const queued = await until(async () => {
    const all = await held();
    return all.filter(({ state }) => state === "held").length === 2 && all.find(({ state }) => state === "waiting");
  });
  // A run that is no peer of theirs, and began to wait later, gives up.
  const other = pytest(t, "def test_it(dut): pass", ["--muster-on", "kind=pair", "--muster-args=--start-within 9s"]);
  const refused = await other.ended();
  t.like(refused, { code: 125, outcomes: { test_it: "error" } });
  t.regex(refused.output, /muster: Waiting\..*Lab fault: No device was granted within 9 s/s);
  writeFileSync(join(run.cwd, "go"), "");
  const { code, junit } = await run.ended();
  t.is(code, 0);
  t.deepEqual([...new Set(Object.values(junit).map(deviceOf))].sort(), ["a", "b"]);
  t.is(new Set(Object.values(junit).map(reservationOf)).size, 3);
  t.is(await recordedExitCode(queued.task_id), 0);
});

test.serial("roles give a board each, and a failure shows both consoles", async (t) => {
  const tests = `
def test_pair(duts):
    assert {duts["tx"].name, duts["rx"].name} == {"a", "b"}
    for role, dut in duts.items(): dut.write(f"I am {role}")
    duts["rx"].expect("I am tx", timeout=0.5)
def test_one(dut): pass
`;
  const roles = ["--muster-as", "tx:kind=pair", "--muster-as", "rx:kind=pair"];
  const { junit, outcomes } = await pytest(t, tests, roles).ended();
  t.deepEqual(outcomes, { test_pair: "failure", test_one: "error" });
  t.regex(
    junit.test_pair,
    /"muster_tx_device".*"muster_rx_device".*Console of tx: .*I am tx.*Console of rx: .*I am rx/s,
  );
  t.regex(junit.test_one, /Use `duts`, with one of: tx, rx/);
});

test.serial("once a board is taken back, any failure is the lab's, and pytest exits with 125", async (t) => {
  const tests = `${WAIT_FOR_GO}
def test_power(dut): dut.power.on()
def test_no_console(dut): dut.expect("x")
def test_assert(dut):
    wait_for_go()
    assert False
def test_later(dut): dut.power.off()
def test_without_board(): pass
`;
  const run = pytest(t, tests, ["-s", "--muster-on", "portless"]);
  await run.waitFor("waiting for go");
  const { task_id } = (await held()).find(({ device_name }) => device_name === "portless");
  await server.admin.request("reservations/release", { task_id });
  writeFileSync(join(run.cwd, "go"), "");
  const { code, output, outcomes } = await run.ended();
  t.deepEqual([code, Object.values(outcomes)], [125, ["error", "error", "error", "error", "passed"]]);
  t.regex(output, /errors of the lab.*was not switched on.*has no serial port.\n[^\n]*released/s);
});

test.serial("a host that dies makes an error of one test, and the next gets another board, set up anew", async (t) => {
  const labWith = (name) =>
    newLab(t, server, { config: { devices: [{ name, driver: "simulated", labels: { kind: "spare" } }] } });
  const doomed = await labWith("doomed");
  const tests = `${WAIT_FOR_GO}
@pytest.fixture(scope="session")
def prepared(dut):
    yield dut.name
    dut.run("power-cycle")
def test_it(dut, prepared):
    wait_for_go()
    dut.expect("never", timeout=0.5)
def test_next(dut, prepared):
    assert prepared == dut.name == "spare"
`;
  const run = pytest(t, tests, ["-s", "--muster-on", "kind=spare"]);
  await run.waitFor("waiting for go");
  await labWith("spare");
  await doomed.agent.stop("SIGKILL");
  writeFileSync(join(run.cwd, "go"), "");
  const { code, outcomes, junit } = await run.ended();
  t.deepEqual([code, outcomes], [125, { test_it: "error", test_next: "passed" }]);
  t.is(await recordedExitCode(reservationOf(junit.test_next)), 0);
});

test.serial("a killed pytest frees its board without waiting for its lease, though a child lives on", async (t) => {
  const tests = `
def test_it(dut):
    import time
    if os.fork() == 0:
        while os.path.exists(__file__): time.sleep(0.2)
        os._exit(0)
    print("holding", dut.reservation, ".", flush=True)
    dut.expect("never", timeout=600)
`;
  const run = pytest(t, tests, ["-s", "--muster-on", "a", "--muster-args=--lease 1h"]);
  const [, task_id] = await run.waitFor(/holding (\w+) \./);
  run.child.kill("SIGKILL");
  t.is(await until(() => recordedExitCode(task_id)), 130);
  rmSync(join(run.cwd, "test_it.py"));
});

test.serial("a session refuses what it cannot use, with the reason, and goes on", async (t) => {
  const board = await server.admin.reserve({ selector: "kind=pair" });
  t.teardown(() => board.release());
  const start = (...args) =>
    spawnProgram(process.execPath, [MAIN, "session", "--reservation", board.id, ...args], {
      env,
      stdio: "pipe",
    });
  const mismatched = start("wired");
  t.is(await mismatched.exited, 2);
  t.regex(mismatched.stdout(), /"usage".*does not hold wired/);

  const session = start("kind=pair");
  await session.waitFor('"own":false');
  session.child.stdin.write(
    'nonsense\n{"id":1,"do":"dance"}\n{"id":2,"do":"check","role":"x"}\n{"id":3,"do":"check"}\n',
  );
  await session.waitFor('{"id":3,"result":null}');
  t.is(session.stdout().match(/"kind":"usage"/g).length, 3);
  session.child.stdin.end();
  t.is(await session.exited, 0);
  t.like(await server.admin.request("reservations/get", { task_id: board.id }), { state: "held" });
});

function underLabgrid(files, target, command) {
  const cwd = folderWith(files);
  const [program, ...args] = [...reserve("--labgrid", ...target), ...command];
  return finished(spawnProgram(program, args, { env, cwd })).then((result) => ({ ...result, cwd }));
}

test.serial("a labgrid suite with no environment gets the console at its own rate, power and SSH", async (t) => {
  const tests = `
import socket
def test_it(target):
    console = target.get_driver("ConsoleProtocol")
    target.get_driver("PowerProtocol").cycle()
    console.sendline("echo")
    console.expect("echo")
    ssh = target.get_resource("NetworkService")
    assert socket.create_connection((ssh.address, ssh.port)).recv(5) == b"hello"
    assert (ssh.username, console.port.speed) == ("root", 57600)
`;
  const { code, stdout } = await underLabgrid({ "test_it.py": tests }, ["wired"], PYTEST);
  t.regex(stdout, / 1 passed/);
  t.is(code, 0);
});

test.serial("a labgrid suite keeps its own targets, names, users, templates and relative paths", async (t) => {
  const environment = `
imports: [helper.py]
images: { app: !template "$BASE/app.bin" }
targets:
  board:
    features: [wifi]
    resources:
      - RawSerialPort: { name: uart, port: /dev/nonexistent }
      - { cls: NetworkPowerPort, model: netio, host: pdu.invalid, index: 1 }
      - NetworkService: { address: board.invalid, username: "007" }
    drivers:
      - NetworkPowerDriver: { name: mains }
      - SerialDriver: &slow { txdelay: 0.0, bindings: { port: uart } }
  peer:
    resources: { RemotePlace: { name: elsewhere } }
    drivers: { SerialDriver: *slow }
`;
  const tests = `
import os, pytest, helper, labgrid.driver
def test_it(env):
    board, peer = env.get_target("board"), env.get_target("peer")
    power = board.get_driver("NetworkPowerDriver", name="mains")
    assert power is board.get_driver("PowerProtocol") is board.get_driver(labgrid.driver.powerdriver.NetworkPowerDriver)
    power.on()
    with pytest.raises(RuntimeError, match="cannot tell"): power.get()
    labgrid.Environment(os.environ["LG_ENV"])
    ssh = board.get_resource("NetworkService")
    assert (ssh.address, ssh.username) == ("127.0.0.1", "007")
    assert env.config.get_image_path("app") == os.path.abspath("lab/app.bin")
    assert env.get_target_features() == {"wifi"}
    for console in board.get_driver("SerialDriver"), peer.get_driver("SerialDriver"):
        console.sendline("echo")
        console.expect("echo")
`;
  const files = { "lab/env.yaml": environment, "lab/helper.py": "", "test_it.py": tests };
  const command = [...PYTEST, "--lg-env", "lab/env.yaml"];
  const { stdout, cwd } = await underLabgrid(files, ["--as", "board:wired", "--as", "peer:a"], command);
  t.regex(stdout, / 1 passed/);
  t.deepEqual(
    readdirSync(join(cwd, "lab")).filter((name) => name.endsWith(".yaml")),
    ["env.yaml"],
  );
  const refused = await underLabgrid(files, ["wired"], command);
  t.is(refused.code, 2);
  t.regex(refused.stderr, /has no target main.*board, peer/);
});
