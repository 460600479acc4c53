import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { connect, createServer } from "node:net";
import { join } from "node:path";
import { buffer } from "node:stream/consumers";
import { fileURLToPath } from "node:url";
import test from "ava";
import { formatProfile } from "../../client/profile.ts";
import { newKey } from "../support/consoles.ts";
import { finished, freePort, MAIN, runMuster, spawnMuster, spawnProgram, tempDir, until } from "../support/process.ts";
import { BOARD, EXEC, newLab, sh } from "../support/real-host.ts";
import { sharedServer } from "../support/shared-server.ts";

const server = await sharedServer(test);
const env = { MUSTER_PROFILE: server.profilePath };
const muster = (args, more = {}) => runMuster(args, { env: { ...env, ...more } });

test.serial("the example hardware test passes on a simulated board", async (t) => {
  await newLab(t, server);
  const example = fileURLToPath(new URL("../../examples/hardware-test/board.test.js", import.meta.url));
  const { code, stdout } = await finished(spawnProgram(process.execPath, ["--test", example], { env }));
  t.is(code, 0, stdout);
  t.regex(stdout, /pass 1\n/);
});

test.serial("reserve --for holds a board across run, console, extend and release", async (t) => {
  const lab = await newLab(t, server);
  const id = (await muster(["reserve", lab.deviceId, "--for", "10m"])).stdout.trim();
  const inside = { MUSTER_RESERVATION: id };
  t.like(await muster(["run", "exec", "--", "sh", "-c", "exit 7"], inside), { code: 7 });

  const log = join(tempDir(), "console.log");
  const viewer = spawnMuster(["console", "--log", log, "--until", "^bye$"], {
    env: { ...env, ...inside },
    stdio: "pipe",
  });
  viewer.child.stdin.end("bye\n");
  t.is(await viewer.exited, 0);
  t.regex(viewer.stdout(), /^(Muster simulated board board\r\n.*?ready\r\n){2}bye\n$/s);
  t.regex(readFileSync(log, "utf8"), /^\[\d{4}-[\d-]+T[\d:.]+Z\] boot: ok\r$.*^\[.{24}\] bye$/ms);

  const bob = { MUSTER_PROFILE: (await newKey(t, server, "bob")).profilePath };
  const refused = await muster(["console", lab.deviceId, "--start-within", "300ms"], bob);
  t.is(refused.code, 125);
  t.regex(refused.stderr, /admin\S* \(k_\w+\) holds board until 20/);
  t.regex((await muster(["reservations", "extend", "--for", "2h"], inside)).stdout, /holds board until/);
  t.regex((await muster(["reservations", "list"])).stdout, new RegExp(`${id} +held +board +admin.* in 2h`));
  t.regex((await muster(["reservations", "release", lab.deviceId])).stdout, /was released/);
});

test.serial("a command gets the reservation, gives its exit code, and is stopped if the board is taken", async (t) => {
  const lab = await newLab(t, server);
  const script = `echo $MUSTER_SERIAL_URL; '${process.execPath}' '${MAIN}' run power-cycle >&2 && exit 9`;
  const { code, stdout, stderr } = await muster(["reserve", lab.deviceId, "--", ...sh(script)]);
  t.is(code, 9, stderr);
  t.regex(stdout, /^rfc2217:\/\/127\.0\.0\.1:\d+\n$/);
  t.like(await lab.ended({ task_id: /t_\w+/.exec(stderr)[0] }), { state: "failed", exit_code: 9 });

  const alice = { MUSTER_PROFILE: (await newKey(t, server, "alice")).profilePath };
  const holder = spawnMuster(["reserve", lab.deviceId, "--", ...sh("echo started; exec sleep 600")], { env: alice });
  await holder.waitFor("started");
  t.regex((await muster(["reservations", "release", lab.deviceId])).stderr, /alice.* holds board until its client/);
  t.is((await muster(["reservations", "release", lab.deviceId, "--take-back"])).code, 0);
  t.is(await holder.exited, 125);
  t.regex(holder.stderr(), /admin.* took board back/);
});

test.serial("console --until is no success if it is stopped before the pattern appears", async (t) => {
  const lab = await newLab(t, server);
  const waiting = spawnMuster(["console", lab.deviceId, "--until", "never printed"], { env });
  await waiting.waitFor("Connected to");
  t.is(await waiting.stop("SIGTERM"), 130);
});

test.serial("console --serve offers a plain socket on loopback, but not to a browser", async (t) => {
  const lab = await newLab(t, server);
  t.is((await muster(["console", lab.deviceId, "--serve", "http://127.0.0.1:1"])).code, 2);
  const served = spawnMuster(["console", lab.deviceId, "--serve", "socket://"], { env });
  const [, port] = await served.waitFor(/socket:\/\/127\.0\.0\.1:(\d+)/);
  const client = connect(Number(port), "127.0.0.1");
  t.teardown(() => Promise.all([client.destroy(), served.stop()]));
  const [sent, heard] = [randomBytes(100_000), []];
  client.on("data", (data) => heard.push(data)).write(sent);
  await until(() => Buffer.concat(heard).length >= sent.length);
  for (const path of ["", "a".repeat(100_000)]) {
    await t.throwsAsync(fetch(`http://127.0.0.1:${port}/${path}`, { method: "POST", body: "reboot\n" }));
  }
  client.write("last");
  await until(() => Buffer.concat(heard).includes("last"));
  t.true(Buffer.concat(heard).equals(Buffer.concat([sent, Buffer.from("last")])));

  t.is(await served.stop("SIGINT"), 0);
  t.is((await lab.sh("true")).state, "succeeded");
});

test.serial("forward reaches only the port that the holder's running action declared", async (t) => {
  const busy = createServer().listen(await freePort(), "127.0.0.1");
  t.teardown(() => busy.close());
  await once(busy, "listening");
  const echo = "net.createServer({ allowHalfOpen: true }, (s) => s.pipe(s)).listen(process.argv[1], '127.0.0.1')";
  const actions = [
    EXEC,
    { name: "gdb", forward: "auto", run: [process.execPath, "-e", echo, "{forward}"] },
    { name: "clash", forward: busy.address().port, run: ["sleep", "600"] },
  ];
  const lab = await newLab(t, server, { config: { devices: [BOARD], actions } });
  t.regex((await lab.run("clash")).message, /Port \d+ of the host is not free/);

  const board = await server.admin.reserve({ device_id: lab.deviceId });
  const forwarding = spawnMuster(["forward"], { env: { ...env, MUSTER_RESERVATION: board.id } });
  const [, port] = await forwarding.waitFor(/^127\.0\.0\.1:(\d+)$/m);
  const dial = () => connect(Number(port), "127.0.0.1").on("error", () => {});
  const started = (task) => until(async () => (await lab.get(task)).state === "running");
  dial();
  await forwarding.waitFor("Nothing runs");
  const plain = await lab.start("exec sleep 600", { reservation: board.id });
  await started(plain);
  dial();
  await forwarding.waitFor("declares no port");
  await lab.cancel(plain);

  const gdb = await lab.submit("gdb", { reservation: board.id });
  await started(gdb);
  const sent = randomBytes(4 * 2 ** 20);
  t.true((await buffer(dial().end(sent))).equals(sent));
  const bob = await newKey(t, server, "bob");
  t.is((await muster(["forward", gdb.task_id], { MUSTER_PROFILE: bob.profilePath })).code, 125);

  const open = dial();
  open.write("ping");
  await once(open, "data");
  await Promise.all([once(open.resume(), "close"), board.release()]);
  t.is(await forwarding.exited, 125);
  t.regex(forwarding.stderr(), /was released/);
});

test.serial("a command inside a reservation can use a key that was given on one line", async (t) => {
  const lab = await newLab(t, server);
  const MUSTER_PROFILE = formatProfile((await newKey(t, server, "one-line")).profile);
  const inner = [process.execPath, MAIN, "run", "exec", "--", "echo", "inner"];
  t.like(await muster(["reserve", lab.deviceId, "--", ...inner], { MUSTER_PROFILE }), { code: 0, stdout: "inner\n" });
});
