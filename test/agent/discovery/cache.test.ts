import { mkdirSync, readFileSync, rmSync, statSync, writeFileSync } from "node:fs";
import test from "ava";
import { startServer } from "../../support/server.ts";
import { hardware } from "../../support/sysfs.ts";
import { newRig } from "../devices/support.ts";

const { ft232, ch340, pico, picoRom } = hardware;

let server;
test.before(async () => {
  server = await startServer({ args: ["--registration", "open"] });
});
test.after.always(() => server.dispose());

/** What can become of devices.json while the agent is down. */
const mishaps = {
  intact: () => {},
  deleted: (file) => rmSync(file),
  "cut short": (file) => writeFileSync(file, readFileSync(file).subarray(0, 60)),
  "of the wrong shape": (file) => writeFileSync(file, '{"version":1,"usb":[null],"device_ids":7}'),
  unwritable: (file) => {
    rmSync(file);
    mkdirSync(file);
  },
};

for (const [state, befall] of Object.entries(mishaps)) {
  test(`every kind of device has its id after a restart with devices.json ${state}`, async (t) => {
    const rig = await newRig(t, server, { config: "devices: [{ name: fixed, path: /dev/ttyAMA0 }]" });
    const sockets = { 1: ft232("TWIN"), 2: ft232("TWIN"), 3: ch340(), 4: ch340(), 5: pico("E661"), 6: ft232("ROAMS") };
    const ids = {};
    for (const [chain, model] of Object.entries(sockets)) {
      rig.plug(chain, model);
      ids[chain] = await rig.idAt(chain);
    }
    const fixed = await rig.named("fixed");
    await rig.stop();
    befall(rig.cacheFile);

    // Alone, the second twin looks like the first one moved.
    for (const chain of ["1", "3", "5", "6"]) rig.unplug(chain);
    rig.plug("5", picoRom());
    rig.plug("7", ft232("ROAMS"));
    for (const chain of ["2", "4", "5"]) t.is(await rig.idAt(chain), ids[chain]);
    t.is(await rig.idAt("7"), ids[6]);
    for (const chain of ["1", "3"]) {
      rig.plug(chain, sockets[chain]);
      t.is(await rig.idAt(chain), ids[chain]);
    }
    t.is((await rig.named("fixed")).device_id, fixed.device_id);
    t.is((await rig.sync()).length, 7);
  });
}

test("devices.json is private, holds the ids, and is refused if a newer Muster wrote it", async (t) => {
  const rig = await newRig(t, server);
  rig.plug("1", ft232("A"));
  const { local_ref, device_id } = await rig.at("1");
  await rig.stop();
  t.is(statSync(rig.cacheFile).mode & 0o777, 0o600);
  t.like(JSON.parse(readFileSync(rig.cacheFile, "utf8")), { version: 1, device_ids: { [local_ref]: device_id } });
  writeFileSync(rig.cacheFile, '{"version":2}');
  await t.throwsAsync(rig.sync(), { name: "Problem", message: /newer Muster/ });
});

test("an old devices.json, restored from a backup, does not hand a board its twin's id", async (t) => {
  const rig = await newRig(t, server);
  rig.plug("1", ft232("TWIN"));
  await rig.at("1");
  const backup = readFileSync(rig.cacheFile);
  rig.plug("2", ft232("TWIN"));
  const second = await rig.idAt("2");
  await rig.stop();
  writeFileSync(rig.cacheFile, backup);
  rig.unplug("1");
  t.is(await rig.idAt("2"), second);
});

test("a twin that came and went while the server was out of reach is remembered across a restart", async (t) => {
  const rig = await newRig(t, server);
  rig.plug("1", ft232("TWIN"));
  const first = await rig.idAt("1");
  rig.plug("2", ft232("TWIN"));
  await rig.devices.rescan();
  await rig.stop();
  rig.unplug("1");
  t.not(await rig.idAt("2"), first);
});
