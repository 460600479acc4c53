// Debian 13's Node for Arm, under QEMU's user-mode emulation. That has no Landlock or seccomp, so actions run unconfined.
import { symlinkSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { newPty, RESERVE, watched } from "../support/consoles.ts";
import { bareMachine } from "../support/installed.ts";
import { finished, runMuster, until } from "../support/process.ts";
import { EXEC, fileWith } from "../support/real-host.ts";
import { sharedServer } from "../support/shared-server.ts";
import { fetchPlatform } from "./platform.ts";

const server = await sharedServer(test);

for (const [platform, arch] of [
  ["armhf", "arm"],
  ["arm64", "arm64"],
]) {
  test.serial(`on ${platform}, the install line joins a host that runs a program and serves a console`, async (t) => {
    const machine = bareMachine(t, ["sh", "curl"]);
    symlinkSync(join(await fetchPlatform(platform), "bin/node"), join(machine.bin, "node"));
    t.is((await machine.run("node -p process.arch")).stdout, `${arch}\n`);
    const devices = [
      { name: platform, path: await newPty(t, "cat"), labels: { arch } },
      { name: `sim-${platform}`, driver: "simulated", labels: { simulated_on: arch } },
    ];
    const env = { MUSTER_CONFIG: fileWith(JSON.stringify({ isolation: "none", devices, actions: [EXEC, RESERVE] })) };
    const { install } = JSON.parse((await server.cli("token", "create", "--json")).stdout);
    const agent = machine.sh(install, env);
    await until(() => agent.child.exitCode !== null || /is online/.test(agent.output()), "the agent", 600_000);
    await agent.online();

    const selector = `arch=${arch}`;
    await until(async () => (await server.admin.request("devices/list", { selector })).items[0]?.online);
    const run = await runMuster([
      "run",
      "exec",
      "--profile",
      server.profilePath,
      "--on",
      selector,
      "--",
      "/bin/echo",
      "hi",
    ]);
    t.like(run, { code: 0, stdout: "hi\n" }, run.stderr + agent.output());
    for (const each of [`simulated_on=${arch}`, selector]) {
      const reservation = await server.admin.reserve({ selector: each });
      const { serial, text, notices } = await watched(reservation);
      serial.write("hello\n");
      // Where QEMU does not pass this ioctl on, that shows only that the port was opened and locked, by native code.
      const unemulated = () => notices.some(({ message }) => message.includes("TCGETS2 failed with ENOSYS"));
      await until(() => text().includes("hello") || unemulated());
      await reservation.release();
    }
    t.regex((await finished(machine.muster("agent"))).stderr, /Another Muster agent \(process \d+\)/);
  });
}
