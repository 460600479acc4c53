import { randomBytes } from "node:crypto";
import { existsSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { finished, MAIN, spawnMuster, spawnProgram, tempDir, until } from "../support/process.ts";
import { random } from "../support/raw-client.ts";
import { labOn, sha256Of } from "../support/raw-host.ts";
import { awaiting, fileWith, isRunning, newLab, sh } from "../support/real-host.ts";
import { ownServer, sharedServer } from "../support/shared-server.ts";

const server = await sharedServer(test);
const SUBMITTED = /Submitted (\w+)/;
const exec = (lab, script, ...flags) => ["run", "exec", "--device", lab.deviceId, ...flags, "--", ...sh(script)];
const start = (words, on = server) => spawnMuster(words, { env: { MUSTER_PROFILE: on.profilePath } });
const muster = (...words) => finished(start(words));
const quote = (word) => `'${word.replaceAll("'", "'\\''")}'`;
const commandLine = (words) => [process.execPath, MAIN, ...words].map(quote).join(" ");
const shell = (line) => finished(spawnProgram("sh", ["-c", line], { env: { MUSTER_PROFILE: server.profilePath } }));
const onLinux = process.platform === "linux" ? test : test.skip;

test("one line flashes a board, and gets the live output, the files and the exit code", async (t) => {
  await newLab(t, server, { config: { devices: [{ name: "esp", driver: "simulated", labels: { board: "esp32" } }] } });
  const firmware = random();
  const out = join(tempDir(), "results/");
  const words = ["run", "flash-and-test", "--on", "board=esp32", "--file", `firmware=${fileWith(firmware, "app.bin")}`];
  const passing = await muster(...words, "--param", "suite=smoke", "--out", out);
  t.is(passing.code, 0, passing.stderr);
  t.regex(passing.stdout, /PASS boots/);
  t.like(JSON.parse(readFileSync(join(out, "report.json"), "utf8")), { firmware: sha256Of(firmware), failed: 0 });

  const failing = await muster(...words, "--param", "suite=failing", "--out", out, "--json");
  t.like([failing.code, JSON.parse(failing.stdout)], [1, { state: "failed", cause: "action" }]);
  t.like(JSON.parse(readFileSync(join(out, "report.json"), "utf8")), { failed: 1 });
  t.is((await muster(...words, "--param", "suite=unheard-of")).code, 126);
});

test("the exit code tells a failing action from a timeout and from a fault of the lab", async (t) => {
  const lab = await newLab(t, server, {
    config: {
      actions: [
        { name: "exec", builtin: "exec" },
        { name: "broken", run: ["no-such-tool"] },
      ],
    },
  });
  const failing = await muster(...exec(lab, "printf out; echo err >&2; exit 7"));
  t.like(failing, { code: 7, stdout: "out" });
  t.regex(failing.stderr, /^err$/m);
  t.regex(failing.stderr, /The action ran and failed\. The action exited with 7\.$/m);
  await lab.agent.waitFor(/\(exec\) on d_\w+: failed \(action\)\./);
  t.is((await muster(...exec(lab, "exit 125"))).code, 1);
  t.is((await muster(...exec(lab, "sleep 100", "--timeout", "300ms"))).code, 124);
  t.is((await muster("run", "broken", "--device", lab.deviceId)).code, 125);
});

test("what cannot run is refused at once, and queues nothing", async (t) => {
  const { action } = labOn(t, server);
  const label = ["--label", `job=${action}`];
  const cases = [
    [125, /No enrolled device/, "--on", "board=none"],
    [125, /No enrolled device/, "--on", "board=none", "--file", `image=${fileWith("x")}`],
    [125, /No enrolled device/, "--on", "board=none", "--all"],
    [125, /Cannot send \/no\/such/, "--on", "board=none", "--wait", "--file", "image=/no/such"],
    [2, /Say where/, "--on", ""],
    [2, /Cannot make/, "--on", "board=none", "--out", join(fileWith(""), "below")],
    [2, /only with --all/, "--on", "board=none", "--max-failures", "1"],
  ];
  for (const [code, message, ...flags] of cases) {
    const run = await muster("run", action, ...label, ...flags);
    t.is(run.code, code, flags.join(" "));
    t.regex(run.stderr, message);
  }
  t.deepEqual((await server.admin.request("tasks/list", { selector: `job=${action}` })).items, []);
});

test("--wait says why it waits, and runs once a device appears, unless --start-within passes first", async (t) => {
  const lab = labOn(t, server);
  const words = ["run", lab.action, "--on", "pool=default", "--wait"];
  const late = await muster(...words, "--start-within", "100ms");
  t.is(late.code, 125);
  t.regex(late.stderr, /before its deadline/);
  const run = start(words);
  await run.waitFor("Waiting. No enrolled device");
  await (await lab.host()).work();
  t.is(await run.exited, 0);
});

test("Ctrl-C stops the action, and so does killing the command outright", async (t) => {
  const lab = await newLab(t, server);
  for (const [signal, code, cause] of [
    ["SIGINT", 130, "cancelled"],
    ["SIGKILL", null, "client_gone"],
  ]) {
    const run = start(exec(lab, `echo $$ > ~/${signal}; echo live; exec sleep 100`, "--lease", "5s"));
    const [, task_id] = await run.waitFor(SUBMITTED);
    await run.waitFor("live");
    const pid = await lab.pid(signal);
    t.is(await run.stop(signal), code);
    t.like(await lab.ended({ task_id }), { state: "cancelled", cause });
    t.false(isRunning(pid));
  }
});

test("a detached task runs on, and muster tasks lists, shows, follows, fetches and cancels", async (t) => {
  const lab = await newLab(t, server);
  const job = `job=${random(4)}`;
  const detach = async (script) => (await muster(...exec(lab, script, "--detach", "--label", job))).stdout.trim();
  const first = await detach(`echo early; ${awaiting("go")}; echo late; echo made > "$MUSTER_OUT_DIR/made"`);
  const second = await detach("true");
  const follower = start(["tasks", "logs", "-f", first]);
  await follower.waitFor("early");
  t.regex(
    (await muster("tasks", "list", "-l", job)).stdout,
    new RegExp(`${second} +exec +queued \\(busy\\).*\n${first} +exec +running`),
  );
  t.is((await muster("tasks", "logs", first)).stdout, "early\n");
  t.is((await muster("tasks", "cancel", second)).code, 0);
  t.regex((await muster("tasks", "show", second)).stdout, /State:? +cancelled/);
  lab.touch("go");
  t.like(await finished(follower), { code: 0, stdout: "early\nlate\n" });
  const out = tempDir();
  await muster("tasks", "download", first, "--out", out);
  t.is(readFileSync(join(out, "made"), "utf8"), "made\n");
  const listed = await muster("tasks", "list", "--device", lab.deviceId, "--json", "--state", "succeeded");
  t.deepEqual(
    JSON.parse(listed.stdout).map(({ task_id }) => task_id),
    [first],
  );
  t.is((await muster("tasks", "show", "t_none")).code, 1);
});

test("the same --key follows the same task, and refuses another command", async (t) => {
  const lab = await newLab(t, server);
  const key = ["--key", random()];
  const words = exec(lab, "echo ran | tee -a ~/runs; exit 3", ...key);
  for (const run of [await muster(...words), await muster(...words)]) t.like(run, { code: 3, stdout: "ran\n" });
  t.is(lab.read("runs"), "ran\n");
  t.regex((await muster(...exec(lab, "true", ...key))).stderr, /Use a new key/);
});

test("--all runs on every match within its bounds, and reports those that it could not reach", async (t) => {
  const labels = { rack: random(4) };
  const devices = ["a", "b", "c", "d"].map((name) => ({ name, driver: "simulated", labels }));
  devices.push({ name: "unplugged", path: "/dev/no-such-port", labels });
  const lab = await newLab(t, server, { config: { devices } });
  const all = (script, ...flags) =>
    muster("run", "exec", "--all", "--on", `rack=${labels.rack}`, ...flags, "--", ...sh(script));
  const rows = ({ stdout }) =>
    stdout
      .trim()
      .split("\n")
      .map((line) => JSON.parse(line))
      .map(({ name, state, cause }) => `${name} ${state} ${cause}`);

  const out = tempDir();
  const script =
    'echo + >> ~/busy; echo "I am $MUSTER_DEVICE_NAME" | tee "$MUSTER_OUT_DIR/me"; sleep 0.2; echo - >> ~/busy';
  const summary = await all(script, "--parallel", "2", "--out", out);
  t.is(summary.code, 125);
  t.regex(summary.stdout, /^c d_\w+ \| I am c$/m);
  t.regex(summary.stdout, /unplugged +skipped.*offline.*\n4 succeeded, 1 skipped\n$/s);
  t.is(readdirSync(out).filter((folder) => existsSync(join(out, folder, "me"))).length, 4);
  let busy = 0;
  for (const step of lab.read("busy").trim().split("\n")) {
    busy += step === "+" ? 1 : -1;
    t.true(busy <= 2);
  }

  const stopped = await all(
    'echo noise; [ "$MUSTER_DEVICE_NAME" = a ]',
    "--parallel",
    "1",
    "--max-failures",
    "2",
    "--json",
  );
  t.is(stopped.code, 1);
  t.deepEqual(rows(stopped), [
    "a succeeded null",
    "b failed action",
    "c failed action",
    "d skipped max_failures",
    "unplugged skipped max_failures",
  ]);
  t.true(rows(await all("true", "--json")).includes("unplugged skipped offline"));
});

test("--all --wait says what it waits for, and Ctrl-C cancels all that it started", async (t) => {
  const labels = { rack: random(4) };
  const devices = [
    { name: "here", driver: "simulated", labels },
    { name: "unplugged", path: "/dev/no-such-port", labels },
  ];
  await newLab(t, server, { config: { devices } });
  const flags = ["--all", "--wait", "--on", `rack=${labels.rack}`, "--label", `rack=${labels.rack}`];
  const run = start(["run", "exec", ...flags, "--", ...sh("echo live; exec sleep 100")]);
  await Promise.all([run.waitFor("| live"), run.waitFor("Waiting for unplugged: offline")]);
  t.is(await run.stop("SIGINT"), 130);
  const { items } = await server.admin.request("tasks/list", { selector: `rack=${labels.rack}` });
  t.deepEqual(
    items.map(({ state }) => state),
    ["cancelled", "cancelled"],
  );
});

onLinux("a terminal gets a progress bar and sanitized output, and a pipe gets the bytes as they are", async (t) => {
  const lab = await newLab(t, server, {
    config: { actions: [{ name: "show", run: ["head", "-n1", "{files.text}"], files: { text: null } }] },
  });
  const hostile = "\x1b]52;c;ZXZpbA==\x07\x1b[2J\u009b6n\x1b[31mred\n";
  const file = () => fileWith(Buffer.concat([Buffer.from(hostile), randomBytes(3 * 1024 * 1024)]), "big.bin");
  const words = () => ["run", "show", "--device", lab.deviceId, "--file", `text=${file()}`];
  const { stdout: screen } = await shell(`script -qec ${quote(`stty cols 100; ${commandLine(words())}`)} /dev/null`);
  t.regex(screen, /\[=+\] 100% of 3 MiB big\.bin/);
  t.true(
    screen.includes("\\u001b]52;c;ZXZpbA==\\u0007\\u001b[2J\\u009b6n\x1b[31mred\r\n\x1b[0m"),
    JSON.stringify(screen),
  );
  const piped = await muster(...words());
  t.is(piped.stdout, hostile);
  t.notRegex(piped.stderr, /MiB|\n\n/);
});

test("a reader that leaves early changes neither the task nor the exit code", async (t) => {
  const lab = await newLab(t, server);
  const line = commandLine(exec(lab, "seq 200000; seq 200000 >&2; exit 9"));
  t.is((await shell(`{ ${line} 2>&1; echo $? >&3; } 3>&2 | head -n2`)).stderr, "9\n");
});

test("a run rides out a restart of the server, and misses and repeats nothing", async (t) => {
  const own = await ownServer(t, server);
  const lab = await newLab(t, own);
  const out = tempDir();
  const script = `seq 1 500; ${awaiting("go")}; seq 501 1000; echo made > "$MUSTER_OUT_DIR/made"; echo > ~/ended; exit 4`;
  const run = start(exec(lab, script, "--out", out), own);
  await run.waitFor("\n500\n");
  await own.stop("SIGKILL");
  lab.touch("go");
  await until(() => lab.read("ended"));
  await own.start();
  const lines = Array.from({ length: 1000 }, (_, index) => `${index + 1}\n`);
  t.like(await finished(run), { code: 4, stdout: lines.join("") });
  t.deepEqual(readdirSync(out), ["made"]);
});
