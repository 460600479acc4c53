import { mkdirSync, readFileSync, rmSync, statSync, writeFileSync } from "node:fs";
import test from "ava";
import { startServer } from "../../support/server.ts";
import { hardware } from "../../support/sysfs.ts";
import { newInProcessHost } from "../devices/support.ts";

const { ft232, ch340, pico, picoRom } = hardware;

let server;
test.before(async () => {
  server = await startServer({ args: ["--registration", "open"] });
});
test.after.always(() => server.dispose());

/** What can become of devices.json while the agent is down. */
const damage = {
  intact: () => {},
  deleted: (file) => rmSync(file),
  "cut short": (file) => writeFileSync(file, readFileSync(file).subarray(0, 60)),
  "of the wrong shape": (file) => writeFileSync(file, '{"version":1,"usb":[null],"device_ids":7}'),
  unwritable: (file) => {
    rmSync(file);
    mkdirSync(file);
  },
};

for (const [state, inflict] of Object.entries(damage)) {
  test(`every kind of device has its id after a restart with devices.json ${state}`, async (t) => {
    const host = await newInProcessHost(t, server, { config: "devices: [{ name: fixed, path: /dev/ttyAMA0 }]" });
    const sockets = { 1: ft232("SAME"), 2: ft232("SAME"), 3: ch340(), 4: ch340(), 5: pico("E661"), 6: ft232("ROAMS") };
    const ids = {};
    for (const [chain, model] of Object.entries(sockets)) {
      host.plug(chain, model);
      ids[chain] = await host.idAt(chain);
    }
    const fixed = await host.named("fixed");
    await host.stop();
    inflict(host.cacheFile);

    // Alone, the second duplicate looks like the first one moved.
    for (const chain of ["1", "3", "5", "6"]) host.unplug(chain);
    host.plug("5", picoRom());
    host.plug("7", ft232("ROAMS"));
    for (const chain of ["2", "4", "5"]) t.is(await host.idAt(chain), ids[chain]);
    t.is(await host.idAt("7"), ids[6]);
    for (const chain of ["1", "3"]) {
      host.plug(chain, sockets[chain]);
      t.is(await host.idAt(chain), ids[chain]);
    }
    t.is((await host.named("fixed")).device_id, fixed.device_id);
    t.is((await host.sync()).length, 7);
  });
}

test("devices.json is private, holds the ids, and is refused if a newer Muster wrote it", async (t) => {
  const host = await newInProcessHost(t, server);
  host.plug("1", ft232("A"));
  const { local_ref, device_id } = await host.at("1");
  await host.stop();
  t.is(statSync(host.cacheFile).mode & 0o777, 0o600);
  t.like(JSON.parse(readFileSync(host.cacheFile, "utf8")), { version: 1, device_ids: { [local_ref]: device_id } });
  writeFileSync(host.cacheFile, '{"version":2}');
  await t.throwsAsync(host.sync(), { name: "Problem", message: /newer Muster/ });
});

test("an old devices.json, restored from a backup, does not hand a board its duplicate's id", async (t) => {
  const host = await newInProcessHost(t, server);
  host.plug("1", ft232("SAME"));
  await host.at("1");
  const backup = readFileSync(host.cacheFile);
  host.plug("2", ft232("SAME"));
  const second = await host.idAt("2");
  await host.stop();
  writeFileSync(host.cacheFile, backup);
  host.unplug("1");
  t.is(await host.idAt("2"), second);
});

test("a duplicate that came and went while the server was out of reach is remembered across a restart", async (t) => {
  const host = await newInProcessHost(t, server);
  host.plug("1", ft232("SAME"));
  const first = await host.idAt("1");
  host.plug("2", ft232("SAME"));
  await host.devices.rescan();
  await host.stop();
  host.unplug("1");
  t.not(await host.idAt("2"), first);
});
