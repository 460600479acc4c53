import { readFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { shellWord } from "../../../schemas/text.ts";
import { newPty, RESERVE } from "../../support/consoles.ts";
import { finished, MAIN, spawnMuster, spawnProgram, tempDir, until } from "../../support/process.ts";
import { awaiting, BOARD, EXEC, fileWith, newLab, sh } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";
import { fakeMachine, hardware } from "../../support/sysfs.ts";

const [XOFF, XON] = ["\x13", "\x11"];
const LEASE_MS = 8000;
const LEASE = ["--lease", `${LEASE_MS}ms`];
const LINES = 100_000;
const NUMBERS = Array.from({ length: LINES }, (_, index) => `${index + 1}\n`).join("");

const server = await sharedServer(test);
const env = { MUSTER_PROFILE: server.profilePath };
const get = (task_id) => server.admin.request("tasks/get", { task_id });

/** A command on a real pty, whose other end is the test's. */
function onTerminal(t, args, moreEnv = {}) {
  const pidFile = join(tempDir(), "pid");
  const command = `echo $$ > ${pidFile}; exec ${[process.execPath, MAIN, ...args].map(shellWord).join(" ")}`;
  const terminal = spawnProgram("script", ["-qefc", command, "/dev/null"], {
    env: { ...env, ...moreEnv, SHELL: "/bin/sh" },
    stdio: "pipe",
  });
  t.teardown(() => terminal.stop("SIGKILL"));
  return {
    ...terminal,
    type: (keys) => new Promise((resolve) => terminal.child.stdin.write(keys, resolve)),
    text: () => terminal.stdout().replaceAll("\r", ""),
    pid: () => Number(readFileSync(pidFile, "utf8")),
  };
}

/** Waits until the server has cancelled a task that nobody renews, and that had a longer lease than the commands'. */
async function aLeaseExpires() {
  const fields = { action: "none", selector: "board=none", client_lease_ms: LEASE_MS + 3000 };
  const { task_id } = await server.admin.request("tasks/submit", fields);
  await until(async () => (await get(task_id)).state === "cancelled");
}

test("run outlasts Ctrl-S, and then prints everything in order", async (t) => {
  const lab = await newLab(t, server);
  const script = `echo began; ${awaiting("go")}; seq ${LINES}; echo aside >&2; ${awaiting("end")}`;
  const run = onTerminal(t, ["run", "exec", "--device", lab.deviceId, ...LEASE, "--", ...sh(script)]);
  await run.waitFor("began");
  await run.type(XOFF);
  lab.touch("go");
  await aLeaseExpires();
  t.false(run.text().includes("aside"));
  lab.touch("end");
  await run.type(XON);
  t.is(await run.exited, 0);
  t.true(run.text().replace("aside\n", "").includes(`began\n${NUMBERS}`));
  t.regex(run.text(), /aside\n.*muster: t_\w+ succeeded on \S+\n$/s);
});

test("SIGTERM frees the board and ends run while its terminal is stopped, and so does a hang-up", async (t) => {
  const lab = await newLab(t, server);
  for (const hangUp of [false, true]) {
    const script = "while :; do echo began; sleep 0.1; done";
    const run = onTerminal(t, ["run", "exec", "--device", lab.deviceId, "--lease", "5m", "--", ...sh(script)]);
    const [, task_id] = await run.waitFor(/Submitted (t_\w+).*began/s);
    await run.type(XOFF);
    if (hangUp) run.child.kill("SIGKILL");
    else process.kill(run.pid(), "SIGTERM");
    await run.exited;
    t.like(await lab.ended({ task_id }), { state: "cancelled" });
  }
});

test("a console keeps its board while nothing reads its terminal, and loses no output", async (t) => {
  const machine = fakeMachine();
  machine.plug("1", hardware.ft232("A"), { wires: [await newPty(t, `head -c 1; seq ${LINES}; echo over; cat`)] });
  const lab = await newLab(t, server, { machine, config: { devices: [], actions: [RESERVE] } });
  const viewer = onTerminal(t, ["console", lab.deviceId, ...LEASE, "--until", "^over$"]);
  const [, task_id] = await viewer.waitFor(/in (t_\w+).*opens the menu/s);
  // A raw terminal passes Ctrl-S to the board, so this stalls as SSH does.
  viewer.child.stdout.pause();
  await viewer.type("\n");
  await aLeaseExpires();
  t.not((await get(task_id)).state, "cancelled");
  viewer.child.stdout.resume();
  t.is(await viewer.exited, 0);
  t.true(viewer.text().includes(`${NUMBERS}over`));
});

test("an agent keeps its task while its terminal is stopped", async (t) => {
  const lab = await newLab(t, server);
  await lab.agent.stop();
  const config = fileWith(JSON.stringify({ devices: [BOARD], actions: [EXEC] }));
  const args = ["agent", "--state-dir", lab.stateDir, "--config", config];
  const agent = onTerminal(t, args, { ...lab.machine.env, HOME: lab.home, MUSTER_LOG_LEVEL: "debug" });
  await agent.waitFor("is online");
  await agent.type(XOFF);
  const task = await lab.start(awaiting("end"), { lease_ms: LEASE_MS });
  await aLeaseExpires();
  lab.touch("end");
  t.like(await lab.ended(task), { state: "succeeded" });
  t.false(agent.text().includes(task.task_id));
  await agent.type(XON);
  await agent.waitFor(task.task_id);
});

test("pipes stay in blocking mode, for the command that reserve runs and after a kill", async (t) => {
  const lab = await newLab(t, server);
  const modes = fileWith("import os; print([os.get_blocking(fd) for fd in (0, 1, 2)])");
  const muster = `'${process.execPath}' '${MAIN}'`;
  const inner = `sleep 0.5; /usr/bin/python3 ${modes}; kill -9 $PPID`;
  const script = `: | { ${muster} reserve ${lab.deviceId} -- sh -c '${inner}'; /usr/bin/python3 ${modes}; } 2>&1 | cat`;
  const { stdout } = await finished(spawnProgram("sh", ["-c", script], { env }));
  t.regex(stdout, /^muster: .* holds board.*\[True, True, True\].*\[True, True, True\]/s);
});

test("run --all keeps its task while its pipe is full, and loses no output", async (t) => {
  const lab = await newLab(t, server);
  const script = `seq ${LINES}; ${awaiting("end")}`;
  await server.cli("devices", "label", lab.deviceId, "stalled=pipe");
  const on = ["--on", "stalled=pipe"];
  const run = spawnMuster(["run", "exec", "--all", ...on, ...LEASE, "--", ...sh(script)], { env });
  run.child.stdout.pause();
  await run.waitFor("Running on 1 device");
  await aLeaseExpires();
  lab.touch("end");
  run.child.stdout.resume();
  t.is(await run.exited, 0);
  t.true(
    run
      .stdout()
      .replaceAll(/^board \w+ \| /gm, "")
      .startsWith(NUMBERS),
  );
});
