import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { randomUUID } from "node:crypto";
import { existsSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { userInfo } from "node:os";
import { join } from "node:path";
import { freePort, tempDir } from "../../support/process.ts";
import type { Peer } from "../harness/bench.ts";
import { programVersion } from "../harness/machine.ts";
import { measure } from "../harness/meter.ts";
import { startProgram } from "../harness/programs.ts";
import type { Scope } from "../harness/scope.ts";
import type { Host } from "../load/host.ts";
import { publishPacket, Wire } from "../load/wire.ts";
import { ALL_HEARTBEATS, connectHosts, peerTls } from "./brokers.ts";

const INSTALL = "apt-get install mosquitto";
const CONTROL = "$CONTROL/dynamic-security/v1";

const missing = (): string | undefined => (programVersion("mosquitto", "-h") ? undefined : INSTALL);

function securityPlugin(): string | undefined {
  const folders = [
    "/usr/local/lib",
    "/usr/lib64",
    "/usr/lib",
    ...readdirSync("/usr/lib").map((name) => `/usr/lib/${name}`),
  ];
  return folders.map((folder) => join(folder, "mosquitto_dynamic_security.so")).find(existsSync);
}

function saved(text: string): string {
  const path = join(tempDir(), "file");
  writeFileSync(path, text, { mode: 0o600 });
  return path;
}

async function startMosquitto(scope: Scope, settings: string[]) {
  const port = await freePort();
  const { key, cert } = await peerTls();
  const config = [
    // Started by root, it would become a user who cannot read its files.
    `user ${userInfo().username}`,
    "connection_messages false",
    "max_queued_messages 1000000",
    ...settings,
    `listener ${port} 127.0.0.1`,
    `keyfile ${saved(key as string)}`,
    `certfile ${saved(cert as string)}`,
  ];
  const program = startProgram(scope, "mosquitto", ["-c", saved(`${config.join("\n")}\n`)]);
  await program.waitFor(" running");
  return { port, pid: program.child.pid };
}

export const mosquittoPasswords = (hosts: Host[]): Peer => ({
  name: "Mosquitto, password file",
  missing,
  async run({ sizes }, scope) {
    const passwords = saved(hosts.map(({ id, secret }) => `${id}:${secret}\n`).join(""));
    execFileSync("mosquitto_passwd", ["-U", passwords]);
    const { pid, port } = await startMosquitto(scope, [`password_file ${passwords}`, "set_tcp_nodelay true"]);
    await assert.rejects(Wire.open(port, { ...hosts[0].login, password: "wrong" }, ALL_HEARTBEATS));
    return measure({ mosquitto: pid }, { count: hosts.length }, () => connectHosts(port, hosts, sizes));
  },
});

/** One command for each credential, as hosts would arrive, all sent without waiting on one open connection. */
export const mosquittoCredentials = (hosts: Host[]): Peer => ({
  name: "Mosquitto, dynamic security",
  missing: () => missing() ?? (securityPlugin() ? undefined : INSTALL),
  async run(_bench, scope) {
    const store = join(tempDir(), "security.json");
    const admin = { clientId: "admin", username: "admin", password: randomUUID() };
    execFileSync("mosquitto_ctrl", ["dynsec", "init", store, admin.username, admin.password]);
    const settings = [`plugin ${securityPlugin()}`, `plugin_opt_config_file ${store}`, "set_tcp_nodelay true"];
    const { pid, port } = await startMosquitto(scope, settings);
    const wire = await Wire.open(port, admin, `${CONTROL}/response`);
    const packets = hosts.map(({ id, secret }) =>
      publishPacket(
        CONTROL,
        JSON.stringify({ commands: [{ command: "createClient", username: id, password: secret }] }),
      ),
    );
    const figure = await measure({ mosquitto: pid }, { count: hosts.length }, () => {
      for (const packet of packets) wire.write(packet);
      return wire.ping();
    });
    assert.equal(JSON.parse(readFileSync(store, "utf8")).clients.length, hosts.length + 1);
    return figure;
  },
});
