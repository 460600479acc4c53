import { spawn } from "node:child_process";
import { mkdirSync, readdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { until } from "../../support/process.ts";
import { awaiting, BOARD, EXEC, isRunning, newLab, sh } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);

const stay = (name) => `sh -c 'echo $$ > ~/${name}; exec sleep 100'`;
/** The ways in which scripts get a process out of their group, their session, their family and their environment. */
const ESCAPES = {
  plain: `${stay("plain")} &`,
  timeout: `timeout 100 ${stay("timeout")} &`,
  nohup: `nohup ${stay("nohup")} > /dev/null 2>&1 &`,
  daemon: `(cd /; setsid env -i HOME=$HOME ${stay("daemon")} < /dev/null > /dev/null 2>&1 &);`,
};
const NAMES = Object.keys(ESCAPES);
const SCATTER = `${Object.values(ESCAPES).join(" ")} for n in ${NAMES.join(" ")}; do until [ -s ~/$n ]; do sleep 0.05; done; done`;
/** Prints a line for each that still runs. */
const REPORT = `for n in ${NAMES.join(" ")}; do grep -s "^State:.[^Z]" /proc/$(cat ~/$n)/status; done; true`;
const scattered = (lab) => Promise.all(NAMES.map((name) => lab.pid(name)));

const ENDINGS = {
  succeeds: { last: "true", ended: { state: "succeeded" } },
  fails: { last: "exit 3", ended: { exit_code: 3 } },
  "is cancelled": { last: "wait", cancel: true, ended: { state: "cancelled" } },
  "kills its own group": { last: "kill 0", ended: { exit_code: 143 } },
  "kills its parent": { last: "kill -s KILL $PPID; wait", ended: { exit_code: 137 } },
};

for (const isolation of ["landlock", "none"]) {
  test.serial(
    `nothing that an action started is left for \`after\`, however it ends, with isolation: ${isolation}`,
    async (t) => {
      const lab = await newLab(t, server, { config: { isolation, hooks: [{ after: sh(`${REPORT}; echo after`) }] } });
      for (const [how, { last, cancel, ended }] of Object.entries(ENDINGS)) {
        for (const name of NAMES) lab.touch(name);
        const task = await lab.start(`${SCATTER}; ${last}`);
        const pids = await scattered(lab);
        if (cancel) await lab.cancel(task);
        t.like(await lab.ended(task), { ...ended, stdout: "after\n" }, how);
        t.deepEqual(pids.filter(isRunning), [], how);
      }
    },
  );
}

test("an action that runs out of time leaves nothing", async (t) => {
  const lab = await newLab(t, server, {
    config: { actions: [{ name: "hang", run: sh(`${SCATTER}; wait`), timeout: "15s" }] },
  });
  t.like(await lab.run("hang"), { cause: "timeout" });
  t.deepEqual((await scattered(lab)).filter(isRunning), []);
});

for (const hook of ["before", "after", "health"]) {
  test(`what \`${hook}\` starts does not outlive the attempt`, async (t) => {
    const lab = await newLab(t, server, {
      config: { hooks: [{ [hook]: sh(`[ -z "$MUSTER_TASK_ID" ] || { ${SCATTER}; }`) }] },
    });
    t.like(await lab.sh("true"), { state: "succeeded" });
    t.deepEqual((await scattered(lab)).filter(isRunning), []);
  });
}

test("what the check of an idle device starts is gone before a task runs", async (t) => {
  const lab = await newLab(t, server, { config: { hooks: [{ health: sh(SCATTER) }] } });
  await scattered(lab);
  t.like(await lab.sh(REPORT), { state: "succeeded", stdout: "" });
});

test("a helper that `before` starts serves the action, and `after` can stop it", async (t) => {
  const before = sh('mkfifo ask reply; while read -r word < ask; do echo "$word!" > reply; done & echo $! > helper');
  const after = sh("kill $(cat helper) && echo stopped");
  const lab = await newLab(t, server, { config: { hooks: [{ before, after }] } });
  t.like(await lab.sh("echo hello > ask; cat reply"), { state: "succeeded", stdout: "hello!\nstopped\n" });
});

test("output that trails a program through `tee` is kept", async (t) => {
  const lab = await newLab(t, server);
  const { stdout } = await lab.run("exec", {
    params: { argv: ["bash", "-c", "exec > >(tee out/log); echo last words"] },
  });
  t.is(stdout, "last words\n");
});

test("a process cannot shed its mark by changing its limits", async (t) => {
  const lab = await newLab(t, server);
  const script = `ulimit -x 0; ulimit -n 100; ${SCATTER}; ulimit -n`;
  t.like(await lab.run("exec", { params: { argv: ["bash", "-c", script] } }), { stdout: "100\n" });
  t.deepEqual((await scattered(lab)).filter(isRunning), []);
});

test("one device's cleanup leaves another device's processes alone", async (t) => {
  const lab = await newLab(t, server, { config: { devices: [BOARD, { ...BOARD, name: "other" }] } });
  const [one, other] = await lab.devices();
  await lab.start(`${SCATTER}; wait`, { device_id: one.device_id });
  const pids = await scattered(lab);
  await lab.sh("sleep 100 &", { device_id: other.device_id });
  t.true(pids.every(isRunning));
});

const DAEMON = `#!/bin/sh\nsh -c 'echo $$ > ~/$0; exec sleep 100' "$1" & wait\n`;
const START_DAEMONS =
  "setsid ~/relayd serve & setsid ~/relayd client & until [ -s ~/serve -a -s ~/client ]; do sleep 0.05; done";
async function labWithDaemon(t, config = {}) {
  const lab = await newLab(t, server, { config: { shared_daemons: ["relayd serve"], ...config } });
  writeFileSync(join(lab.home, "relayd"), DAEMON, { mode: 0o755 });
  return lab;
}

test("a daemon that the config names outlives its task, with its children, and its clients do not", async (t) => {
  const lab = await labWithDaemon(t);
  t.like(await lab.sh(START_DAEMONS), { state: "succeeded" });
  t.deepEqual([await lab.pid("serve"), await lab.pid("client")].map(isRunning), [true, false]);
});

test("a daemon loses its task's folder before the outputs are read", async (t) => {
  const lab = await newLab(t, server, { proxied: true, config: { shared_daemons: ["relayd"] } });
  const lateWrite = `echo $$ > ~/pid; ${awaiting("go")}; touch $MUSTER_OUT_DIR/late 2> ~/said; ls -L /proc/$$/cwd/out 2>> ~/said`;
  writeFileSync(join(lab.home, "relayd"), `#!/bin/sh\n${lateWrite}; echo $$ > ~/done`, { mode: 0o755 });
  const held = lab.proxy.holdAt("result");
  await lab.start("mkdir out/kept; setsid ~/relayd & until [ -s ~/pid ]; do sleep 0.05; done");
  await held;
  lab.touch("go");
  await lab.pid("done");
  t.regex(lab.read("said"), /late.*Permission denied\n.*No such file/);
  t.deepEqual(readdirSync(join(lab.stateDir, "attempts", lab.attemptFolders()[0], "work/out")), ["kept"]);
});

test("such a daemon is stopped if it is the action itself", async (t) => {
  const lab = await labWithDaemon(t, { actions: [{ name: "serve", run: ["./relayd", "serve"] }] });
  const task = await lab.submit("serve");
  const pid = await lab.pid("serve");
  await lab.cancel(task);
  await lab.ended(task);
  t.false(isRunning(pid));
});

for (const signal of ["SIGSTOP", "SIGKILL"]) {
  test.serial(
    `after ${signal} to the agent, the guard ends all of a retryable attempt but shared daemons`,
    async (t) => {
      const lab = await labWithDaemon(t, { hooks: [{ before: sh(`${stay("helper")} &`) }] });
      await lab.start(`${START_DAEMONS}; ${SCATTER}; wait`, { lease_ms: 6000, max_attempts: 2 });
      const pids = [...(await scattered(lab)), await lab.pid("helper"), await lab.pid("client")];
      t.true(pids.every(isRunning));
      lab.agent.child.kill(signal);
      await until(() => !pids.some(isRunning));
      t.true(isRunning(await lab.pid("serve")));
    },
  );
}

test("a killed agent ends all that was left on its return, but shared daemons", async (t) => {
  const lab = await labWithDaemon(t);
  await lab.start(`${START_DAEMONS}; ${SCATTER}; ${awaiting("orphaned")}`);
  const pids = await scattered(lab);
  await lab.agent.stop("SIGKILL");
  lab.touch("orphaned");
  t.true(pids.every(isRunning));
  await lab.launch().online();
  t.deepEqual(pids.filter(isRunning), []);
  t.true(isRunning(await lab.pid("serve")));
});

test("an upgraded agent ends what Muster 0.1.0 left", async (t) => {
  const lab = await newLab(t, server, { config: { actions: [EXEC] } });
  await lab.agent.stop();
  const folder = join(lab.stateDir, "attempts/old");
  mkdirSync(folder, { recursive: true });
  const env = { PATH: process.env.PATH, MUSTER_WORK_DIR: join(folder, "work") };
  const left = spawn("sleep", ["100"], { detached: true, env });
  t.teardown(() => left.kill());
  writeFileSync(join(folder, "journal.jsonl"), `\n${JSON.stringify({ format: 1, group: { id: left.pid } })}`);
  await lab.launch().online();
  t.false(isRunning(left.pid));
});
