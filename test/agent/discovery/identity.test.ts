import { renameSync, rmSync, statSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { until } from "../../support/process.ts";
import { startServer } from "../../support/server.ts";
import { CONTROLLER, hardware } from "../../support/sysfs.ts";
import { newRig, pathsOf } from "../devices/support.ts";

const { ft232, ch340, cp2102, pico, picoRom, stm32, stm32Dfu, teensy, teensyLoader, phone, fastboot } = hardware;

let server;
test.before(async () => {
  server = await startServer({ args: ["--registration", "open"] });
});
test.after.always(() => server.dispose());

test("two adapters that swap tty names keep their ids, and each resolves to its own tty", async (t) => {
  const rig = await newRig(t, server);
  rig.plug("1", ft232("A"));
  rig.plug("2", ft232("B"));
  const [a, b] = [await rig.at("1"), await rig.at("2")];
  const hold = rig.hold(a);
  t.deepEqual(pathsOf(await hold.resolve()), { if0: join(rig.dev, "ttyUSB0") });

  rig.unplug("1");
  rig.unplug("2");
  rig.plug("2", ft232("B"));
  const { address } = rig.plug("1", ft232("A"));
  const parts = await hold.resolve();
  t.deepEqual(pathsOf(parts), { if0: join(rig.dev, "ttyUSB1") });
  t.like(parts[0].usb, { rawSerial: "A", usbPort: `${CONTROLLER}-1`, busPath: "1-1", bus: 1, address, vendor: "0403" });
  t.like(await rig.at("2"), { device_id: b.device_id, driver: b.driver, labels: b.labels });
});

test("a board with a unique serial keeps its id in another socket", async (t) => {
  const rig = await newRig(t, server);
  rig.plug("1", ft232("A5002Lk9"));
  const { device_id } = await rig.at("1");
  rig.unplug("1");
  rig.plug("8.2", ft232("A5002Lk9"));
  t.like(await rig.at("8.2"), { device_id, labels: { identity: "serial", usb_port: `${CONTROLLER}-8.2` } });
});

for (const [what, model] of Object.entries({ "no serial": ch340(), "the same serial": ft232("SAME") })) {
  for (const together of [true, false]) {
    test(`adapters with ${what}, plugged ${together ? "together" : "in turn"}, get one id a socket`, async (t) => {
      const rig = await newRig(t, server);
      rig.plug("1", model);
      const alone = together ? undefined : await rig.idAt("1");
      rig.plug("2", model);
      const [first, second] = [await rig.at("1"), await rig.at("2")];
      t.is(first.device_id, alone ?? first.device_id);
      t.not(first.device_id, second.device_id);
      t.deepEqual([first.labels.identity, second.labels.identity], ["port", "port"]);

      rig.unplug("1");
      rig.unplug("2");
      await rig.sync();
      rig.plug("2", model);
      t.is(await rig.idAt("2"), second.device_id);
    });
  }
}

test("twins that never meet are told apart by a factory-default serial, or by a rule", async (t) => {
  const rig = await newRig(t, server, { config: "rules: [{ match: { serial: BATCH7 }, identity: port }]" });
  for (const model of [cp2102("0001"), ft232("BATCH7")]) {
    rig.plug("1", model);
    const first = await rig.idAt("1");
    rig.unplug("1");
    rig.plug("2", model);
    t.not(await rig.idAt("2"), first);
    rig.unplug("2");
  }
});

test("ids stay when the buses are numbered differently after a reboot", async (t) => {
  const rig = await newRig(t, server);
  const controllers = (order) => ["pci0000:00/0000:00:14.0", `platform/fe200000.usb/xhci-hcd.${order}.auto`];
  const idsBySocket = async () => (await rig.sync()).map((each) => [each.labels.usb_port, each.device_id, each.online]);
  for (const [index, controller] of controllers(0).entries()) rig.plug("1", ch340(), { bus: index + 1, controller });
  const before = await idsBySocket();
  t.deepEqual(before.map(([socket]) => socket).sort(), ["0000:00:14.0-1", "fe200000.usb-1"]);
  await rig.stop();
  for (const bus of [1, 2]) rig.unplug("1", bus);
  for (const [index, controller] of controllers(1).entries()) rig.plug("1", ch340(), { bus: 2 - index, controller });
  t.deepEqual(await idsBySocket(), before);
});

for (const [what, [board, loader]] of Object.entries({
  "a DFU bootloader": [stm32("APP1"), stm32Dfu("ROM1")],
  "a bootloader that looks like a keyboard": [teensy("77"), teensyLoader()],
})) {
  test(`a board in use that returns as ${what} is the same device, even after release and a lost cache`, async (t) => {
    const rig = await newRig(t, server);
    rig.plug("1", board);
    const device = await rig.at("1");
    const hold = rig.hold(device);
    await rig.replace("1", loader);
    const [{ usb }] = await hold.resolve();
    t.is(`${usb.vendor}:${usb.product}`, loader.ids);
    t.is(rig.statusOf(device), "busy");
    await hold.release();

    await rig.sync();
    await rig.stop();
    rmSync(rig.cacheFile);
    t.like(await rig.at("1"), { device_id: device.device_id, labels: device.labels });
    await rig.replace("1", board);
    t.is(await rig.idAt("1"), device.device_id);
    t.is((await rig.sync()).length, 1);
  });
}

test("a board that boots new firmware just after its work ends is the same device, and can then move", async (t) => {
  const rig = await newRig(t, server);
  rig.plug("1", stm32("OLD"));
  const device = await rig.at("1");
  const hold = rig.hold(device);
  rig.unplug("1");
  await hold.release();
  rig.plug("1", teensy("NEW"));
  t.is(await rig.idAt("1"), device.device_id);
  rig.unplug("1");
  rig.plug("2", teensy("NEW"));
  t.is(await rig.idAt("2"), device.device_id);
});

test("another board put in the socket of one in use is never taken for it", async (t) => {
  const rig = await newRig(t, server);
  rig.plug("1", ft232("MINE"));
  rig.plug("2", pico("KNOWN"));
  const [mine, known] = [await rig.at("1"), await rig.at("2")];
  const hold = rig.hold(mine);
  rig.unplug("2");
  for (const intruder of [ft232("STRANGER"), pico("KNOWN")]) {
    await rig.replace("1", intruder);
    t.like(await hold.resolve(), [{ present: false, usb: undefined }]);
    await t.throwsAsync(hold.open(), { message: /no serial port now/ });
  }
  t.is((await rig.named(known.name)).labels.usb_port, `${CONTROLLER}-1`);
});

test("a board with other descriptors in a free socket is a new device, and the old one keeps its history", async (t) => {
  const rig = await newRig(t, server);
  rig.plug("1", ch340());
  const old = await rig.at("1");
  await rig.hold(old).release();
  await rig.replace("1", stm32Dfu("ROM1"));
  t.not(await rig.idAt("1"), old.device_id);
  const after = await rig.named(old.name);
  t.false(after.online);
  t.deepEqual(after.history.slice(0, old.history.length), old.history);
});

test("a phone restarted by hand from USB 3 into fastboot on USB 2 is the same device", async (t) => {
  const rig = await newRig(t, server);
  rig.plug("1.3", phone("9A2X"), { bus: 2, attributes: { speed: 5000 }, peer: "1-4-port3" });
  const id = await rig.idAt("4.3");
  rig.unplug("1.3", 2);
  rig.plug("4.3", fastboot("9A2X"));
  t.is(await rig.idAt("4.3"), id);
});

test("an RP2040 in its boot ROM is the board last seen in that socket", async (t) => {
  const rig = await newRig(t, server);
  rig.plug("1", pico("EARLIER"));
  rig.plug("2", pico("OTHER"));
  await rig.sync();
  await rig.replace("1", pico("LAST"));
  const ids = [await rig.idAt("1"), await rig.idAt("2")];
  for (const chain of ["1", "2"]) await rig.replace(chain, picoRom());
  t.deepEqual([await rig.idAt("1"), await rig.idAt("2")], ids);
  t.is((await rig.sync()).length, 3);
});

test("a blank RP2040 is a new device, not the adapter that was there, and keeps its id once flashed", async (t) => {
  const rig = await newRig(t, server);
  rig.plug("1", ch340());
  const adapter = await rig.idAt("1");
  await rig.replace("1", picoRom());
  const blank = await rig.at("1");
  t.not(blank.device_id, adapter);
  const hold = rig.hold(blank);
  await rig.replace("1", pico("E661"));
  await hold.release();

  rig.unplug("1");
  rig.plug("2", pico("E661"));
  t.like(await rig.at("2"), { device_id: blank.device_id, labels: { serial: "E661", identity: "serial" } });
  rig.plug("1", ch340());
  await rig.sync();
  await rig.replace("1", picoRom());
  t.false([adapter, blank.device_id].includes(await rig.idAt("1")));
});

test("a scan that fails halfway or entirely changes nothing, and work is not sent to a guess", async (t) => {
  const rig = await newRig(t, server);
  const { folder } = rig.plug("1", ft232("A"));
  rig.plug("2", ft232("B"));
  const before = await rig.sync();
  const [a, b] = [rig.hold(await rig.at("1")), rig.hold(await rig.at("2"))];

  const broken = join(folder, "1-1:1.0/bInterfaceClass");
  renameSync(broken, `${broken}.away`);
  await t.throwsAsync(a.resolve(), { message: /Cannot tell where/ });
  await t.notThrowsAsync(b.resolve());
  await Promise.all([a.release(), b.release()]);
  t.deepEqual(await rig.sync(), before);
  renameSync(`${broken}.away`, broken);

  renameSync(rig.listing, `${rig.listing}.away`);
  t.deepEqual(await rig.sync(), before);
  t.deepEqual(await rig.sync(), before);
  t.is(rig.logged.filter((line) => line.startsWith("Cannot see what is plugged in")).length, 1);
  renameSync(`${rig.listing}.away`, rig.listing);
  t.deepEqual(await rig.sync(), before);
});

test("a twin that appears while the first is unreadable does not take its id", async (t) => {
  const rig = await newRig(t, server);
  const { folder } = rig.plug("2", ft232("TWIN"));
  const first = await rig.idAt("2");
  renameSync(join(folder, "devnum"), join(folder, "away"));
  rig.plug("1", ft232("TWIN"));
  t.like(await rig.sync(), [{ device_id: first, labels: { usb_port: `${CONTROLLER}-2` } }]);
  renameSync(join(folder, "away"), join(folder, "devnum"));
  t.not(await rig.idAt("1"), first);
  t.is(await rig.idAt("2"), first);
});

test.serial("a loose cable makes few writes, and leaves other devices untouched", async (t) => {
  const rig = await newRig(t, server);
  rig.plug("1", ft232("LOOSE"));
  rig.plug("2", ft232("FIRM"));
  const [loose, firm] = [await rig.at("1"), await rig.at("2")];
  const saved = statSync(rig.cacheFile).ino;
  for (let flap = 0; flap < 30; flap++) {
    await rig.replace("1", ft232("LOOSE"));
    await rig.sync();
  }
  await until(() => rig.statusOf(loose) === "ready");
  const after = await rig.at("1");
  t.is(after.device_id, loose.device_id);
  t.true(after.revision - loose.revision <= 16, `${after.revision - loose.revision} writes`);
  t.deepEqual(await rig.at("2"), firm);
  t.is(statSync(rig.cacheFile).ino, saved);
});
