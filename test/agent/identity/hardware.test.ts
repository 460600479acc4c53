import { mkdirSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import ava from "ava";
import { hardwareChange, hardwareSerial, readHardware } from "../../../agent/identity/hardware.ts";
import { writeTree } from "../../support/agent.ts";
import { tempDir } from "../../support/process.ts";

const test = ava.serial;
const SERIAL = "sys/class/dmi/id/product_serial";
const UUID = "sys/class/dmi/id/product_uuid";
const TREE = "sys/firmware/devicetree/base/serial-number";

const adapter = (name, bus, address, assigned = 0) => ({ name, bus, address, assigned });
const builtIn = adapter("eno1", "pci", "3c:ec:ef:00:00:01");
const otherBuiltIn = adapter("eno1", "pci", "3c:ec:ef:00:00:02");

function marksOf(files, ...adapters) {
  const root = tempDir();
  writeTree(root, files);
  for (const { name, bus, address, assigned } of adapters) {
    const folder = join(root, "sys/class/net", name);
    writeTree(folder, { address: `${address}\n`, addr_assign_type: `${assigned}\n` });
    mkdirSync(join(folder, "device"));
    symlinkSync(`../../../bus/${bus}`, join(folder, "device/subsystem"));
  }
  process.env.MUSTER_HARDWARE_ROOT = root;
  return readHardware();
}

const cases = {
  "another DMI serial": [true, [{ [SERIAL]: "A1\n" }], [{ [SERIAL]: "B2\n" }]],
  "a shared serial with another UUID": [true, [{ [SERIAL]: "A1", [UUID]: "u-1" }], [{ [SERIAL]: "A1", [UUID]: "u-2" }]],
  "another device-tree serial": [true, [{ [TREE]: "10000000a1\0" }], [{ [TREE]: "10000000b2\0" }]],
  "another processor serial": [
    true,
    [{ "proc/cpuinfo": "Serial\t\t: a1\n" }],
    [{ "proc/cpuinfo": "Serial\t\t: b2\n" }],
  ],
  "another built-in adapter, with no serial to go by": [true, [{}, builtIn], [{}, otherBuiltIn]],
  "another built-in adapter behind a placeholder serial": [
    true,
    [{ [SERIAL]: "To Be Filled By O.E.M.\n" }, builtIn],
    [{ [SERIAL]: "To Be Filled By O.E.M.\n" }, otherBuiltIn],
  ],
  "a user who cannot read the serials": [false, [{ [SERIAL]: "A1" }, builtIn], [{}, builtIn]],
  "a user who can newly read the serials": [false, [{}, builtIn], [{ [SERIAL]: "A1" }, builtIn]],
  "a replaced adapter under the same serial": [
    false,
    [{ [SERIAL]: "A1" }, builtIn],
    [{ [SERIAL]: "A1" }, otherBuiltIn],
  ],
  "adapters that swap names": [
    false,
    [{}, builtIn, { ...otherBuiltIn, name: "eno2" }],
    [{}, otherBuiltIn, { ...builtIn, name: "eno2" }],
  ],
  "another USB adapter": [false, [{}, { ...builtIn, bus: "usb" }], [{}, { ...otherBuiltIn, bus: "usb" }]],
  "a random address": [false, [{}, { ...builtIn, assigned: 1 }], [{}, { ...otherBuiltIn, assigned: 1 }]],
  "an address that the boot loader made up": [
    false,
    [{}, adapter("eth0", "platform", "02:11:00:00:00:01")],
    [{}, adapter("eth0", "platform", "02:11:00:00:00:02")],
  ],
  "a container on another node": [false, [{ ".dockerenv": "", [UUID]: "u-1" }], [{ ".dockerenv": "", [UUID]: "u-2" }]],
};

for (const [title, [differs, before, after]] of Object.entries(cases)) {
  test(`${title} is ${differs ? "" : "not "}other hardware`, (t) => {
    t.is(hardwareChange(marksOf(...before), marksOf(...after)) !== undefined, differs);
  });
}

test("placeholders are no serial", (t) => {
  for (const text of ["", "Default string", "System Serial Number", "Not Specified", "None", "0123456789", "0000"]) {
    t.deepEqual(marksOf({ [SERIAL]: `${text}\n`, [UUID]: "FFFFFFFF-FFFF-FFFF-FFFF-FFFFFFFFFFFF\n" }), {}, text);
  }
  marksOf({ [SERIAL]: "None\n", [TREE]: "10000000a1\0" });
  t.is(hardwareSerial(), "10000000a1");
});
