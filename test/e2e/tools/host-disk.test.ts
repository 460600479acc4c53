import { randomBytes } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import ava from "ava";
import { fleetOf } from "../../support/agent.ts";
import { testWithMounts as test } from "../../support/deploy.ts";
import { tempDir, until } from "../../support/process.ts";
import { labOn, upload } from "../../support/raw-host.ts";
import { BOARD, EXEC, fileWith, sh } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";
import { MIB, smallDisk } from "../../support/small-disk.ts";
import { fakeMachine } from "../../support/sysfs.ts";

const server = await sharedServer(ava);
const fleet = fleetOf(server);

/** A real agent with one board, whose state folder is on a disk of 8 MiB. */
async function hostOnSmallDisk(t, hooks = []) {
  const disk = await smallDisk(t, 8);
  const config = {
    devices: [BOARD],
    hooks,
    actions: [EXEC, { name: "flash", files: { image: {} }, run: ["true"] }],
  };
  const configFile = fileWith(JSON.stringify(config));
  const args = [
    "agent",
    "--join",
    (await fleet.newToken()).join,
    "--state-dir",
    join(disk.path, "state"),
    "--config",
    configFile,
  ];
  const env = { ...fakeMachine().env, MUSTER_HARDWARE_ROOT: tempDir() };
  const launch = () => disk.spawn(disk.musterCommand(args), { env });
  const agent = launch();
  const [, hostId] = await agent.waitFor(/Host (\w+) is online/);
  const [device_id] = await fleet.deviceIds(hostId);
  return {
    ...labOn(t, server),
    ...{ disk, config, configFile, agent, launch, hostId },
    submit: (action, fields) => server.admin.request("tasks/submit", { action, device_id, ...fields }),
    deviceState: async () => (await server.admin.request("devices/get", { device_id })).state,
    problem: (wanted) => until(async () => (await fleet.host(hostId)).problems.find(({ kind }) => kind === wanted)),
  };
}

test("a host whose disk is full says so, and leaves tasks queued until it recovers", async (t) => {
  const host = await hostOnSmallDisk(t);
  host.disk.fill();
  const task = await host.submit("exec", { params: { argv: ["true"] } });
  t.like(await host.problem("disk"), { blocks_work: true });
  t.regex((await server.cli("status")).stdout, new RegExp(`${host.hostId} .*It takes no work.*its disk is full`));
  t.regex((await host.reaches(task, "queued")).waiting.message, /take no work.*its disk is full/);
  host.disk.free();
  t.is((await host.reaches(task, "succeeded")).attempts.length, 1);
  t.deepEqual((await fleet.host(host.hostId)).problems, []);
});

test("inputs that do not fit, and hooks that meet a full disk, never quarantine the board", async (t) => {
  const writes = sh("head -c 9000 /dev/zero > scratch");
  const host = await hostOnSmallDisk(t, [{ after: writes, health: writes }]);
  const files = { image: await upload(server, randomBytes(9 * MIB)) };
  const { attempts } = await host.reaches(await host.submit("flash", { files, max_attempts: 3 }), "failed");
  t.deepEqual(
    attempts.map(({ cause }) => cause),
    ["lab", "lab", "lab"],
  );
  t.regex(attempts[2].message, /space|room/);
  await host.problem("task");

  const filling = await host.submit("exec", { params: { argv: sh("cat /dev/zero > filler; true") } });
  t.regex((await host.reaches(filling, "failed")).attempts[0].message, /its disk is full.*after hook failed/);
  await host.reaches(await host.submit("exec", { params: { argv: ["true"] } }), "succeeded");
  const { history } = await server.admin.request("devices/get", { device_id: attempts[0].device_id });
  t.deepEqual([await host.deviceState(), history.filter(({ to }) => to === "quarantined")], ["enrolled", []]);
});

test("a full disk keeps the last good config whole, and the newer one is saved once there is room", async (t) => {
  const host = await hostOnSmallDisk(t);
  const saved = () => JSON.parse(readFileSync(host.disk.outside("state/last-good-config.json"), "utf8")).text;
  const first = saved();
  host.disk.fill();
  writeFileSync(host.configFile, `${first}\n# Newer`);
  await host.agent.waitFor("Reloaded");
  t.is(saved(), first);
  host.disk.free();
  await until(() => saved().endsWith("# Newer"));

  await host.agent.stop("SIGKILL");
  host.disk.fill();
  writeFileSync(host.configFile, "devices: 1");
  await host.launch().waitFor("is online");
  await Promise.all([host.problem("config"), host.problem("disk")]);
});
