import { createHash } from "node:crypto";
import { chmodSync, existsSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { tempDir, until } from "../../support/process.ts";
import { awaiting, BOARD, EXEC, fileWith, isRunning, newLab, sh } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";
import { fakeMachine, hardware } from "../../support/sysfs.ts";

const server = await sharedServer(test);

test("a simulated board is flashed and tested with no config, and then boots that firmware", async (t) => {
  const lab = await newLab(t, server, { config: { actions: [] } });
  t.like(await lab.device(), {
    actions: ["flash", "flash-and-test", "power-cycle", "serial", "reserve"],
    recovery_actions: ["power-cycle"],
  });
  const files = { firmware: await server.admin.upload(fileWith("version 2")) };
  const firmware = createHash("sha256").update("version 2").digest("hex");
  const tested = await lab.run("flash-and-test", { files, params: { suite: "full" } });
  t.like(tested, { state: "succeeded", exit_code: 0, output: { firmware, passed: 9, failed: 0 } });
  const [report] = await server.admin.download(tested.task, tempDir());
  t.like(JSON.parse(readFileSync(report, "utf8")), { simulated: true, firmware });
  t.like(await lab.run("power-cycle"), { output: { firmware } });
  t.like(await lab.run("serial", { params: { send: "n=42", expect: "n=(\\d+)\\r" } }), { output: { groups: ["42"] } });

  const failing = await lab.run("flash-and-test", { files, params: { suite: "failing" } });
  t.like(failing, { cause: "action", exit_code: 1, files: [{ path: "report.json" }] });
});

test("a dozen devices run their `after` hooks at once, and the agent warns of nothing", async (t) => {
  const devices = Array.from({ length: 12 }, (_, index) => ({ ...BOARD, name: `board-${index}` }));
  const hooks = [{ after: sh(`printf . >> ~/begun; ${awaiting("go")}`) }];
  const lab = await newLab(t, server, { config: { devices, hooks } });
  const tasks = await Promise.all((await lab.devices()).map(({ device_id }) => lab.start("true", { device_id })));
  await until(() => lab.read("begun").length === devices.length);
  lab.touch("go");
  for (const task of tasks) t.is((await lab.ended(task)).state, "succeeded");
  t.notRegex(lab.agent.output(), /Warning/);
});

test("a program's exit code, signal and two streams come back as they were", async (t) => {
  const lab = await newLab(t, server);
  const failed = await lab.sh("echo out; echo err > /dev/stderr; echo more > /dev/stdout; cat; exit 7");
  t.like(failed, { state: "failed", cause: "action", exit_code: 7, stdout: "out\nmore\n", stderr: "err\n" });
  t.like(await lab.sh("kill -s SEGV $$"), { cause: "action", exit_code: 139 });
  t.like(await lab.sh("kill -s KILL $$", { max_attempts: 2 }), { cause: "action", exit_code: 137, attempt: 1 });
  t.like(await lab.run("exec", { params: { argv: ["no-such-tool"] } }), { cause: "action", exit_code: 127 });
  await t.throwsAsync(lab.run("exec", { params: { argv: "ls -l" } }), { code: "rejected" });
});

test("an action gets a fresh folder, a clean environment and its device as it is now", async (t) => {
  const machine = fakeMachine();
  machine.plug("8.2", hardware.ft232("A1"));
  const lab = await newLab(t, server, { machine, config: { devices: [] }, env: { LAB_PASSWORD: "hunter2" } });
  machine.unplug("8.2");
  machine.plug("3", hardware.cp2102("other"));
  const { ttys, address } = machine.plug("8.2", hardware.ft232("A1"));

  const { stdout, task_id } = await lab.run("exec", { params: { argv: ["env"] } });
  const env = Object.fromEntries(stdout.split("\n").map((line) => line.split("=")));
  t.like(env, {
    MUSTER_TASK_ID: task_id,
    MUSTER_DEVICE_TTY: ttys[0],
    MUSTER_DEVICE_SERIAL: "A1",
    MUSTER_DEVICE_USB_PORT: "0000:00:05.0-8.2",
    MUSTER_DEVICE_BUS: "1",
    MUSTER_DEVICE_ADDRESS: `${address}`,
    LAB_PASSWORD: undefined,
    MUSTER_SYSFS_ROOT: undefined,
  });
  await lab.sh("mkdir junk; touch junk/file; chmod 500 junk");
  t.is((await lab.sh("ls")).stdout, "out\n");
  await until(() => lab.attemptFolders().length === 0);
  t.false(existsSync(env.MUSTER_WORK_DIR));
});

test("parameters reach a program as text, and bad ones run nothing", async (t) => {
  const show = {
    name: "show",
    run: ["./show", "{params.note}", "--count={params.count}", "{params.loud}"],
    params: {
      note: { type: "text", pattern: "[ -~]+" },
      count: { type: "integer", optional: true },
      loud: { type: "flag", arg: "-v" },
    },
  };
  const lab = await newLab(t, server, { config: { actions: [show] } });
  writeFileSync(join(lab.home, "show"), '#!/bin/sh\necho ran >> ~/runs; printf "[%s]" "$@"', { mode: 0o755 });
  const note = "a b; $(touch x) {out} *";
  t.is((await lab.run("show", { params: { note, count: "3", loud: "true" } })).stdout, `[${note}][--count=3][-v]`);
  t.is((await lab.run("show", { params: { note: 5 } })).stdout, "[5]");
  const refused = lab.run("show", { params: { note: "x", count: "many" } });
  await t.throwsAsync(refused, { code: "rejected", message: "The parameter count must be a whole number from 0 up." });
  t.is(lab.read("runs"), "ran\nran\n");

  chmodSync(join(lab.home, "show"), 0o644);
  const broken = await lab.run("show", { params: { note } });
  t.is(broken.cause, "lab");
  t.regex(broken.message, /cannot start .*show/);
});

test("only the actions that the config gives a device are offered, and a reload changes them", async (t) => {
  const devices = [{ ...BOARD, labels: { rack: "a" } }];
  const hello = (on, word) => ({ name: "hello", on, run: ["echo", word] });
  const lab = await newLab(t, server, { config: { devices, actions: [hello("rack=b", "b")] } });
  t.false((await lab.device()).actions.some((name) => name === "hello" || name === "exec"));
  const waiting = await lab.submit("hello");
  lab.save({ devices, actions: [hello("", "any"), hello("rack=a", "a"), hello("rack=b", "b")] });
  t.is((await lab.ended(waiting)).stdout, "a\n");
});

test("hooks run around the action, and `after` runs however that ends", async (t) => {
  const before = sh("echo before; [ ! -e ~/bad-before ]");
  const after = sh('echo "after $MUSTER_OUTCOME"; [ ! -e ~/bad-after ]');
  const lab = await newLab(t, server, { config: { hooks: [{ before, after }] } });
  t.like(await lab.sh("echo act"), { state: "succeeded", stdout: "before\nact\nafter succeeded\n" });
  lab.touch("bad-after");
  t.like(await lab.sh("true"), { cause: "lab", message: "The after hook failed. It exited with 1." });
  const both = await lab.sh("exit 3");
  t.like(both, { cause: "action", exit_code: 3, remarks: "The after hook failed. It exited with 1.\n" });
  lab.touch("bad-before");
  t.like(await lab.sh("echo act"), { cause: "lab", stdout: "before\nafter failed\n" });
});

test("cancelling ends the whole group, even what ignores SIGTERM, before `after` and the next task", async (t) => {
  const after = sh('grep -s "^State:.[^Z]" /proc/$(cat ~/pid)/status; echo "after $MUSTER_OUTCOME"');
  const lab = await newLab(t, server, { config: { hooks: [{ after }] } });
  const task = await lab.start(`sh -c 'trap "" TERM; echo $$ > ~/pid; ${awaiting("never")}' 2> /dev/null & wait`);
  const next = await lab.start("true");
  const pid = await lab.pid();
  await lab.cancel(task);
  t.like(await lab.ended(task), { state: "cancelled", outcome: "cancelled", stdout: "after cancelled\n" });
  t.false(isRunning(pid));
  t.is((await lab.ended(next)).state, "succeeded");
});

test("the task's time limit, the action's and a hook's each end what hangs", async (t) => {
  const hang = ["sleep", "100"];
  const actions = [EXEC, { name: "hang", run: hang, timeout: "100ms" }];
  const lab = await newLab(t, server, { config: { actions } });
  t.like(await lab.sh("sleep 100", { timeout_ms: 300 }), {
    cause: "timeout",
    message: "The task ran past its limit of 300ms.",
  });
  t.like(await lab.sh("true", { timeout_ms: 2 ** 32 }), { state: "succeeded" });
  t.like(await lab.run("hang"), { cause: "timeout", message: "The host allows hang 100ms." });
  const hooked = await newLab(t, server, { config: { hooks: [{ before: hang, timeout: "100ms" }] } });
  t.like(await hooked.sh("true"), { cause: "lab", message: "The before hook failed. It ran for over 100ms." });
});

test("a tool is never run without the fact that pins it, nor with a serial number that it could misread", async (t) => {
  const machine = fakeMachine();
  machine.plug("1", hardware.ch340());
  machine.plug("2", hardware.ft232("--all"));
  const actions = [{ name: "flash", run: ["touch", "{config_dir}/ran", "{serial}"] }];
  const lab = await newLab(t, server, { machine, config: { devices: [], actions } });
  const results = await Promise.all((await lab.devices()).map(({ device_id }) => lab.run("flash", { device_id })));
  t.deepEqual(
    results.map(({ cause }) => cause),
    ["lab", "lab"],
  );
  t.regex(
    results
      .map(({ message }) => message)
      .sort()
      .join(),
    /could be misread.*has no \{serial\} now/,
  );
  t.false(existsSync(join(lab.home, "ran")));
});
