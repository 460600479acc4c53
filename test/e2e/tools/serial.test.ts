import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { newInProcessHost } from "../../agent/devices/support.ts";
import { finished, spawnProgram, tempDir, until } from "../../support/process.ts";
import { startServer } from "../../support/server.ts";
import { hardware } from "../../support/sysfs.ts";

let server;
test.before(async () => {
  server = await startServer({ args: ["--registration", "open"] });
});
test.after.always(() => server.dispose());

/** A real pty, with a shell command as the board at its far end. */
async function newBoard(t, command = "cat") {
  const path = join(tempDir(), "pty");
  const socat = spawnProgram("socat", [`PTY,link=${path},rawer`, `SYSTEM:${command}`]);
  t.teardown(() => socat.stop());
  await until(() => existsSync(path));
  return { path, socat };
}

async function exchange(port, sent, length = sent.length) {
  const chunks = [];
  const collect = (chunk) => chunks.push(chunk);
  port.on("data", collect).write(sent);
  await until(() => Buffer.concat(chunks).length >= length);
  port.off("data", collect);
  return Buffer.concat(chunks);
}

async function holdFixedPort(t, path, more = "") {
  const host = await newInProcessHost(t, server, { config: `devices: [{ name: fixed, path: ${path}, ${more} }]` });
  const device = await host.named("fixed");
  return { host, device, hold: host.hold(device) };
}

const settingsOf = async (path) => (await finished(spawnProgram("stty", ["-a", "-F", path]))).stdout;

test("bytes reach the right board after two adapters swap tty names", async (t) => {
  const host = await newInProcessHost(t, server);
  const boards = { A: await newBoard(t, "sed -u s/^/A/"), B: await newBoard(t, "sed -u s/^/B/") };
  const plug = (name) => host.plug(name === "A" ? "1" : "2", hardware.ft232(name), { wires: [boards[name].path] });
  plug("A");
  plug("B");
  const holds = { A: host.hold(await host.at("1")), B: host.hold(await host.at("2")) };
  const stale = await holds.A.open();
  t.is(String(await exchange(stale, "?\n", 3)), "A?\n");

  const closed = once(stale, "close");
  host.unplug("1");
  host.unplug("2");
  t.is(plug("B").ttys[0], stale.path);
  plug("A");
  await closed;
  for (const name of ["A", "B"]) t.is(String(await exchange(await holds[name].open(), "?\n", 3)), `${name}?\n`);
});

test("a port has its configured settings, and carries every byte unchanged", async (t) => {
  const { path } = await newBoard(t);
  const { hold } = await holdFixedPort(t, path, "uart: { baud: 57600, stop_bits: 2, flow_control: rtscts }");
  const port = await hold.open();
  t.regex(await settingsOf(path), /speed 57600 baud.* cstopb.* crtscts/s);
  const sent = randomBytes(256 * 1024);
  t.true(sent.equals(await exchange(port, sent)));
});

test("discovery leaves a port's settings alone, which opening it would not", async (t) => {
  const { path } = await newBoard(t);
  const before = await settingsOf(path);
  const host = await newInProcessHost(t, server);
  host.plug("1", hardware.ft232("A"), { wires: [path] });
  const hold = host.hold(await host.at("1"));
  await hold.resolve();
  t.is(await settingsOf(path), before);
  await hold.open();
  t.not(await settingsOf(path), before);
});

test("a port is locked while open, and free again once destroyed or released", async (t) => {
  const { path } = await newBoard(t);
  const { host, device, hold } = await holdFixedPort(t, path);
  const first = await hold.open();
  await t.throwsAsync(hold.open(), { name: "Problem", message: /nothing else has open/ });
  await once(first.destroy(), "close");
  await hold.open();
  await hold.release();
  t.is(String(await exchange(await host.hold(device).open(), "again")), "again");
});

for (const reading of [true, false]) {
  test(`a port's stream closes when the board goes away ${reading ? "during" : "between"} reads`, async (t) => {
    const { path, socat } = await newBoard(t);
    const port = await (await holdFixedPort(t, path)).hold.open();
    if (reading) await exchange(port, "hello");
    const closed = once(port, "close");
    await socat.stop();
    await t.notThrowsAsync(closed);
  });
}
