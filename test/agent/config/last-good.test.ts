import { existsSync, readdirSync, readFileSync, rmSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { pino } from "pino";
import { ConfigSource } from "../../../agent/config/config-source.ts";
import { HostStatus } from "../../../agent/status/host-status.ts";
import { fleetOf } from "../../support/agent.ts";
import { tempDir, until } from "../../support/process.ts";
import { fileWith, newLab } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);
const fleet = fleetOf(server);
const COPY = "last-good-config.json";
const configNaming = (name) => `devices: [{ name: ${name}, driver: simulated }]\n`;

/** What an agent's start makes of its config. */
async function start(stateDir, configFile) {
  const status = new HostStatus();
  const source = new ConfigSource({ stateDir, configFile, status, log: pino({ level: "silent" }) });
  const { devices } = await source.load().finally(() => source.stop());
  return { names: devices.map(({ name }) => name), problems: status.current.problems.map(({ message }) => message) };
}

test("an agent whose config has gone bad starts from the last good one, flagged in every view until it is mended", async (t) => {
  const lab = await newLab(t, server);
  const { config_digest } = await fleet.host(lab.hostId);
  await lab.agent.stop("SIGKILL");
  lab.save("devices: hunter2\n");
  await lab.launch().online();
  t.like(await fleet.host(lab.hostId), { config_digest, problems: [{ kind: "config", blocks_work: false }] });
  t.is((await lab.sh("true")).state, "succeeded");
  const views = await Promise.all([
    server.cli("status"),
    server.cli("hosts", "list"),
    server.cli("inspect", lab.hostId),
  ]);
  const [status, list, inspection] = views.map(({ stdout }) => stdout);
  t.regex(status, new RegExp(`1 host with a problem:\n +${lab.hostId} .*not reloaded.*line 1`));
  t.regex(list, new RegExp(`${lab.hostId} .*online, CONFIG ERROR`));
  t.regex(inspection, /not reloaded.*line 1/);
  t.notRegex(status + list + inspection, /hunter2/);

  lab.save({ sandbox: { write: ["~", lab.stateDir] } });
  await until(async () => (await fleet.host(lab.hostId)).problems.length === 0);
  const copy = join(lab.stateDir, COPY);
  t.is(statSync(copy).mode & 0o777, 0o600);
  const saved = readFileSync(copy, "utf8");
  const { stdout } = await lab.sh(`cat ${copy}; echo x >> ${copy}; rm -f ${copy}`);
  t.deepEqual([stdout, readFileSync(copy, "utf8")], ["", saved]);
});

test("a file that is broken, emptied or deleted falls back to its newest good content", async (t) => {
  const [stateDir, file] = [tempDir(), fileWith(configNaming("first"))];
  await start(stateDir, file);
  writeFileSync(file, configNaming("second"));
  t.deepEqual(await start(stateDir, file), { names: ["second"], problems: [] });
  for (const [spoil, problem] of [
    [() => writeFileSync(file, "a: [\n"), "Line 2 is not valid YAML."],
    [() => writeFileSync(file, ""), "The file is empty."],
    [() => rmSync(file), "The file is missing, unreadable or too large."],
  ] as const) {
    spoil();
    t.deepEqual(await start(stateDir, file), { names: ["second"], problems: [problem] });
  }
});

test("a config that was never good stops the agent, as at another path or with a damaged copy", async (t) => {
  const [stateDir, file, bad] = [tempDir(), fileWith(configNaming("board")), fileWith("devices: 1")];
  await t.throwsAsync(start(stateDir, bad), { message: /expected a list/ });
  await start(stateDir, file);
  await t.throwsAsync(start(stateDir, bad), { message: /expected a list/ });
  writeFileSync(file, "devices: 1");
  t.like(await start(stateDir, file), { names: ["board"] });
  writeFileSync(join(stateDir, COPY), '{"format":1,"pa');
  await t.throwsAsync(start(stateDir, file), { message: /expected a list/ });
});

test("a kill's half-written copy is cleared away, and a start with no config forgets the copy", async (t) => {
  const stateDir = tempDir();
  writeFileSync(join(stateDir, `${COPY}.draft`), '{"for');
  await start(stateDir, fileWith(configNaming("board")));
  t.deepEqual(readdirSync(stateDir), [COPY]);
  await start(stateDir, undefined);
  t.false(existsSync(join(stateDir, COPY)));
});
