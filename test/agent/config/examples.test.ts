import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { factsOf } from "../../../agent/actions/device-facts.ts";
import { SysfsSource } from "../../../agent/discovery/sysfs-source.ts";
import { tempDir } from "../../support/process.ts";
import { fileWith, newLab } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";
import { fakeMachine, hardware } from "../../support/sysfs.ts";

const server = await sharedServer(test);
const folder = new URL("../../../examples/configs/", import.meta.url);
const withIds = (ids, model) => ({ ...model, ids });

/** Prints its arguments. Like dfu-util with many chips, it exits with 74 when it tells one to leave its bootloader. */
const STAND_IN = '#!/bin/sh\necho $(env | grep ^PROBE_SOCKET) "$@"; case "$*" in *:leave*) exit 74; esac';

/** For each tool: a device, and for each action its task's fields and the arguments that the tool must get. */
const examples = {
  esptool: {
    model: withIds("303a:1001", hardware.pico("F4:12:FA:00:11:22")),
    flash: [{ file: "app.bin" }, "--port TTY --baud 460800 write-flash 65536 in/firmware.bin"],
    erase: [{}, "--port TTY erase-flash"],
  },
  openocd: {
    model: hardware.stLink("W\xffr\x06"),
    flash: [
      { file: "app.elf" },
      "PROBE_SOCKET=3-2.4 -f interface/stlink.cfg -c adapter usb location $::env(PROBE_SOCKET) " +
        "-c gdb_port disabled; tcl_port disabled; telnet_port disabled -f target/stm32f4x.cfg " +
        "-c program $::env(MUSTER_FILE_FIRMWARE) verify reset exit",
    ],
  },
  nrfutil: {
    model: withIds("1366:1015", hardware.pico("000683123456")),
    flash: [
      { file: "app.hex" },
      "device program --serial-number 683123456 --firmware in/firmware.hex " +
        "--options chip_erase_mode=ERASE_RANGES_TOUCHED_BY_FIRMWARE,verify=VERIFY_READ,reset=RESET_SYSTEM",
    ],
    recover: [{}, "device recover --serial-number 683123456"],
  },
  picotool: {
    model: hardware.pico("E660"),
    flash: [{ file: "app.uf2" }, "reboot -u -f --bus 3 --address 3\nload -v -x in/firmware.uf2 --bus 3 --address 3"],
  },
  "dfu-util": {
    model: hardware.stm32Dfu("2061"),
    flash: [
      { file: "app.bin" },
      "--path 3-2.4 --alt 0 --dfuse-address 0x08000000 --download in/firmware.bin\n" +
        "--path 3-2.4 --alt 0 --dfuse-address 0x08000000:leave",
    ],
  },
  adb: {
    model: hardware.phone("9A1X"),
    install: [{ file: "app.apk", as: "apk", params: { grant: "true" } }, "-s 9A1X install -r -g in/apk.apk"],
    reboot: [{}, "-s 9A1X reboot"],
  },
  uhubctl: {
    model: hardware.ft232("A"),
    "power-cycle": [{}, "--location 3-2 --ports 4 --action cycle --delay 2"],
  },
  mbpoll: {
    model: hardware.ft232("FT4KX1"),
    "read-registers": [{ params: { register: "10" } }, "-m rtu -b 19200 -P even -a 1 -r 10 -c 1 -1 TTY"],
    "write-register": [{ params: { register: 1, value: 9 } }, "-m rtu -b 19200 -P even -a 1 -r 1 -1 TTY 9"],
  },
};

test("every example config is tested", (t) => {
  t.deepEqual(
    readdirSync(folder).sort(),
    Object.keys(examples)
      .map((tool) => `${tool}.yaml`)
      .sort(),
  );
});

for (const [tool, { model, ...actions }] of Object.entries(examples)) {
  test(`the example for ${tool} pins it to the leased device`, async (t) => {
    const bin = tempDir();
    writeFileSync(join(bin, tool), STAND_IN, { mode: 0o755 });
    const machine = fakeMachine();
    machine.plug("1", hardware.stm32("first-found"));
    const { ttys } = machine.plug("2.4", model, { bus: 3 });
    const config = readFileSync(new URL(`${tool}.yaml`, folder), "utf8");
    const lab = await newLab(t, server, { machine, config, env: { PATH: `${bin}:${process.env.PATH}` } });
    const { device_id } = (await lab.devices()).find(({ labels }) => labels.serial !== "first-found");

    for (const [action, [{ file, as = "firmware", params }, expected]] of Object.entries(actions)) {
      const files = file ? { [as]: await server.admin.upload(fileWith("image", file)) } : {};
      const { stdout, state } = await lab.run(action, { device_id, files, params });
      t.is(state, "succeeded");
      t.is(stdout.replace(/\S+\/work\/in\//, "in/"), `${expected.replace("TTY", ttys[0])}\n`);
    }
  });
}

test("the binary serial number of an ST-Link/V2 is given to tools as they write it", async (t) => {
  const machine = fakeMachine();
  const serial = "57FF72067265575742132067";
  machine.plug("1", hardware.stLink(Buffer.from(serial, "hex").toString("latin1")));
  const [usb] = await new SysfsSource(machine.env.MUSTER_SYSFS_ROOT, machine.dev).scan();
  t.is(factsOf([{ name: "main", present: true, usb, ports: [] }]).get("serial"), serial);
});
