import { once } from "node:events";
import { mkdirSync, renameSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { until } from "../../support/process.ts";
import { startServer } from "../../support/server.ts";
import { hardware } from "../../support/sysfs.ts";
import { newInProcessHost, pathsOf } from "./support.ts";

const { ft232, ft4232, mos7840, ch340, pico, picoRom, stm32, stm32Dfu, stLink, relay, disk } = hardware;

let server;
test.before(async () => {
  server = await startServer({ args: ["--registration", "open"] });
});
test.after.always(() => server.dispose());

const onlineNames = async (host) => (await host.sync()).flatMap(({ online, name }) => (online ? name : [])).sort();

const BENCH = `
devices:
  - name: bench
    labels: { board: nucleo }
    uart: { baud: 57600 }
    parts:
      console: { match: { vendor: 0483, product: 5740, serial: APP }, optional: true }
      probe: { match: { serial: PROBE } }
      relay: { match: { vendor: 16c0 } }
`;

test("every port of an adapter is addressable, on four interfaces or on one", async (t) => {
  const host = await newInProcessHost(t, server, {
    config: "rules: [{ match: { serial: QUAD }, ports: { console: if2 } }]",
  });
  const quad = host.plug("1", ft4232("QUAD")).ttys;
  const single = host.plug("2", mos7840("MOS")).ttys;
  t.is((await host.sync()).length, 2);
  const [first, second] = [host.hold(await host.at("1")), host.hold(await host.at("2"))];
  t.deepEqual(pathsOf(await first.resolve()), { if0: quad[0], if1: quad[1], console: quad[2], if3: quad[3] });
  t.deepEqual(pathsOf(await second.resolve()), {
    if0: single[0],
    if0p1: single[1],
    if0p2: single[2],
    if0p3: single[3],
  });
  await t.throwsAsync(second.open(), { message: /Name one of: if0, if0p1, if0p2, if0p3/ });
});

test("a rule splits an adapter into devices that are leased apart, beside a board that has one port", async (t) => {
  const config = `
rules: [{ match: { serial: QUAD }, split: true, name: "rack-{port}" }]
devices: [{ name: router, match: { serial: QUAD }, port: if3 }]`;
  const host = await newInProcessHost(t, server, { config });
  const { ttys } = host.plug("1", ft4232("QUAD"));
  t.deepEqual(await onlineNames(host), ["rack-if0", "rack-if1", "rack-if2", "router"]);
  t.deepEqual(pathsOf(await host.hold(await host.named("rack-if1")).resolve()), { if1: ttys[1] });
  t.deepEqual(pathsOf(await host.hold(await host.named("router")).resolve()), { if3: ttys[3] });
  t.is(host.statusOf(await host.named("rack-if0")), "ready");
});

test("a board of several parts is one device, in the fleet whether or not its UART is powered", async (t) => {
  const host = await newInProcessHost(t, server, { config: BENCH });
  t.like(await host.sync(), [{ name: "bench", online: false, labels: { board: "nucleo", identity: "config" } }]);
  host.plug("2", stLink("PROBE"));
  t.regex((await host.named("bench")).fault, /part relay is not attached/);
  host.plug("3", relay());
  const bench = await host.named("bench");
  t.like(bench, { online: true, fault: null });

  const hold = host.hold(bench);
  t.like(await hold.resolve(), [{ name: "console", present: false }, { usb: { serial: "PROBE" } }, { present: true }]);
  const { ttys } = host.plug("1", stm32("APP"));
  t.deepEqual((await hold.resolve())[0].ports, [{ name: "console.if0", path: ttys[0], uart: { baud: 57600 } }]);
  await host.replace("1", stm32Dfu("ROM"));
  t.like((await hold.resolve())[0], { present: true, usb: { product: "df11" } });
  t.deepEqual(await onlineNames(host), ["bench"]);
  t.is((await host.sync()).length, 1);
});

test("a board pinned to a socket is whatever appears there", async (t) => {
  const host = await newInProcessHost(t, server, { config: "devices: [{ name: slot, match: { usb_port: 8.1 } }]" });
  host.plug("8.1", pico("E661"));
  const id = await host.idAt("8.1");
  for (const model of [picoRom(), disk("UF2"), ch340()]) {
    host.unplug("8.1");
    host.plug("8.1", model);
    t.is(await host.idAt("8.1"), id);
  }
  t.is((await host.sync()).length, 1);
});

test("a declared RP2040 is found in its boot ROM, though the cache is lost", async (t) => {
  const host = await newInProcessHost(t, server, { config: "devices: [{ name: pico, match: { serial: E661 } }]" });
  host.plug("1", pico("E661"));
  await host.sync();
  await host.stop();
  rmSync(host.cacheFile);
  host.unplug("1");
  host.plug("1", picoRom());
  t.deepEqual(await onlineNames(host), ["pico"]);
});

test("a match that fits two attached devices is a fault, never a guess, but spoils no work under way", async (t) => {
  const host = await newInProcessHost(t, server, { config: "devices: [{ name: one, match: { vendor: 0403 } }]" });
  host.plug("2", ft232("A"));
  const hold = host.hold(await host.named("one"));
  host.plug("1", ft232("B"));
  t.is((await hold.resolve())[0].usb.serial, "A");
  host.unplug("2");
  for (let look = 0; look < 2; look++) t.like(await hold.resolve(), [{ present: false }]);
  host.plug("2", ft232("A"));
  await hold.release();
  const device = await host.named("one");
  t.regex(device.fault, /2 attached devices fit/);
  await t.throwsAsync(host.hold(device).open(), { message: /2 attached devices fit/ });
});

test("two devices cannot have the same hardware, unless both share that part", async (t) => {
  const board = (name, shared) =>
    `{ name: ${name}, parts: { uart: { match: { serial: ${name} } }, relay: { match: { vendor: 16c0 }, shared: ${shared} } } }`;
  const host = await newInProcessHost(t, server, { config: `devices: [${board("a", true)}, ${board("b", false)}]` });
  host.plug("1", ft232("a"));
  host.plug("2", ft232("b"));
  host.plug("3", relay());
  const a = await host.named("a");
  t.regex(a.fault, /same hardware as b/);
  t.throws(() => host.hold(a), { message: /same hardware as b/ });
  await host.edit(`devices: [${board("a", true)}, ${board("b", true)}]`);
  t.like(await host.sync(), [{ fault: null }, { fault: null }]);
});

test("a fixed port is online while its file exists", async (t) => {
  const host = await newInProcessHost(t, server, { config: "devices: [{ name: header, path: /dev/ttyAMA0 }]" });
  t.like(await host.sync(), [
    { online: false, driver: { type: "serial", metadata: { paths: { main: "/dev/ttyAMA0" } } } },
  ]);
  writeFileSync(join(host.dev, "ttyAMA0"), "");
  t.like(await host.sync(), [{ online: true, fault: null }]);
});

test("a link to a USB tty makes no second device, even while the board is in its bootloader", async (t) => {
  const host = await newInProcessHost(t, server, { config: "devices: [{ name: linked, path: /dev/board }]" });
  symlinkSync(host.plug("1", stm32("APP")).ttys[0], join(host.dev, "board"));
  const hold = host.hold(await host.named("linked"));
  t.deepEqual(Object.values(pathsOf(await hold.resolve())), [join(host.dev, "ttyACM0")]);
  await host.replace("1", stm32Dfu("ROM"));
  t.is((await hold.resolve())[0].usb.product, "df11");
  t.is((await host.sync()).length, 1);
});

test("a by-id link that duplicates share is a fault", async (t) => {
  const host = await newInProcessHost(t, server, {
    config: "devices: [{ name: linked, path: /dev/serial/by-id/ch340 }]",
  });
  mkdirSync(join(host.dev, "serial/by-id"), { recursive: true });
  host.plug("1", ch340());
  symlinkSync(host.plug("2", ch340()).ttys[0], join(host.dev, "serial/by-id/ch340"));
  t.regex((await host.named("linked")).fault, /2 attached devices fit/);
});

test("a board in use that is moved into a pinned socket in use is given to neither piece of work", async (t) => {
  const host = await newInProcessHost(t, server, { config: "devices: [{ name: slot, match: { usb_port: 2 } }]" });
  host.plug("1", ft232("A"));
  const holds = [host.hold(await host.at("1")), host.hold(await host.named("slot"))];
  host.unplug("1");
  host.plug("2", ft232("A"));
  for (const hold of holds) await t.throwsAsync(hold.resolve(), { message: /same hardware/ });
});

test("a simulated board boots, echoes, and is busy only while held", async (t) => {
  const host = await newInProcessHost(t, server, { simulated: true });
  t.deepEqual(await onlineNames(host), ["sim-1", "sim-2"]);
  const board = await host.named("sim-1");
  t.like(board, { driver: { type: "simulated" }, labels: { board: "simulated", simulated: "true" } });
  const hold = host.hold(board);
  t.is(host.statusOf(board), "busy");
  t.throws(() => host.hold(board), { message: /sim-1 is in use/ });

  const port = await hold.open();
  t.regex(String((await once(port, "data"))[0]), /simulated board sim-1.*ready/s);
  const echoed = once(port, "data");
  port.write("ping");
  t.is(String((await echoed)[0]), "ping");
  await hold.release();
  t.true(port.closed);
  t.is(host.statusOf(board), "ready");
  await t.throwsAsync(hold.open(), { message: /released/ });
});

test("an edit to the config applies at once, and a bad or half-saved one leaves the old config running", async (t) => {
  const host = await newInProcessHost(t, server);
  host.plug("1", ft232("A"));
  const { device_id } = await host.at("1");
  await host.edit("rules: [{ match: { vendor: 0403 }, name: 'esp-{serial}', labels: { board: esp32 } }]");
  const expected = { device_id, name: "esp-A", labels: { board: "esp32" } };
  t.like(await host.at("1"), expected);
  t.regex(
    await host.edit("rules:\n  - match: { vendor: esp }"),
    /stays in force.*agent\.yaml:2: rules\[0\]\.match\.vendor/,
  );
  t.regex(await host.edit(""), /is empty/);
  t.like(await host.at("1"), expected);
  await host.edit("exclude: [{ serial: A }]");
  t.deepEqual(await onlineNames(host), []);
});

test("work keeps its device through a reload, and its hardware goes to no other until it ends", async (t) => {
  const host = await newInProcessHost(t, server, { config: "devices: [{ name: sim, driver: simulated }]" });
  const { ttys } = host.plug("1", ft232("A"));
  const adapter = await host.at("1");
  const [onAdapter, onSim] = [host.hold(adapter), host.hold(await host.named("sim"))];
  const port = await onSim.open();

  await host.edit("devices: [{ name: declared, match: { serial: A } }]");
  t.regex((await host.named("declared")).fault, /same hardware/);
  t.deepEqual(pathsOf(await onAdapter.resolve()), { if0: ttys[0] });
  t.false(port.destroyed);

  await Promise.all([onAdapter.release(), onSim.release()]);
  await until(() => !host.devices.get(adapter.device_id));
  t.deepEqual(await onlineNames(host), ["declared"]);
  t.is((await host.named("declared")).fault, null);
});

test("a declared device keeps its id when renamed with its old name as ref", async (t) => {
  const host = await newInProcessHost(t, server, { config: "devices: [{ name: old, driver: simulated }]" });
  const { device_id } = await host.named("old");
  await host.edit("devices: [{ name: new, ref: old, driver: simulated }]");
  t.is((await host.named("new")).device_id, device_id);
});

test("junk in USB descriptors is enrolled as printable text, and keeps devices apart", async (t) => {
  const host = await newInProcessHost(t, server);
  const serials = ["\u0001\u0002", "\u0001\u0003", `${"é".repeat(125)}a`, `${"é".repeat(125)}b`, "  "];
  for (const [index, serial] of serials.entries()) {
    host.plug(`${index + 1}`, { ...ft232(serial), name: `\u001b[2J\uFFFD\u202e${"😀".repeat(61)}` });
  }
  const devices = await host.sync();
  t.is(devices.filter(({ online }) => online).length, serials.length);
  t.is(devices.filter(({ labels }) => labels.identity === "serial").length, serials.length - 1);
  t.notRegex(devices.flatMap(({ name, labels }) => [name, ...Object.values(labels)]).join(), /[\p{C}\uFFFD]/u);
});

test("work on a device leaves the others alone, until the hardware changes", async (t) => {
  const host = await newInProcessHost(t, server);
  const { ttys } = host.plug("1", ft232("OWN"));
  host.plug("2", ft232("NEIGHBOUR"));
  const [own, neighbour] = [await host.at("1"), host.devices.get(await host.idAt("2"))];
  // The agent's regular scan may fall within one try.
  await until(async () => {
    const before = neighbour.resolved;
    const lock = host.hold(own);
    await lock.resolve();
    await lock.release();
    return neighbour.resolved === before;
  });

  const lock = host.hold(own);
  host.unplug("2");
  const replugged = host.plug("2", ft232("NEIGHBOUR"));
  t.deepEqual(pathsOf(await lock.resolve()), { if0: ttys[0] });
  t.is(neighbour.resolved.parts[0].usb.address, replugged.address);
  await lock.release();
});

test("a device's own port is looked at afresh, even if the kernel has had no event", async (t) => {
  const host = await newInProcessHost(t, server);
  const { folder } = host.plug("1", pico("OWN"));
  const lock = host.hold(await host.at("1"));
  await lock.resolve();
  renameSync(join(folder, "1-1:1.0/tty/ttyACM0"), join(folder, "1-1:1.0/tty/ttyACM7"));
  t.deepEqual(pathsOf(await lock.resolve()), { if0: join(host.dev, "ttyACM7") });
  await lock.release();
});
