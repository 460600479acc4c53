import { chmodSync, chownSync, readdirSync, rmSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { PortableSource } from "../../../agent/discovery/usb-library-source.ts";
import { finished, runMuster, spawnProgram, spawnScript, tempDir } from "../../support/process.ts";
import { CONTROLLER, fakeMachine, hardware } from "../../support/sysfs.ts";
import { configFileWith } from "../devices/support.ts";

async function scan(machine, config = "{}") {
  const { stdout, stderr } = await runMuster(["agent", "scan", "--json", "--config", configFileWith(config)], machine);
  if (stderr) throw new Error(stderr);
  return JSON.parse(stdout);
}

test("a tree captured from a real kernel shows its adapters, and why the rest are left out", async (t) => {
  const machine = fakeMachine();
  machine.load("sysfs-qemu-xhci.json");
  const { devices, ignored } = await scan({ env: machine.env });
  t.like(devices, [
    {
      name: "qemu-usb-serial-A5002Lk9",
      local_ref: "usb:0403:6001:A5002Lk9",
      labels: { vendor: "0403", product: "6001", vendor_name: "QEMU", usb_port: `${CONTROLLER}-1`, kind: "serial" },
      ports: [{ name: "if0", path: join(machine.dev, "ttyUSB0") }],
    },
    { labels: { usb_port: `${CONTROLLER}-8.2` }, ports: [{ path: join(machine.dev, "ttyUSB1") }] },
  ]);
  t.deepEqual(
    ignored.map(({ product_name }) => product_name),
    ["QEMU USB Keyboard", "QEMU USB CCID", "QEMU USB Hub"],
  );
});

test("adapters, boards, probes and bootloaders enroll by default, and the config overrides that", async (t) => {
  const { env, plug } = fakeMachine();
  const kinds = { ch340: "serial", pico: "acm", stLink: "probe", dapProbe: "probe", stm32Dfu: "dfu" };
  Object.assign(kinds, { phone: "adb", fastboot: "fastboot", picoRom: "bootrom" });
  const others = ["hub", "keyboard", "disk", "rndis", "modem", "webcam"];
  const models = [...Object.keys(kinds), ...others];
  for (const [index, model] of models.entries()) plug(`1.${10 + index}`, hardware[model](model));
  plug("2", hardware.stm32("inside"), { attributes: { removable: "fixed" } });

  const plain = await scan({ env });
  t.deepEqual(
    plain.devices.map(({ labels }) => labels.kind),
    Object.values(kinds),
  );
  t.is(plain.ignored.length, others.length + 1);
  const config = "include: [{ kind: builtin }, { kind: other }]\nexclude: [{ serial: disk }, { kind: probe }]";
  t.deepEqual(
    (await scan({ env }, config)).ignored.map(({ why }) => why),
    ["excluded by the config", "excluded by the config", "a hub", "excluded by the config"],
  );
});

test("scan explains each identity, writes nothing, and its snippet keeps the ids when pasted", async (t) => {
  const { env, plug } = fakeMachine();
  const models = [hardware.ft232("007: #1"), hardware.ch340(), hardware.cp2102("0001"), hardware.ft232("1e3")];
  for (const [index, model] of models.entries()) plug(`${index + 1}`, model);
  const stateDir = tempDir();
  const { code, stdout } = await runMuster(["agent", "scan", "--state-dir", stateDir], { env });
  t.is(code, 0);
  t.regex(stdout, /by serial.*any socket.*by port. It has no serial number.*by port.*factory default/s);
  t.deepEqual(readdirSync(stateDir), []);

  const summary = ({ devices }) => devices.map(({ local_ref, name }) => [local_ref, name]);
  const pasted = await scan({ env }, stdout.slice(stdout.indexOf("# To name")));
  t.deepEqual(summary(pasted), summary(await scan({ env })));
  t.true(pasted.devices.every(({ labels }) => labels.board === "unknown"));
});

test("a machine with no USB bus has no devices, and a container without the tty says so", async (t) => {
  t.deepEqual((await scan({ env: { MUSTER_SYSFS_ROOT: tempDir() } })).devices, []);
  const { env, plug } = fakeMachine();
  rmSync(plug("1", hardware.ch340()).ttys[0]);
  t.regex((await scan({ env })).devices[0].fault, /ttyUSB0 is missing.*container/);
});

test("a port that the user may not open is a fault that names the group to join", async (t) => {
  const { env, root, plug } = fakeMachine();
  const [tty] = plug("1", hardware.ft232("A")).ttys;
  const { node } = plug("2", hardware.stLink("B"));
  chmodSync(root, 0o755);
  // Root may open anything, so the check runs as nobody. Anyone else is kept out of their own file by its mode.
  const asRoot = process.getuid() === 0;
  if (asRoot) chownSync(tty, 0, 20);
  chmodSync(tty, 0o060);
  chmodSync(node, 0o400);
  const script = `
    const { checkPorts } = await source("agent/discovery/check-permissions.ts");
    if (${asRoot}) { process.setgroups([]); process.setgid(65534); process.setuid(65534); }
    console.log(JSON.stringify(await checkPorts()));`;
  const { stdout } = await finished(spawnScript(script, { env }));
  const group = (await finished(spawnProgram("ls", ["-l", tty]))).stdout.split(/\s+/)[3];
  const [adapter, probe] = JSON.parse(stdout);
  t.like([adapter, probe], [{ ok: false }, { ok: false }]);
  t.true(adapter.message.includes(`may not open ${tty}. Join the group ${group} (sudo usermod -aG ${group} `));
  t.regex(probe.message, /udev rule/);
});

test("without sysfs, a port goes to its USB device by location or serial, and never by a guess", async (t) => {
  const adapter = (port, serialNumber?) => ({
    vendorId: 0x1a86,
    productId: 0x7523,
    bus: "14",
    ports: [2, port],
    address: port,
    serialNumber,
  });
  const locked = Object.defineProperty(adapter(4), "serialNumber", {
    get() {
      throw new Error("open error");
    },
  });
  const port = (path, facts) => ({ path, vendorId: "1A86", productId: "7523", ...facts });
  const source = new PortableSource(async () => [
    [adapter(1), adapter(3, "S3"), locked],
    [
      port("/dev/tty.usbserial-1421", { locationId: "14210000" }),
      port("COM7", { serialNumber: "s3", pnpId: "USB\\VID_1A86&PID_7523&MI_02\\6&1" }),
      port("COM9", {}),
      { path: "COM1" },
    ],
  ]);
  t.deepEqual(
    (await source.scan()).map(({ usbPort, kind, ttys }) => [usbPort, kind, ttys]),
    [
      ["usb14-2.1", "serial", { if0: "/dev/cu.usbserial-1421" }],
      ["usb14-2.3", "serial", { if2: "COM7" }],
      ["usb14-2.4", "other", {}],
    ],
  );
});
