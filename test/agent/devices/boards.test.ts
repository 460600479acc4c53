import { once } from "node:events";
import { mkdirSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { until } from "../../support/process.ts";
import { startServer } from "../../support/server.ts";
import { hardware } from "../../support/sysfs.ts";
import { newRig, pathsOf } from "./support.ts";

const { ft232, ft4232, mos7840, ch340, pico, picoRom, stm32, stm32Dfu, stLink, relay, disk } = hardware;

let server;
test.before(async () => {
  server = await startServer({ args: ["--registration", "open"] });
});
test.after.always(() => server.dispose());

const onlineNames = async (rig) => (await rig.sync()).flatMap(({ online, name }) => (online ? name : [])).sort();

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
  const rig = await newRig(t, server, { config: "rules: [{ match: { serial: QUAD }, ports: { console: if2 } }]" });
  const quad = rig.plug("1", ft4232("QUAD")).ttys;
  const single = rig.plug("2", mos7840("MOS")).ttys;
  t.is((await rig.sync()).length, 2);
  const [first, second] = [rig.hold(await rig.at("1")), rig.hold(await rig.at("2"))];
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
  const rig = await newRig(t, server, { config });
  const { ttys } = rig.plug("1", ft4232("QUAD"));
  t.deepEqual(await onlineNames(rig), ["rack-if0", "rack-if1", "rack-if2", "router"]);
  t.deepEqual(pathsOf(await rig.hold(await rig.named("rack-if1")).resolve()), { if1: ttys[1] });
  t.deepEqual(pathsOf(await rig.hold(await rig.named("router")).resolve()), { if3: ttys[3] });
  t.is(rig.statusOf(await rig.named("rack-if0")), "ready");
});

test("a board of several parts is one device, in the fleet whether or not its UART is powered", async (t) => {
  const rig = await newRig(t, server, { config: BENCH });
  t.like(await rig.sync(), [{ name: "bench", online: false, labels: { board: "nucleo", identity: "config" } }]);
  rig.plug("2", stLink("PROBE"));
  t.regex((await rig.named("bench")).fault, /part relay is not attached/);
  rig.plug("3", relay());
  const bench = await rig.named("bench");
  t.like(bench, { online: true, fault: null });

  const hold = rig.hold(bench);
  t.like(await hold.resolve(), [{ name: "console", present: false }, { usb: { serial: "PROBE" } }, { present: true }]);
  const { ttys } = rig.plug("1", stm32("APP"));
  t.deepEqual((await hold.resolve())[0].ports, [{ name: "console.if0", path: ttys[0], uart: { baud: 57600 } }]);
  await rig.replace("1", stm32Dfu("ROM"));
  t.like((await hold.resolve())[0], { present: true, usb: { product: "df11" } });
  t.deepEqual(await onlineNames(rig), ["bench"]);
  t.is((await rig.sync()).length, 1);
});

test("a board pinned to a socket is whatever appears there", async (t) => {
  const rig = await newRig(t, server, { config: "devices: [{ name: slot, match: { usb_port: 8.1 } }]" });
  rig.plug("8.1", pico("E661"));
  const id = await rig.idAt("8.1");
  for (const model of [picoRom(), disk("UF2"), ch340()]) {
    rig.unplug("8.1");
    rig.plug("8.1", model);
    t.is(await rig.idAt("8.1"), id);
  }
  t.is((await rig.sync()).length, 1);
});

test("a declared RP2040 is found in its boot ROM, though the cache is lost", async (t) => {
  const rig = await newRig(t, server, { config: "devices: [{ name: pico, match: { serial: E661 } }]" });
  rig.plug("1", pico("E661"));
  await rig.sync();
  await rig.stop();
  rmSync(rig.cacheFile);
  rig.unplug("1");
  rig.plug("1", picoRom());
  t.deepEqual(await onlineNames(rig), ["pico"]);
});

test("a match that fits two attached devices is a fault, never a guess, but spoils no work under way", async (t) => {
  const rig = await newRig(t, server, { config: "devices: [{ name: one, match: { vendor: 0403 } }]" });
  rig.plug("2", ft232("A"));
  const hold = rig.hold(await rig.named("one"));
  rig.plug("1", ft232("B"));
  t.is((await hold.resolve())[0].usb.serial, "A");
  rig.unplug("2");
  for (let look = 0; look < 2; look++) t.like(await hold.resolve(), [{ present: false }]);
  rig.plug("2", ft232("A"));
  await hold.release();
  const device = await rig.named("one");
  t.regex(device.fault, /2 attached devices fit/);
  await t.throwsAsync(rig.hold(device).open(), { message: /2 attached devices fit/ });
});

test("two devices cannot have the same hardware, unless both share that part", async (t) => {
  const board = (name, shared) =>
    `{ name: ${name}, parts: { uart: { match: { serial: ${name} } }, relay: { match: { vendor: 16c0 }, shared: ${shared} } } }`;
  const rig = await newRig(t, server, { config: `devices: [${board("a", true)}, ${board("b", false)}]` });
  rig.plug("1", ft232("a"));
  rig.plug("2", ft232("b"));
  rig.plug("3", relay());
  const a = await rig.named("a");
  t.regex(a.fault, /same hardware as b/);
  t.throws(() => rig.hold(a), { message: /same hardware as b/ });
  await rig.edit(`devices: [${board("a", true)}, ${board("b", true)}]`);
  t.like(await rig.sync(), [{ fault: null }, { fault: null }]);
});

test("a fixed port is online while its file exists", async (t) => {
  const rig = await newRig(t, server, { config: "devices: [{ name: header, path: /dev/ttyAMA0 }]" });
  t.like(await rig.sync(), [
    { online: false, driver: { type: "serial", metadata: { paths: { main: "/dev/ttyAMA0" } } } },
  ]);
  writeFileSync(join(rig.dev, "ttyAMA0"), "");
  t.like(await rig.sync(), [{ online: true, fault: null }]);
});

test("a link to a USB tty makes no second device, even while the board is in its bootloader", async (t) => {
  const rig = await newRig(t, server, { config: "devices: [{ name: linked, path: /dev/board }]" });
  symlinkSync(rig.plug("1", stm32("APP")).ttys[0], join(rig.dev, "board"));
  const hold = rig.hold(await rig.named("linked"));
  t.deepEqual(Object.values(pathsOf(await hold.resolve())), [join(rig.dev, "ttyACM0")]);
  await rig.replace("1", stm32Dfu("ROM"));
  t.is((await hold.resolve())[0].usb.product, "df11");
  t.is((await rig.sync()).length, 1);
});

test("a by-id link that twins share is a fault", async (t) => {
  const rig = await newRig(t, server, { config: "devices: [{ name: linked, path: /dev/serial/by-id/ch340 }]" });
  mkdirSync(join(rig.dev, "serial/by-id"), { recursive: true });
  rig.plug("1", ch340());
  symlinkSync(rig.plug("2", ch340()).ttys[0], join(rig.dev, "serial/by-id/ch340"));
  t.regex((await rig.named("linked")).fault, /2 attached devices fit/);
});

test("a board in use that is moved into a pinned socket in use is given to neither piece of work", async (t) => {
  const rig = await newRig(t, server, { config: "devices: [{ name: slot, match: { usb_port: 2 } }]" });
  rig.plug("1", ft232("A"));
  const holds = [rig.hold(await rig.at("1")), rig.hold(await rig.named("slot"))];
  rig.unplug("1");
  rig.plug("2", ft232("A"));
  for (const hold of holds) await t.throwsAsync(hold.resolve(), { message: /same hardware/ });
});

test("a simulated board boots, echoes, and is busy only while held", async (t) => {
  const rig = await newRig(t, server, { simulated: true });
  t.deepEqual(await onlineNames(rig), ["sim-1", "sim-2"]);
  const board = await rig.named("sim-1");
  t.like(board, { driver: { type: "simulated" }, labels: { board: "simulated", simulated: "true" } });
  const hold = rig.hold(board);
  t.is(rig.statusOf(board), "busy");
  t.throws(() => rig.hold(board), { message: /sim-1 is in use/ });

  const port = await hold.open();
  t.regex(String((await once(port, "data"))[0]), /simulated board sim-1.*ready/s);
  const echoed = once(port, "data");
  port.write("ping");
  t.is(String((await echoed)[0]), "ping");
  await hold.release();
  t.true(port.closed);
  t.is(rig.statusOf(board), "ready");
  await t.throwsAsync(hold.open(), { message: /released/ });
});

test("an edit to the config applies at once, and a bad or half-saved one leaves the old config running", async (t) => {
  const rig = await newRig(t, server);
  rig.plug("1", ft232("A"));
  const { device_id } = await rig.at("1");
  await rig.edit("rules: [{ match: { vendor: 0403 }, name: 'esp-{serial}', labels: { board: esp32 } }]");
  const expected = { device_id, name: "esp-A", labels: { board: "esp32" } };
  t.like(await rig.at("1"), expected);
  t.regex(
    await rig.edit("rules:\n  - match: { vendor: esp }"),
    /stays in force.*agent\.yaml:2: rules\[0\]\.match\.vendor/,
  );
  t.regex(await rig.edit(""), /is empty/);
  t.like(await rig.at("1"), expected);
  await rig.edit("exclude: [{ serial: A }]");
  t.deepEqual(await onlineNames(rig), []);
});

test("work keeps its device through a reload, and its hardware goes to no other until it ends", async (t) => {
  const rig = await newRig(t, server, { config: "devices: [{ name: sim, driver: simulated }]" });
  const { ttys } = rig.plug("1", ft232("A"));
  const adapter = await rig.at("1");
  const [onAdapter, onSim] = [rig.hold(adapter), rig.hold(await rig.named("sim"))];
  const port = await onSim.open();

  await rig.edit("devices: [{ name: declared, match: { serial: A } }]");
  t.regex((await rig.named("declared")).fault, /same hardware/);
  t.deepEqual(pathsOf(await onAdapter.resolve()), { if0: ttys[0] });
  t.false(port.destroyed);

  await Promise.all([onAdapter.release(), onSim.release()]);
  await until(() => !rig.devices.get(adapter.device_id));
  t.deepEqual(await onlineNames(rig), ["declared"]);
  t.is((await rig.named("declared")).fault, null);
});

test("a declared device keeps its id when renamed with its old name as ref", async (t) => {
  const rig = await newRig(t, server, { config: "devices: [{ name: old, driver: simulated }]" });
  const { device_id } = await rig.named("old");
  await rig.edit("devices: [{ name: new, ref: old, driver: simulated }]");
  t.is((await rig.named("new")).device_id, device_id);
});

test("junk in USB descriptors is enrolled as printable text, and keeps devices apart", async (t) => {
  const rig = await newRig(t, server);
  const serials = ["\u0001\u0002", "\u0001\u0003", `${"é".repeat(125)}a`, `${"é".repeat(125)}b`, "  "];
  for (const [index, serial] of serials.entries()) {
    rig.plug(`${index + 1}`, { ...ft232(serial), name: `\u001b[2J\uFFFD\u202e${"😀".repeat(61)}` });
  }
  const devices = await rig.sync();
  t.is(devices.filter(({ online }) => online).length, serials.length);
  t.is(devices.filter(({ labels }) => labels.identity === "serial").length, serials.length - 1);
  t.notRegex(devices.flatMap(({ name, labels }) => [name, ...Object.values(labels)]).join(), /[\p{C}\uFFFD]/u);
});
