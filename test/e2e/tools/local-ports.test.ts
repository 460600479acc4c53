import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { connect, createServer } from "node:net";
import { text } from "node:stream/consumers";
import test from "ava";
import { peerUser } from "../../../system/peer-user.ts";
import { watched } from "../../support/consoles.ts";
import { finished, runMuster, spawnMuster, spawnProgram, until } from "../../support/process.ts";
import { BOARD, newLab } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";

// These tests need root, to act as a second user.
const OTHER_UID = 4242;
const AS_OTHER = ["setpriv", `--reuid=${OTHER_UID}`, `--regid=${OTHER_UID}`, "--clear-groups"];
const PYTHON = "/usr/bin/python3";
const ECHO = `
import os, serial, sys
port = serial.serial_for_url(sys.argv[1] if sys.argv[1:] else os.environ["MUSTER_SERIAL_URL"], timeout=30)
port.write(b"hello\\n")
assert port.readline() == b"hello\\n"
`;
const REFUSED = `belongs to another user (uid ${OTHER_UID})`;

const server = await sharedServer(test);
const env = { MUSTER_PROFILE: server.profilePath };
const run = ([program, ...args]) => finished(spawnProgram(program, args, { cwd: "/" }));
const echoes = async (url, as = []) => (await run([...as, PYTHON, "-c", ECHO, url])).code === 0;

async function reserved(t, config?) {
  const lab = await newLab(t, server, { config });
  const board = await server.admin.reserve({ device_id: lab.deviceId });
  t.teardown(() => board.release());
  return { lab, board };
}

test.serial("MUSTER_SERIAL_URL lets pyserial in as the same user, and as another only with --share", async (t) => {
  const lab = await newLab(t, server);
  const reserve = (flags, as) =>
    runMuster(["reserve", lab.deviceId, ...flags, "--", ...as, PYTHON, "-c", ECHO], { env, cwd: "/" });
  t.like(await reserve([], []), { code: 0 });
  const refused = await reserve([], AS_OTHER);
  t.is(refused.code, 1);
  t.true(refused.stderr.includes(REFUSED), refused.stderr);
  t.like(await reserve(["--share"], AS_OTHER), { code: 0 });
});

test.serial("users are told apart over IPv4, IPv6 and mapped addresses", async (t) => {
  const { board } = await reserved(t);
  const mapped = "[::ffff:127.0.0.1]";
  const routes = [["127.0.0.1"], ["127.0.0.2"], ["[::1]"], ["localhost"], ["127.0.0.1", mapped], [mapped, "127.0.0.1"]];
  for (const [bound, dialled = bound] of routes) {
    const notices = [];
    const { port } = await board.serve(`socket://${bound}`, { onNotice: (message) => notices.push(message) });
    const url = `socket://${dialled}:${port}`;
    t.deepEqual([await echoes(url), await echoes(url, AS_OTHER)], [true, false], url);
    t.true(notices.join().includes(REFUSED), url);
  }
});

test.serial("a client that has closed is not taken for root, and one that has half closed is known", async (t) => {
  const { board } = await reserved(t);
  const { serial, text: heard } = await watched(board);
  const notices = [];
  const { port } = await board.serve("socket://", { onNotice: (message) => notices.push(message) });
  // This process is blocked meanwhile, so the client has gone before it is accepted.
  const [program, ...args] = [...AS_OTHER, "bash", "-c", `echo stranger > /dev/tcp/127.0.0.1/${port}`];
  execFileSync(program, args, { cwd: "/" });
  await until(() => notices.length > 0);
  t.regex(notices[0], /its user is unknown/);
  await text(connect(port, "127.0.0.1").end("half closed\n"));
  await serial.expect("half closed");
  t.false(heard().includes("stranger"));
});

test.serial("an address beyond loopback needs --share, which lets another user in", async (t) => {
  const { board } = await reserved(t);
  for (const args of [
    ["console", board.id, "--serve", "socket://0.0.0.0"],
    ["forward", board.id, "--bind", "::"],
  ]) {
    const { code, stderr } = await runMuster(args, { env });
    t.is(code, 2);
    t.regex(stderr, /Other machines could reach.*--share/);
  }
  await t.throwsAsync(board.serve("socket://0.0.0.0"), { message: /share: true/ });
  await t.throwsAsync(server.admin.forward(board.id, { host: "" }), { message: /share: true/ });
  for (const flags of [[], ["--share"]]) {
    const served = spawnMuster(["console", board.id, "--serve", "rfc2217://", ...flags], { env });
    t.teardown(() => served.stop());
    const [url] = await served.waitFor(/rfc2217:\S+/);
    t.is(await echoes(url, AS_OTHER), flags.length > 0);
  }
});

test.serial("where users cannot be told apart, only a shared port lets anyone in", async (t) => {
  const { board } = await reserved(t);
  const notices = [];
  const closed = await board.serve("socket://", { onNotice: (message) => notices.push(message) });
  const shared = await board.serve("socket://", { share: true });
  const { platform } = process;
  Object.defineProperty(process, "platform", { value: "darwin" });
  t.teardown(() => Object.defineProperty(process, "platform", { value: platform }));
  t.deepEqual([await echoes(closed.url), await echoes(shared.url)], [false, true]);
  t.regex(notices[0], /only Linux.*--share/);
});

test.serial("GDB reaches a forwarded QEMU as the same user, and as another only with --share", async (t) => {
  const qemu = "qemu-system-arm -M virt -S -display none -nic none -gdb tcp:127.0.0.1:{forward}".split(" ");
  const { lab, board } = await reserved(t, {
    devices: [BOARD],
    actions: [{ name: "gdb", forward: "auto", run: qemu }],
  });
  const task = await lab.submit("gdb", { reservation: board.id });
  await until(async () => (await lab.get(task)).state === "running");
  for (const flags of [[], ["--share"]]) {
    const forwarding = spawnMuster(["forward", board.id, ...flags], { env });
    t.teardown(() => forwarding.stop());
    const [address] = await forwarding.waitFor(/^127\.0\.0\.1:\d+$/m);
    const commands = ["set remotetimeout 30", `target remote ${address}`, "info registers pc", "disconnect"];
    const gdb = ["gdb-multiarch", "-nx", "-batch", ...commands.flatMap((command) => ["-ex", command])];
    const reads = async (as) => /^pc +0x0/m.test((await run([...as, ...gdb])).stdout);
    t.deepEqual([await reads([]), await reads(AS_OTHER)], [true, flags.length > 0]);
  }
});

test.serial("every client's user is found among thousands of sockets that come and go", async (t) => {
  const crowd = `
import resource, socket
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
listener = socket.create_server(("127.0.0.1", 0))
pair = lambda: (socket.create_connection(listener.getsockname()), listener.accept()[0])
pairs = [pair() for _ in range(1500)]
print("crowded", flush=True)
for _ in range(5000): pairs = pairs[1:] + [pair()]
input()
`;
  const [program, ...args] = [...AS_OTHER, PYTHON, "-c", crowd];
  const others = spawnProgram(program, args, { cwd: "/", stdio: "pipe" });
  t.teardown(() => others.stop());
  await others.waitFor("crowded");
  const users = [];
  const listener = createServer((socket) => users.push(peerUser(socket).finally(() => socket.destroy())));
  t.teardown(() => listener.close());
  await once(listener.listen(0, "127.0.0.1"), "listening");
  await Promise.all(Array.from({ length: 200 }, () => text(connect(listener.address().port, "127.0.0.1"))));
  t.deepEqual(await Promise.all(users), Array(200).fill(process.geteuid()));
});
