import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { spawnProgram, tempDir, until } from "../../support/process.ts";
import { EXEC, fileWith, newLab } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";
import { fakeMachine, hardware } from "../../support/sysfs.ts";

const server = await sharedServer(test);
const config = { devices: [], actions: [{ name: "serial", builtin: "serial" }, EXEC] };

/** A real pty, with a shell script as the board at its far end. */
async function newPty(t, script) {
  const path = join(tempDir(), "pty");
  const socat = spawnProgram("socat", [`PTY,link=${path},rawer`, `EXEC:sh ${fileWith(script)}`]);
  t.teardown(() => socat.stop());
  await until(() => existsSync(path));
  return path;
}

async function labWith(t, model, ...scripts) {
  const machine = fakeMachine();
  machine.plug("1", model, { wires: await Promise.all(scripts.map((script) => newPty(t, script))) });
  const lab = await newLab(t, server, { machine, config });
  return Object.assign(lab, { serial: (params) => lab.run("serial", { params }) });
}

test("a reply is matched though it comes in pieces, and the port is free afterwards", async (t) => {
  const board =
    "while read -r line; do printf 'temp=2'; sleep 0.1; printf '1.5\\302'; sleep 0.1; printf '\\260C\\r\\n'; done";
  const lab = await labWith(t, hardware.ft232("A"), board);
  for (let round = 0; round < 2; round++) {
    const ended = await lab.serial({ send: "read", expect: "^temp=([\\d.]+)°C$" });
    t.like(ended, {
      state: "succeeded",
      output: { match: "temp=21.5°C", groups: ["21.5"] },
      stdout: "temp=21.5°C\r\n",
    });
  }
});

test("text is sent whole, with the line ending that was asked for", async (t) => {
  const heard = fileWith("");
  const lab = await labWith(t, hardware.ft232("A"), `exec cat > ${heard}`);
  const long = "x".repeat(20_000);
  for (const params of [{ send: "-a" }, { send: "/b", newline: "cr" }, { send: long, newline: "none" }]) {
    t.is((await lab.serial(params)).state, "succeeded");
  }
  await until(() => readFileSync(heard, "utf8").length >= long.length + 7);
  t.is(readFileSync(heard, "utf8"), `-a\r\n/b\r${long}`);
});

test("silence fails the action, and neither a bad nor a runaway pattern harms the agent", async (t) => {
  const lab = await labWith(t, hardware.ft232("A"), "exec cat");
  const silent = await lab.serial({ expect: "login:", timeout_ms: "200" });
  t.like(silent, { cause: "action", exit_code: 1, message: "The expected pattern did not appear within 200 ms." });
  for (const params of [{ expect: "(" }, {}]) await t.throwsAsync(lab.serial(params), { code: "rejected" });
  t.regex((await lab.serial({ send: `${"a".repeat(60)}!`, expect: "(a+)+$" })).message, /takes too long/);
  t.is((await lab.serial({ send: "ok", expect: "ok" })).state, "succeeded");
});

test("a port is chosen by name, and a wrong name is the task's mistake", async (t) => {
  const lab = await labWith(t, hardware.ft4232("Q"), "exec sed -u s/^/zero/", "exec sed -u s/^/one/");
  t.like(await lab.serial({ port: "if1", send: "?", expect: "\\w+\\?" }), { output: { match: "one?" } });
  for (const port of ["if9", undefined]) {
    t.like(await lab.serial({ port, send: "?" }), {
      cause: "rejected",
      message: "The parameter port must be one of if0, if1, if2, if3.",
    });
  }
});

test("the wait for a pattern follows a board through a reboot, and ends at a cancellation", async (t) => {
  const lab = await labWith(t, hardware.pico("P"), "exec cat");
  const rebooted = await newPty(t, "while echo booted; do sleep 0.1; done");
  const task = await lab.submit("serial", { params: { send: "reboot", expect: "booted" } });
  await server.admin.logs(task.task_id, { follow: true }).next();
  lab.machine.unplug("1");
  lab.machine.plug("1", hardware.pico("P"), { wires: [rebooted] });
  t.like(await lab.ended(task), { state: "succeeded", output: { match: "booted" } });

  const endless = await lab.submit("serial", { params: { expect: "never", timeout_ms: 600_000 } });
  await server.admin.logs(endless.task_id, { follow: true }).next();
  await lab.cancel(endless);
  t.like(await lab.ended(endless), { state: "cancelled", message: "The task was cancelled." });
});
