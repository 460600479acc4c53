import { mkdirSync, symlinkSync } from "node:fs";
import { dirname, join } from "node:path";
import { classify } from "../../../agent/discovery/classify.ts";
import { writeTree } from "../../support/agent.ts";
import { checker, readDeployed, spawnWithMounts, testWithMounts } from "../../support/deploy.ts";
import { finished, tempDir } from "../../support/process.ts";
import { hardware } from "../../support/sysfs.ts";

const DEVICE = "devices/usb1/1-1";
const INTERFACE = `${DEVICE}/1-1:1.0`;

/** What the real udev makes of one device and its first port, in a /sys and a /dev that hold nothing else. */
async function udevOn({ ids, name = "", interfaces }, node) {
  const root = tempDir();
  const sys = join(root, "sys");
  const [idVendor, idProduct] = ids.split(":");
  const codes = interfaces.map(({ code }) => code.split(":").map((byte) => Number.parseInt(byte, 16)));
  const subsystem = node?.replace(/[A-Z]*\d+$/, "");
  const port = `${INTERFACE}/${subsystem}/${node}`;
  const descriptors = [
    18,
    1,
    ...Array(16).fill(0),
    ...codes.flatMap((code) => [9, 4, 0, 0, 0, ...code, 0]),
    7,
    5,
    0,
    0,
    0,
    0,
    0,
  ];
  writeTree(root, {
    "rules/70-muster.rules": readDeployed("udev/70-muster.rules"),
    "dev/null": "",
    "run/udev/.keep": "",
  });
  writeTree(root, { "etc/group": "dialout:x:20:\nplugdev:x:46:\n", "etc/udev/rules.d/.keep": "" });
  writeTree(sys, {
    [`${DEVICE}/uevent`]: "MAJOR=189\nMINOR=1\nDEVNAME=bus/usb/001/002\nDEVTYPE=usb_device\n",
    [`${DEVICE}/idVendor`]: idVendor,
    [`${DEVICE}/idProduct`]: idProduct,
    [`${DEVICE}/product`]: name,
    [`${DEVICE}/descriptors`]: Buffer.from(descriptors),
    [`${INTERFACE}/uevent`]: "DEVTYPE=usb_interface\n",
    [`${INTERFACE}/bInterfaceClass`]: interfaces[0].code.slice(0, 2),
    ...(node && { [`${port}/uevent`]: `MAJOR=188\nMINOR=0\nDEVNAME=${node}\n` }),
  });
  for (const [path, target] of [
    [`${DEVICE}/subsystem`, "bus/usb"],
    [`${INTERFACE}/subsystem`, "bus/usb"],
    [`${INTERFACE}/driver`, `bus/usb/drivers/${interfaces[0].driver ?? "none"}`],
    [`${port}/subsystem`, `class/${subsystem}`],
  ]) {
    for (const folder of [target, dirname(path)]) mkdirSync(join(sys, folder), { recursive: true });
    symlinkSync(`/sys/${target}`, join(sys, path));
  }
  const mounts = [
    [join(root, "rules"), join(root, "etc/udev/rules.d")],
    ...["sys", "run", "etc", "dev"].map((folder) => [join(root, folder), `/${folder}`]),
  ];
  const command = [checker("debian/bin/udevadm"), "test", `/sys/${node ? port : DEVICE}`];
  const env = { SYSTEMD_DEVICE_VERIFY_SYSFS: "0", SYSTEMD_LOG_LEVEL: "debug" };
  const { code, stdout, stderr } = await finished(spawnWithMounts(mounts, command, { env }));
  // udev skips a line that it cannot parse, and says so with no device's name before it.
  if (code !== 0 || /^\S*70-muster.rules:\d/m.test(stderr)) throw new Error(stderr);
  const group = { 20: "dialout", 46: "plugdev" }[/70-muster.rules:\d+ GROUP (\d+)/.exec(stderr)?.[1]];
  return { group, hidden: stdout.includes("ID_MM_DEVICE_IGNORE=1") };
}

const UNTOUCHED = { group: undefined, hidden: false };

testWithMounts(
  "udev opens boards' serial ports and hides them from ModemManager, but leaves modems alone",
  async (t) => {
    const { ft232, ch340, pico, modem } = hardware;
    for (const [device, node] of [
      [ft232(), "ttyUSB0"],
      [ch340(), "ttyUSB0"],
      [pico(), "ttyACM0"],
    ]) {
      t.deepEqual(await udevOn(device, node), { group: "dialout", hidden: true }, device.ids);
    }
    t.deepEqual(await udevOn(modem(), "ttyUSB0"), UNTOUCHED);
    t.deepEqual(await udevOn({ ...modem(), ids: "19d2:0031" }, "ttyUSB0"), UNTOUCHED);
    const mbim = { ids: "8087:0911", interfaces: [{ code: "02:02:01", driver: "cdc_acm" }, { code: "02:0e:00" }] };
    t.false((await udevOn(mbim, "ttyACM0")).hidden);
  },
);

testWithMounts("udev opens probes and bootloaders to plugdev, and no keyboard, disk or camera", async (t) => {
  for (const name of ["ft232", "picoRom", "stm32Dfu", "stLink", "phone", "fastboot"]) {
    t.is((await udevOn(hardware[name]())).group, "plugdev", name);
  }
  const dapLink = { ...hardware.dapProbe(), name: "DAPLink CMSIS-DAP" };
  for (const node of [undefined, "hidraw0"]) t.is((await udevOn(dapLink, node)).group, "plugdev");
  for (const name of ["hub", "keyboard", "disk", "rndis", "modem", "webcam"]) {
    t.deepEqual(await udevOn(hardware[name]()), UNTOUCHED, name);
  }
  t.deepEqual(await udevOn(hardware.keyboard(), "hidraw0"), UNTOUCHED);
});

testWithMounts("udev opens every probe that the agent knows by its id", async (t) => {
  const interfaces = [{ code: "ff:ff:ff" }];
  const hex = (number) => number.toString(16).padStart(4, "0");
  const products = Array.from({ length: 0x10000 }, (_, number) => hex(number));
  for (const vendor of ["0483", "1d50", "15ba", "0451", "1cbe", "1a86", "09fb", "16c0"]) {
    const probes = products.filter((product) => classify({ vendor, product, interfaces }) === "probe");
    t.not(probes.length, 0);
    for (const ids of probes.map((product) => `${vendor}:${product}`)) {
      t.is((await udevOn({ ids, interfaces })).group, "plugdev", ids);
    }
  }
});
