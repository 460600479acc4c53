import { readdirSync, readFileSync } from "node:fs";
import { join, relative } from "node:path";
import test from "ava";
import fc from "fast-check";
import { otherConsolesOf } from "../../../agent/streams/console-ports.ts";
import { Spool } from "../../../agent/workspace/spool.ts";
import { limits } from "../../../schemas/limits.ts";
import { StampedLines } from "../../../system/stamped-lines.ts";
import { newKey, newPty, RESERVE } from "../../support/consoles.ts";
import { runMuster, tempDir, until } from "../../support/process.ts";
import { dump } from "../../support/raw-client.ts";
import { logOf } from "../../support/raw-host.ts";
import { BOARD, newLab, sh } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);
const { admin } = server;
const STAMP = /^\[\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z\] /gm;

/** What the library saves, by path, without the times. */
async function saved(task_id, client = admin) {
  const folder = tempDir();
  const paths = await client.download(await client.request("tasks/get", { task_id }), folder);
  return Object.fromEntries(
    paths.map((path) => [relative(folder, path), readFileSync(path, "latin1").replace(STAMP, "")]),
  );
}

async function echoed(reservation, text, options = {}) {
  const serial = await reservation.console({ onNotice() {}, ...options });
  serial.on("error", () => serial.destroy());
  serial.write(text);
  await serial.expect(text.slice(-4), { timeoutMs: 60_000 });
  return serial;
}

test("each line gets one time, and every byte is kept, however the output is cut", (t) => {
  const chunks = fc.array(fc.array(fc.constantFrom(10, 13, 36, 38, 65, 200)).map((bytes) => Buffer.from(bytes)));
  const at = new Date(0);
  fc.assert(
    fc.property(chunks, (all) => {
      const lines = new StampedLines();
      const stamped = Buffer.concat(all.map((chunk) => lines.output(chunk, at))).toString("latin1");
      const whole =
        Buffer.concat(all)
          .toString("latin1")
          .match(/[^\n]*\n|[^\n]+/g) ?? [];
      t.is(stamped, whole.map((line) => `[${at.toJSON()}] ${line}`).join(""));
    }),
  );
});

test("a command's reservation leaves each port's output with times, masked, and nothing that was only typed", async (t) => {
  const silent =
    "read _; echo 'Password:'; read _; printf 'psk=hunter'; sleep 0.3; printf '22\\nlogin: '; exec cat >/dev/null";
  const parts = { console: { path: await newPty(t, silent) }, debug: { path: await newPty(t, "exec cat") } };
  const hooks = [{ after: sh('echo tidy; echo made > "$MUSTER_OUT_DIR/console-debug.log"') }];
  const actions = [RESERVE, { name: "serial", builtin: "serial" }];
  const devices = [{ name: "two-ports", parts, vars: { psk: "hunter22" } }];
  const lab = await newLab(t, server, { config: { devices, actions, hooks } });
  const board = await admin.reserve({ device_id: lab.deviceId });
  const serial = await board.console();
  serial.write("root\nunechoed-password\n");
  await serial.expect("login: ", { timeoutMs: 60_000 });
  const run = await board.run({ action: "serial", params: { expect: "login: " } });
  t.regex(await logOf(server, run), /psk={vars.psk}/);
  await echoed(board, "trace 1\n", { port: "debug" });
  await board.release();

  const folder = tempDir();
  const { code, stderr } = await server.cli("tasks", "download", board.id, "--out", folder);
  t.is(code, 0, stderr);
  t.deepEqual(readdirSync(folder).sort(), ["console-debug.log", "console.log", "muster-console-debug.log"]);
  const text = readFileSync(join(folder, "console.log"), "utf8");
  t.is(text.match(STAMP).length, text.match(/\n/g).length);
  t.is(
    text.replace(STAMP, ""),
    "--- muster: The port is open, at 115200 baud.\nPassword:\npsk={vars.psk}\nlogin: \n--- muster: The reservation has ended.\n",
  );
  t.regex(readFileSync(join(folder, "muster-console-debug.log"), "utf8"), /Z\] trace 1\n/);
  const printed = (await server.cli("tasks", "logs", board.id)).stdout;
  for (const line of [/^\[.*\] Password:$/m, /^debug: \[.*\] trace 1$/m, /^tidy$/m]) t.regex(printed, line);
  t.notRegex(printed + (await dump(server)), /unechoed-password|hunter22/);
});

test("a port that is named as a console is stored though nobody watches it, and any other is left closed", async (t) => {
  const talking = async () => ({ path: await newPty(t, "while echo talk; do sleep 0.2; done") });
  const parts = { console: await talking(), radio_console: await talking(), relay: await talking() };
  const lab = await newLab(t, server, {
    config: { devices: [{ name: "three-ports", parts }], actions: [RESERVE] },
  });
  const board = await admin.reserve({ device_id: lab.deviceId });
  await until(async () => (await saved(board.id))["console-radio_console.log"]?.includes("talk"));
  await board.release();
  t.deepEqual(Object.keys(await saved(board.id)).sort(), ["console-radio_console.log", "console.log"]);
});

test("of an adapter's ports only those that a rule names are opened, and of parts none that is shared or has no port", (t) => {
  const part = (name, ports, spec = {}) => ({ name, spec, ports: ports.map((each) => ({ name: each })) });
  const opened = (...parts) => otherConsolesOf({ resolved: { parts } });
  const portNames = { console: "if1", radio_console: "if2" };
  t.deepEqual(opened(part("main", ["if0", "console", "radio_console"], { portNames })), ["radio_console"]);
  t.deepEqual(opened(part("main", ["radio_console"], { portNames })), []);
  const off = part("modem_console", [], { path: "/dev/serial/by-id/modem" });
  t.deepEqual(opened(part("probe_console", []), part("shared_console", ["shared_console"], { shared: true }), off), [
    "modem_console",
  ]);
});

test("--no-keep-console is refused for a reservation that stores its console already", async (t) => {
  const lab = await newLab(t, server);
  for (const keep_console of [true, false]) {
    const board = await admin.reserve({ device_id: lab.deviceId, keep_console });
    const { code, stderr } = await server.cli("console", board.id, "--no-keep-console", "--until", "boot: ok");
    t.deepEqual([code, /cannot change/.test(stderr)], keep_console ? [2, true] : [0, false], stderr);
    await board.release();
  }
});

test("each role has a folder, and the host's config or the holder can keep a console out", async (t) => {
  const devices = ["left", "right", "secret"].map((name) => ({ ...BOARD, name, labels: { side: name } }));
  await newLab(t, server, { config: { devices, actions: [{ ...RESERVE, on: "side=secret", keep_console: false }] } });
  const roles = Object.fromEntries(devices.map(({ name }) => [name, { selector: `side=${name}` }]));
  const group = await admin.reserve({ roles, keep_console: true });
  await echoed(group.role("secret"), "hush\n");
  await group.release();
  const files = await saved(group.id);
  t.deepEqual(Object.keys(files), ["left/console.log", "right/console.log"]);
  t.regex(files["right/console.log"], /simulated board right\r\n/);
  t.regex((await server.cli("tasks", "logs", group.id)).stdout, /^left: \[.*\] boot: ok$.*^right: \[.*\] boot: ok$/ms);

  const env = { MUSTER_PROFILE: server.profilePath };
  const { code, stderr } = await runMuster(["reserve", "--no-keep-console", "--as", "a:left", "--", "true"], { env });
  t.is(code, 0, stderr);
  t.deepEqual(await saved(/t_\w+/.exec(stderr)[0]), {});
});

test("a console outlasts a take-back, a cancellation, and an agent that is killed", async (t) => {
  const lab = await newLab(t, server);
  const [{ client }, other] = [await newKey(t, server, "holder"), await newKey(t, server, "stranger")];
  for (const end of [
    (task_id) => admin.request("reservations/release", { task_id, take_back: true }),
    (task_id) => client.request("tasks/cancel", { task_id }),
  ]) {
    const board = await client.reserve({ device_id: lab.deviceId });
    await echoed(board, "last words");
    await end(board.id);
    t.regex((await saved(board.id, client))["console.log"], /ready\r\nlast words\n/);
    await t.throwsAsync(saved(board.id, other.client), { code: "forbidden" });
  }

  const board = await client.reserve({ device_id: lab.deviceId });
  await until(async () => (await saved(board.id))["console.log"]?.includes("ready"));
  await echoed(board, "kernel panic\n");
  await lab.agent.stop("SIGKILL");
  await lab.launch().online();
  await lab.ended({ task_id: board.id });
  t.regex((await saved(board.id))["console.log"], /boot: ok\r\nready\r\nkernel panic\n$/);
});

test("a console that floods keeps its start and its end, within a log's limit, and says what is missing", (t) => {
  const path = join(tempDir(), "log");
  const spool = new Spool(path);
  spool.writeConsole("console", Buffer.from("first\n"));
  const noise = Buffer.alloc(2 ** 20, "noise\n");
  for (let bytes = 0; bytes < limits.logBytes + 2 ** 22; bytes += noise.length) spool.writeConsole("debug", noise);
  spool.writeConsole("console", Buffer.from("last\n"));
  spool.end();
  spool.close();

  const reopened = new Spool(path);
  reopened.load();
  t.teardown(() => reopened.close());
  t.is(reopened.length, spool.length);
  t.true(spool.length <= limits.logBytes);
  const frames = reopened.read({ position: 0, offset: 0 }, 2 * limits.logBytes);
  const text = frames.flatMap(({ console, data }) => (console === "console" ? data.toString() : [])).join("");
  t.regex(
    text.replace(STAMP, ""),
    /^first\n--- muster: .* near its limit.*\n--- muster: \d+ bytes .* left out here\.\nlast\n$/,
  );
});
