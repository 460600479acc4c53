import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { tempDir } from "../../support/process.ts";
import { fileWith, newLab } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";
import { fakeMachine, hardware } from "../../support/sysfs.ts";

const server = await sharedServer(test);
const folder = new URL("../../../examples/configs/", import.meta.url);
const withIds = (ids, model) => ({ ...model, ids });

/** For each tool: a device, and for each action its task's fields and the arguments that the tool must get. */
const examples = {
  esptool: {
    model: withIds("303a:1001", hardware.pico("F4:12:FA:00:11:22")),
    flash: [{ file: "app.bin" }, "--port TTY --baud 460800 write-flash 65536 in/firmware.bin"],
    erase: [{}, "--port TTY erase-flash"],
  },
  openocd: {
    model: hardware.stLink("066DFF535752"),
    flash: [
      { file: "app.elf" },
      "PROBE_SERIAL=066DFF535752 -f interface/stlink.cfg -c adapter serial $::env(PROBE_SERIAL) " +
        "-c gdb_port disabled; tcl_port disabled; telnet_port disabled -f target/stm32f4x.cfg " +
        "-c program $::env(MUSTER_FILE_FIRMWARE) verify reset exit",
    ],
  },
  nrfjprog: {
    model: withIds("1366:1015", hardware.pico("000683123456")),
    flash: [{ file: "app.hex" }, "--snr 683123456 --program in/firmware.hex --sectorerase --verify --reset"],
    recover: [{}, "--snr 683123456 --recover"],
  },
  picotool: {
    model: hardware.pico("E660"),
    flash: [{ file: "app.uf2" }, "reboot -u -f --bus 3 --address 3\nload -v -x in/firmware.uf2 --bus 3 --address 3"],
  },
  "dfu-util": {
    model: hardware.stm32Dfu("2061"),
    flash: [{ file: "app.bin" }, "--path 3-2.4 --alt 0 --dfuse-address 0x08000000:leave --download in/firmware.bin"],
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
    writeFileSync(join(bin, tool), '#!/bin/sh\necho $(env | grep ^PROBE_SERIAL) "$@"', { mode: 0o755 });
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
