import { execFileSync } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { ESP32_BOOTLOADER } from "../../../schemas/protocol/stream-constants.ts";
import { RESERVE, watched } from "../../support/consoles.ts";
import { freePort, spawnProgram, tempDir, until } from "../../support/process.ts";
import { newLab, sh } from "../../support/real-host.ts";
import { newLink } from "../../support/shaped-link.ts";
import { sharedServer } from "../../support/shared-server.ts";

const PYTHON = "/usr/bin/python3";
const PATIENTLY = { timeoutMs: 60_000 };
const server = await sharedServer(test);
const source = (name) => join(import.meta.dirname, "boards", name);
const LD_PRELOAD = join(tempDir(), "modem-lines.so");
execFileSync("cc", ["-shared", "-fPIC", "-o", LD_PRELOAD, source("modem-lines.c")]);

const ask = (port, setUp = "") => [
  PYTHON,
  "-c",
  `import serial, sys; p = serial.serial_for_url(sys.argv[1], 57600); ${setUp} p.write(b'tool\\r\\n'); print(p.readline())`,
  port,
];
const actions = [
  RESERVE,
  { name: "serial", builtin: "serial" },
  { name: "by-tty", run: ask("{tty}") },
  { name: "by-url", run: ask("{tty_url}", "p.rts = False;") },
  { name: "unread", run: [...sh('echo unread > "$1"'), "sh", "{tty}"] },
];

/** A modelled board on real ser2net, which the host reaches through a link. Without `lines`, its port has none. */
async function labWith(t, scheme, { lines = true } = {}) {
  const folder = tempDir();
  const file = (name) => join(folder, name);
  const board = spawnProgram(PYTHON, [source("board.py"), "uart", folder]);
  t.teardown(() => board.stop());
  await board.waitFor("ready");
  const port = await freePort();
  const config = `connection: &board
  accepter: ${scheme === "rfc2217" ? "telnet(rfc2217)," : ""}tcp,127.0.0.1,${port}
  connector: serialdev,${file("pty")},9600n81,local
  options: { kickolduser: true }\n`;
  writeFileSync(file("ser2net.yaml"), config);
  const env = lines ? { LD_PRELOAD, MODEM_LOG: file("lines"), MODEM_BROKEN: file("broken") } : {};
  const start = () => spawnProgram("/usr/sbin/ser2net", ["-n", "-u", "-c", file("ser2net.yaml")], { env });
  let ser2net = start();
  t.teardown(() => ser2net.stop());
  const link = newLink();
  t.teardown(() => link.close());
  const path = `${scheme}://127.0.0.1:${await link.listen({ host: "127.0.0.1", port })}`;
  const lab = await newLab(t, server, { config: { devices: [{ name: "dut", path }], actions } });
  await until(async () => (await lab.device()).online);
  return Object.assign(lab, {
    link,
    stopServer: () => ser2net.stop(),
    startServer: () => (ser2net = start()),
    baud: () => String(execFileSync("stty", ["-F", file("pty"), "speed"])).trim(),
    lines: () => readFileSync(file("lines"), "utf8").trim().replaceAll("\n", " "),
    async reserve() {
      const reservation = await server.admin.reserve({ device_id: lab.deviceId });
      t.teardown(() => reservation.release());
      const console = await watched(reservation);
      const answers = async (text) => {
        console.serial.write(`${text}\r\n`);
        await console.serial.expect(`got ${text}`, PATIENTLY);
      };
      return { reservation, answers, ...console };
    },
  });
}

test("an rfc2217:// port takes a console, settings, modem lines, the serial action and tools", async (t) => {
  const lab = await labWith(t, "rfc2217");
  const { connections } = lab.link;
  t.is(lab.baud(), "115200");
  t.like(await lab.run("serial", { params: { send: "one", expect: "got one" } }), { state: "succeeded" });
  t.regex((await lab.run("by-tty")).stdout, /got tool/);
  t.is(lab.baud(), "57600");

  const { serial, reservation, answers, bytes } = await lab.reserve();
  await answers("two");
  t.is(lab.baud(), "115200");
  serial.write(Buffer.from("\xff\xff\x00\r\n", "latin1"));
  await until(() => bytes().includes(Buffer.from("got \xff\xff\x00", "latin1")));
  await serial.configure({ baud: 19_200 });
  t.is(lab.baud(), "19200");
  await serial.setLines(...ESP32_BOOTLOADER);
  t.regex(lab.lines(), /s01 s11 s10 s00$/);
  t.is((await reservation.run({ action: "unread" })).state, "succeeded");
  await serial.expect("got unread", PATIENTLY);
  t.is(lab.link.connections, connections, "one connection has served everything");

  const direct = await lab.ended(await reservation.run({ action: "by-url" }));
  t.regex(direct.stdout + direct.stderr, /got tool/);
  await answers("three");
  t.is(lab.baud(), "19200");
});

test("a console goes on after its connection has died silently, on a port that has no lines", async (t) => {
  const lab = await labWith(t, "rfc2217", { lines: false });
  const { serial, answers, notices } = await lab.reserve();
  await serial.configure({ baud: 19_200 });
  await answers("before");
  await t.throwsAsync(serial.setLines({ dtr: false }), { message: /lines cannot be set/ });
  const earlier = notices.length;
  lab.link.forgetFlows();
  await until(() => notices.slice(earlier).some(({ message }) => /port is open/.test(message)));
  await answers("after");
  t.is(lab.baud(), "19200");
});

test("a socket:// port is absent while its server is down, and refuses what it cannot carry", async (t) => {
  const lab = await labWith(t, "socket");
  await lab.stopServer();
  await until(async () => !(await lab.device()).online);
  lab.startServer();
  await until(() => lab.baud() === "9600");
  const { serial, answers } = await lab.reserve();
  await answers("hello");
  await t.throwsAsync(serial.configure({ baud: 19_200 }), { message: /socket:\/\/ carries only data/ });
  await t.throwsAsync(serial.setLines({ dtr: false }), { message: /lines cannot be set/ });
});
