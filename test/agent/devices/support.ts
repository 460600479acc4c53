import { randomUUID } from "node:crypto";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { pino } from "pino";
import { startDevices } from "../../../agent/devices/index.ts";
import { thisPlatform } from "../../../agent/discovery/platform.ts";
import { Connection } from "../../../client/transport/connection.ts";
import { tempDir, until } from "../../support/process.ts";
import { fakeMachine } from "../../support/sysfs.ts";

export function configFileWith(text) {
  const file = join(tempDir(), "agent.yaml");
  writeFileSync(file, text);
  return file;
}

/** A host of a real server whose devices run in this process, so that a test can hold them as work would. */
export async function newInProcessHost(t, server, { config = "{}", simulated = false, machine = fakeMachine() } = {}) {
  const { url, ca } = server;
  const secret = randomUUID();
  const joining = await Connection.open({ url, ca, scope: "join" });
  const { host_id } = await joining.request("register", { instance_id: randomUUID(), secret });
  await joining.close();
  const stateDir = tempDir();
  const configFile = configFileWith(config);
  const logged = [];
  const log = pino({}, { write: (line) => logged.push(JSON.parse(line).msg) });
  const connection = await Connection.open({ url, ca, scope: "host", credential: { id: host_id, secret } });

  const host = {
    ...machine,
    hostId: host_id,
    connection,
    logged,
    configFile,
    cacheFile: join(stateDir, "devices.json"),
    devices: undefined,

    /** Does what the agent's connection does at a change. Resolves with the host's devices as the server has them. */
    async sync() {
      host.devices ??= await startDevices({
        stateDir,
        configFile,
        simulated,
        log,
        platform: thisPlatform(machine.env),
      });
      await host.devices.rescan();
      await host.devices.enroll(connection);
      await connection.request("heartbeat", { devices: host.devices.statuses() });
      return (await server.admin.request("devices/list", { host_id, limit: 1000 })).items;
    },
    /** The one device that is online in a socket. */
    at: (chain) =>
      until(async () =>
        (await host.sync()).find(({ online, labels }) => online && labels.usb_port?.endsWith(`-${chain}`)),
      ),
    idAt: async (chain) => (await host.at(chain)).device_id,
    named: (name) => until(async () => (await host.sync()).find((device) => device.name === name)),
    hold: ({ device_id }) => host.devices.get(device_id).acquire(),
    statusOf: ({ device_id }) => host.devices.get(device_id).status.status,

    async replace(chain, model) {
      machine.unplug(chain);
      await host.sync();
      return machine.plug(chain, model);
    },
    /** Saves the config, and waits until the agent has taken or refused it. */
    async edit(text) {
      const verdicts = () => logged.filter((line) => /reloaded/i.test(line));
      const before = verdicts().length;
      writeFileSync(configFile, text);
      return until(() => verdicts()[before]);
    },
    /** The next `sync` starts it again. */
    async stop() {
      await host.devices?.stop();
      host.devices = undefined;
    },
  };
  t.teardown(async () => {
    await host.stop();
    await connection.close();
  });
  return host;
}

export const pathsOf = (parts) => Object.fromEntries(parts.flatMap(({ ports }) => ports.map((p) => [p.name, p.path])));
