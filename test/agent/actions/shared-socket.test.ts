import { writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { RESERVE } from "../../support/consoles.ts";
import { tempDir } from "../../support/process.ts";
import { newLab } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";
import { fakeMachine, hardware } from "../../support/sysfs.ts";

const server = await sharedServer(test);

const UHUBCTL = `#!/bin/sh
  [ -z "$6" ] || echo "$6" > ~/state
  if grep -qsx off ~/state; then echo "  Port $4: 0000 off"; else echo "  Port $4: 0100 power"; fi`;

test("a hub's port is not switched off while another device on it is held", async (t) => {
  const [machine, bin] = [fakeMachine(), tempDir()];
  machine.plug("8", hardware.hub());
  machine.plug("8.2", hardware.ft4232("Q1"));
  writeFileSync(join(bin, "uhubctl"), UHUBCTL, { mode: 0o755 });
  const rules = [{ match: { serial: "Q1" }, split: true, power: { uhubctl: true } }];
  const config = { devices: [], rules, actions: [RESERVE] };
  const lab = await newLab(t, server, { machine, config, env: { PATH: `${bin}:${process.env.PATH}` } });
  const [free, { device_id }] = await lab.devices();
  const held = await server.admin.reserve({ device_id });
  await t.throwsAsync(server.admin.power(free.device_id, "off"), { message: /on the same USB socket, and is in use/ });
  t.is(lab.read("state"), "");
  await held.release();
  await lab.ended({ task_id: held.id });
  t.is(await server.admin.power(free.device_id, "off"), "off");
});
