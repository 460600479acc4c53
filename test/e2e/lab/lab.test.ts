import { createHash, randomBytes } from "node:crypto";
import { cpSync, readFileSync, writeFileSync } from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";
import test from "ava";
import { MAIN, spawnProgram, tempDir, until } from "../../support/process.ts";
import { PYTEST } from "../../support/pytest.ts";
import { isRunning } from "../../support/real-host.ts";
import { commandWith, expecter, outputOf, startLab } from "./start-lab.ts";

const FIRMWARE = join(process.env.XDG_CACHE_HOME || join(homedir(), ".cache"), "muster-lab/firmware.elf");

let lab;
test.before(async () => {
  lab = await startLab();
});
test.after.always(() => lab?.stop());

async function reserve(t, ...target) {
  const env = { ...lab.env, MUSTER_RESERVATION: await commandWith(lab.env).run("reserve", ...target, "--for", "20m") };
  const muster = commandWith(env);
  t.teardown(() => muster.run("reservations", "release"));
  /** A command that runs until the test ends. */
  const keep = (...args) => {
    const program = muster.start(...args);
    t.teardown(() => program.stop());
    return { expect: expecter(program), type: (text) => program.child.stdin.write(text) };
  };
  const forward = async (...args) => (await keep("forward", ...args).expect(/^(127\.0\.0\.1:\d+)\n/m))[1];
  return { env, run: muster.run, keep, forward };
}

test("a Linux board is switched on, stopped in U-Boot, booted, logged in to and sent a file", async (t) => {
  const { env, run, keep, forward } = await reserve(t, "linux-1");
  t.is(await run("power", "status"), "off");
  const serial = keep("console");
  await run("power", "on");
  // A busy machine may miss the countdown, and then tries again as a person would.
  for (let tries = 1; ; tries++) {
    await serial.expect(/Hit any key to stop autoboot/);
    serial.type(" ");
    if ((await serial.expect(/=> |Starting kernel/))[0] === "=> " || tries === 3) break;
    await run("power", "cycle");
  }
  serial.type("version\r");
  await serial.expect(/^U-Boot 20\d\d.*=> /ms);
  serial.type("boot\r");
  await serial.expect(/linux-1 login: /);
  serial.type("root\r");
  await serial.expect(/root@linux-1:~# /);
  serial.type("echo typed on the console >/www/note\r");
  await serial.expect(/root@linux-1:~# /);

  const web = await forward("web");
  t.is(await (await fetch(`http://${web}/note`)).text(), "typed on the console\n");

  const folder = tempDir();
  const content = randomBytes(300_000);
  writeFileSync(join(folder, "app"), content);
  const options = ["-o", `UserKnownHostsFile=${folder}/known_hosts`, "-o", "BatchMode=yes"];
  const proxy = ["-o", `ProxyCommand="${process.execPath}" "${MAIN}" ssh --proxy %n`];
  const scp = [...options, ...proxy, "-o", "StrictHostKeyChecking=accept-new", "app", "root@linux-1.muster:/tmp/"];
  await outputOf(spawnProgram("scp", scp, { env, cwd: folder }));
  const digest = createHash("sha256").update(content).digest("hex");
  t.is(await run("ssh", "-l", "root", ...options, "--", "sha256sum", "/tmp/app"), `${digest}  /tmp/app`);

  await run("power", "off");
  await t.throwsAsync(fetch(`http://${web}/note`));
});

test("two Cortex-M boards are reserved together and talk, and GDB stops one as a line arrives", async (t) => {
  const { run, keep, forward } = await reserve(t, "--as", "tx:board=cortex-m3", "--as", "rx:board=cortex-m3");
  const [tx, rx] = [keep("console", "--as", "tx"), keep("console", "--as", "rx")];
  await Promise.all([run("power", "on", "--as", "tx"), run("power", "on", "--as", "rx")]);
  await Promise.all([tx.expect(/Cortex-M3 ready/), rx.expect(/Cortex-M3 ready/)]);
  tx.type("ping\r");
  await rx.expect(/received: ping\r/);
  rx.type("pong\r");
  await tx.expect(/received: pong\r/);

  const server = await run("run", "gdb", "--as", "rx", "--detach");
  await until(async () => JSON.parse(await run("tasks", "show", server, "--json")).state === "running");
  const commands = [
    ...["set remotetimeout 60", `target remote ${await forward("--as", "rx")}`, "break on_line", "continue"],
    ...['printf "line %d is %s\\n", (int)received + 1, (char *)&line', "detach"],
  ];
  const gdb = spawnProgram("gdb-multiarch", ["-nx", "-batch", FIRMWARE, ...commands.flatMap((one) => ["-ex", one])]);
  await expecter(gdb)(/Breakpoint 1 at/);
  tx.type("caught\r");
  t.regex(await outputOf(gdb), /^line 2 is caught$/m);
  await rx.expect(/received: caught\r/);

  // The `gdb` action is still running.
  await run("power", "cycle", "--as", "rx");
  await rx.expect(/Cortex-M3 ready/);
});

test("a suite that was written for a labgrid coordinator boots a Linux board, and uses its shell and SSH", async (t) => {
  const cwd = tempDir();
  cpSync(join(import.meta.dirname, "../../../examples/lab/labgrid-suite"), cwd, { recursive: true });
  const reserving = [MAIN, "reserve", "linux-2", "--labgrid", "--", ...PYTEST];
  t.regex(await outputOf(spawnProgram(process.execPath, reserving, { env: lab.env, cwd })), / 2 passed/);
  await commandWith(lab.env).run("power", "off", "linux-2");
});

test.after("stopping the lab leaves nothing running", async (t) => {
  const { pid } = lab.child;
  const programs = readFileSync(`/proc/${pid}/task/${pid}/children`, "utf8").trim().split(" ");
  t.is(await lab.stop(), 0);
  await until(() => !programs.some(isRunning));
});
