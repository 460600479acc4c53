import { renameSync, rmSync, statSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { SysfsSource } from "../../../agent/discovery/sysfs-source.ts";
import { writeTree } from "../../support/agent.ts";
import { until } from "../../support/process.ts";
import { startServer } from "../../support/server.ts";
import { CONTROLLER, fakeMachine, hardware } from "../../support/sysfs.ts";
import { newInProcessHost, pathsOf } from "../devices/support.ts";

const { ft232, ch340, cp2102, pico, picoRom, stm32, stm32Dfu, teensy, teensyLoader, phone, fastboot } = hardware;

let server;
test.before(async () => {
  server = await startServer({ args: ["--registration", "open"] });
});
test.after.always(() => server.dispose());

test("two adapters that swap tty names keep their ids, and each resolves to its own tty", async (t) => {
  const host = await newInProcessHost(t, server);
  host.plug("1", ft232("A"));
  host.plug("2", ft232("B"));
  const [a, b] = [await host.at("1"), await host.at("2")];
  const hold = host.hold(a);
  t.deepEqual(pathsOf(await hold.resolve()), { if0: join(host.dev, "ttyUSB0") });

  host.unplug("1");
  host.unplug("2");
  host.plug("2", ft232("B"));
  const { address } = host.plug("1", ft232("A"));
  const parts = await hold.resolve();
  t.deepEqual(pathsOf(parts), { if0: join(host.dev, "ttyUSB1") });
  t.like(parts[0].usb, { rawSerial: "A", usbPort: `${CONTROLLER}-1`, busPath: "1-1", bus: 1, address, vendor: "0403" });
  t.like(await host.at("2"), { device_id: b.device_id, driver: b.driver, labels: b.labels });
});

test("a board with a unique serial keeps its id in another socket", async (t) => {
  const host = await newInProcessHost(t, server);
  host.plug("1", ft232("A5002Lk9"));
  const { device_id } = await host.at("1");
  host.unplug("1");
  host.plug("8.2", ft232("A5002Lk9"));
  t.like(await host.at("8.2"), { device_id, labels: { identity: "serial", usb_port: `${CONTROLLER}-8.2` } });
});

for (const [what, model] of Object.entries({ "no serial": ch340(), "the same serial": ft232("SAME") })) {
  for (const together of [true, false]) {
    test(`adapters with ${what}, plugged ${together ? "together" : "in turn"}, get one id a socket`, async (t) => {
      const host = await newInProcessHost(t, server);
      host.plug("1", model);
      const alone = together ? undefined : await host.idAt("1");
      host.plug("2", model);
      const [first, second] = [await host.at("1"), await host.at("2")];
      t.is(first.device_id, alone ?? first.device_id);
      t.not(first.device_id, second.device_id);
      t.deepEqual([first.labels.identity, second.labels.identity], ["port", "port"]);

      host.unplug("1");
      host.unplug("2");
      await host.sync();
      host.plug("2", model);
      t.is(await host.idAt("2"), second.device_id);
    });
  }
}

test("duplicates that never meet are told apart by a factory-default serial, or by a rule", async (t) => {
  const host = await newInProcessHost(t, server, { config: "rules: [{ match: { serial: BATCH7 }, identity: port }]" });
  for (const model of [cp2102("0001"), ft232("BATCH7")]) {
    host.plug("1", model);
    const first = await host.idAt("1");
    host.unplug("1");
    host.plug("2", model);
    t.not(await host.idAt("2"), first);
    host.unplug("2");
  }
});

test("ids stay when the buses are numbered differently after a reboot", async (t) => {
  const host = await newInProcessHost(t, server);
  const controllers = (order) => ["pci0000:00/0000:00:14.0", `platform/fe200000.usb/xhci-hcd.${order}.auto`];
  const idsBySocket = async () =>
    (await host.sync()).map((each) => [each.labels.usb_port, each.device_id, each.online]);
  for (const [index, controller] of controllers(0).entries()) host.plug("1", ch340(), { bus: index + 1, controller });
  const before = await idsBySocket();
  t.deepEqual(before.map(([socket]) => socket).sort(), ["0000:00:14.0-1", "fe200000.usb-1"]);
  await host.stop();
  for (const bus of [1, 2]) host.unplug("1", bus);
  for (const [index, controller] of controllers(1).entries()) host.plug("1", ch340(), { bus: 2 - index, controller });
  t.deepEqual(await idsBySocket(), before);
});

for (const [what, [board, loader]] of Object.entries({
  "a DFU bootloader": [stm32("APP1"), stm32Dfu("ROM1")],
  "a bootloader that looks like a keyboard": [teensy("77"), teensyLoader()],
})) {
  test(`a board in use that returns as ${what} is the same device, even after release and a lost cache`, async (t) => {
    const host = await newInProcessHost(t, server);
    host.plug("1", board);
    const device = await host.at("1");
    const hold = host.hold(device);
    await host.replace("1", loader);
    const [{ usb }] = await hold.resolve();
    t.is(`${usb.vendor}:${usb.product}`, loader.ids);
    t.is(host.statusOf(device), "busy");
    await hold.release();

    await host.sync();
    await host.stop();
    rmSync(host.cacheFile);
    t.like(await host.at("1"), { device_id: device.device_id, labels: device.labels });
    await host.replace("1", board);
    t.is(await host.idAt("1"), device.device_id);
    t.is((await host.sync()).length, 1);
  });
}

test("a board that boots new firmware just after its work ends is the same device, and can then move", async (t) => {
  const host = await newInProcessHost(t, server);
  host.plug("1", stm32("OLD"));
  const device = await host.at("1");
  const hold = host.hold(device);
  host.unplug("1");
  await hold.release();
  host.plug("1", teensy("NEW"));
  t.is(await host.idAt("1"), device.device_id);
  host.unplug("1");
  host.plug("2", teensy("NEW"));
  t.is(await host.idAt("2"), device.device_id);
});

test("another board put in the socket of one in use is never taken for it", async (t) => {
  const host = await newInProcessHost(t, server);
  host.plug("1", ft232("MINE"));
  host.plug("2", pico("KNOWN"));
  const [mine, known] = [await host.at("1"), await host.at("2")];
  const hold = host.hold(mine);
  host.unplug("2");
  for (const intruder of [ft232("STRANGER"), pico("KNOWN")]) {
    await host.replace("1", intruder);
    t.like(await hold.resolve(), [{ present: false, usb: undefined }]);
    await t.throwsAsync(hold.open(), { message: /no serial port now/ });
  }
  t.is((await host.named(known.name)).labels.usb_port, `${CONTROLLER}-1`);
});

test("a board with other descriptors in a free socket is a new device, and the old one keeps its history", async (t) => {
  const host = await newInProcessHost(t, server);
  host.plug("1", ch340());
  const old = await host.at("1");
  await host.hold(old).release();
  await host.replace("1", stm32Dfu("ROM1"));
  t.not(await host.idAt("1"), old.device_id);
  const after = await host.named(old.name);
  t.false(after.online);
  t.deepEqual(after.history.slice(0, old.history.length), old.history);
});

test("a phone restarted by hand from USB 3 into fastboot on USB 2 is the same device", async (t) => {
  const host = await newInProcessHost(t, server);
  host.plug("1.3", phone("9A2X"), { bus: 2, attributes: { speed: 5000 }, peer: "1-4-port3" });
  const id = await host.idAt("4.3");
  host.unplug("1.3", 2);
  host.plug("4.3", fastboot("9A2X"));
  t.is(await host.idAt("4.3"), id);
});

test("a Raspberry Pi 4's USB 3 sockets are named after their USB 2 halves, behind its own hub", async (t) => {
  const machine = fakeMachine();
  const controller = "platform/scb/fd500000.pcie/pci0000:00/0000:00:00.0/0000:01:00.0";
  const fast = { controller, bus: 2, attributes: { speed: 5000 } };
  machine.plug("1.3", phone("black socket"), { controller });
  // The kernel takes the internal hub for the other half of the first socket, and finds none for the second.
  machine.plug("1.3", phone("behind a hub"), { ...fast, peer: "1-1-port3" });
  machine.plug("2", phone("blue socket"), fast);
  writeTree(join(machine.env.MUSTER_SYSFS_ROOT, "devices", controller), { vendor: "0x1106\n", device: "0x3483\n" });
  const found = await new SysfsSource(machine.env.MUSTER_SYSFS_ROOT, machine.dev).scan();
  t.deepEqual(Object.fromEntries(found.map(({ serial, usbPort }) => [serial, usbPort])), {
    "black socket": "0000:01:00.0-1.3",
    "behind a hub": "0000:01:00.0-1.1.3",
    "blue socket": "0000:01:00.0-1.2",
  });
});

test("an RP2040 in its boot ROM is the board last seen in that socket", async (t) => {
  const host = await newInProcessHost(t, server);
  host.plug("1", pico("EARLIER"));
  host.plug("2", pico("OTHER"));
  await host.sync();
  await host.replace("1", pico("LAST"));
  const ids = [await host.idAt("1"), await host.idAt("2")];
  for (const chain of ["1", "2"]) await host.replace(chain, picoRom());
  t.deepEqual([await host.idAt("1"), await host.idAt("2")], ids);
  t.is((await host.sync()).length, 3);
});

test("a blank RP2040 is a new device, not the adapter that was there, and keeps its id once flashed", async (t) => {
  const host = await newInProcessHost(t, server);
  host.plug("1", ch340());
  const adapter = await host.idAt("1");
  await host.replace("1", picoRom());
  const blank = await host.at("1");
  t.not(blank.device_id, adapter);
  const hold = host.hold(blank);
  await host.replace("1", pico("E661"));
  await hold.release();

  host.unplug("1");
  host.plug("2", pico("E661"));
  t.like(await host.at("2"), { device_id: blank.device_id, labels: { serial: "E661", identity: "serial" } });
  host.plug("1", ch340());
  await host.sync();
  await host.replace("1", picoRom());
  t.false([adapter, blank.device_id].includes(await host.idAt("1")));
});

test("a scan that fails halfway or entirely changes nothing, and work is not sent to a guess", async (t) => {
  const host = await newInProcessHost(t, server);
  // No other test has these serial numbers, or the server would note a move when that test's host leaves.
  const { folder } = host.plug("1", ft232("HALFWAY1"));
  host.plug("2", ft232("HALFWAY2"));
  const before = await host.sync();
  const [a, b] = [host.hold(await host.at("1")), host.hold(await host.at("2"))];

  const broken = join(folder, "1-1:1.0/bInterfaceClass");
  renameSync(broken, `${broken}.away`);
  await t.throwsAsync(a.resolve(), { message: /Cannot tell where/ });
  await t.notThrowsAsync(b.resolve());
  await Promise.all([a.release(), b.release()]);
  t.deepEqual(await host.sync(), before);
  renameSync(`${broken}.away`, broken);

  renameSync(host.listing, `${host.listing}.away`);
  t.deepEqual(await host.sync(), before);
  t.deepEqual(await host.sync(), before);
  t.is(host.logged.filter((line) => line.startsWith("Cannot see what is plugged in")).length, 1);
  renameSync(`${host.listing}.away`, host.listing);
  t.deepEqual(await host.sync(), before);
});

test("a duplicate that appears while the first is unreadable does not take its id", async (t) => {
  const host = await newInProcessHost(t, server);
  const { folder } = host.plug("2", ft232("SAME"));
  const first = await host.idAt("2");
  renameSync(join(folder, "devnum"), join(folder, "away"));
  host.plug("1", ft232("SAME"));
  t.like(await host.sync(), [{ device_id: first, labels: { usb_port: `${CONTROLLER}-2` } }]);
  renameSync(join(folder, "away"), join(folder, "devnum"));
  t.not(await host.idAt("1"), first);
  t.is(await host.idAt("2"), first);
});

test.serial("a loose cable makes few writes, and leaves other devices untouched", async (t) => {
  const host = await newInProcessHost(t, server);
  host.plug("1", ft232("LOOSE"));
  host.plug("2", ft232("FIRM"));
  const [loose, firm] = [await host.at("1"), await host.at("2")];
  const saved = statSync(host.cacheFile).ino;
  for (let flap = 0; flap < 30; flap++) {
    await host.replace("1", ft232("LOOSE"));
    await host.sync();
  }
  await until(() => host.statusOf(loose) === "ready");
  const after = await host.at("1");
  t.is(after.device_id, loose.device_id);
  t.true(after.revision - loose.revision <= 16, `${after.revision - loose.revision} writes`);
  t.deepEqual(await host.at("2"), firm);
  t.is(statSync(host.cacheFile).ino, saved);
});
