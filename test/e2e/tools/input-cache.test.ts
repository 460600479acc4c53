import { randomBytes } from "node:crypto";
import { existsSync, readdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { tempDir, until } from "../../support/process.ts";
import { BOARD, EXEC, fileWith, sh } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";
import { MIB, smallDisk } from "../../support/small-disk.ts";
import { fakeMachine } from "../../support/sysfs.ts";

const server = await sharedServer(test);
/** Mostly zeros, which cost the test little and the host's disk as much as any other bytes. */
const image = (mebibytes) =>
  server.admin.upload(fileWith(Buffer.concat([randomBytes(100), Buffer.alloc(mebibytes * MIB)])));

async function hostOn(t, mebibytes) {
  const disk = await smallDisk(t, mebibytes);
  const config = join(tempDir(), "agent.yaml");
  writeFileSync(config, JSON.stringify({ devices: [BOARD], actions: [EXEC] }));
  const { join: joinString } = await server.admin.request("tokens/create", {});
  const words = ["agent", "--join", joinString, "--config", config, "--state-dir", join(disk.path, "state")];
  const agent = disk.spawn(disk.musterCommand(words), { env: fakeMachine().env });
  const [, host_id] = await agent.waitFor(/Host (\w+) is online/);
  const { device_id } = await until(
    async () => (await server.admin.request("devices/list", { host_id, online: true })).items[0],
  );
  return {
    cached: ({ sha256 }) => existsSync(disk.outside("state/cache", sha256)),
    async run(script, files = {}) {
      const task = await server.admin.run({ action: "exec", device_id, params: { argv: sh(script) }, files });
      t.is(task.state, "succeeded", task.attempts.at(-1)?.message);
      await until(() => readdirSync(disk.outside("state/attempts")).length === 0);
    },
  };
}

test("on a state disk of 100 MiB, inputs leave all of it to later work", async (t) => {
  const host = await hostOn(t, 100);
  for (const mebibytes of [20, 20, 20, 20, 90]) await host.run("test -s in/image", { image: await image(mebibytes) });
  await host.run("head -c 90M /dev/zero > scratch");
});

test("the cache gives its space to an action that fills the disk", async (t) => {
  const host = await hostOn(t, 400);
  const input = await image(60);
  await host.run("true", { input });
  t.true(host.cached(input));
  const untilFree = 'until [ "$(df -m --output=avail . | tail -1)" -gt 190 ]; do sleep 0.1; done';
  await host.run(`head -c 200M /dev/zero > one; ${untilFree}; head -c 180M /dev/zero > two`);
  t.false(host.cached(input));
});
