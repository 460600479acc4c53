import { readFileSync } from "node:fs";
import test from "ava";
import { finished, spawnProgram } from "../../support/process.ts";
import { deviceOf } from "../../support/raw-client.ts";
import { startServer } from "../../support/server.ts";

// Needs Debian's mosquitto-clients, jq and openssl.
const MOSQUITTO_TIMED_OUT = 27;

test("mosquitto_rr and mosquitto_sub enroll, heartbeat and watch the fleet, with the commands in the docs", async (t) => {
  const server = await startServer();
  t.teardown(() => server.dispose());
  const page = readFileSync(new URL("../../../docs/protocol.md", import.meta.url), "utf8");
  const script = [...page.matchAll(/^```sh\n(.*?)^```/gms)].map(([, commands]) => commands).join("");
  const env = { MUSTER_DATA_DIR: server.dataDir, MUSTER_PORT: `${server.port}` };
  const { code, stdout, stderr } = await finished(spawnProgram("bash", ["-euo", "pipefail", "-c", script], { env }));
  t.is(code, MOSQUITTO_TIMED_OUT, stderr);

  const [heartbeat, ...lines] = stdout.split("\n").filter(Boolean);
  t.like(JSON.parse(heartbeat), { ok: true, result: { state: "active" } });
  const messages = lines.map((line) => /^muster\/v1\/fleet\/(\w+)\S* (.*)/.exec(line));
  const fleet = Object.fromEntries(messages.map(([, kind, body]) => [kind, JSON.parse(body)]));
  t.like(fleet, { hosts: { name: "by-hand", online: false }, devices: { local_ref: "usb-1" } });
  t.deepEqual(fleet.synced, {});
  t.true((await deviceOf(server, fleet.devices.device_id)).history.some(({ to }) => to === "online"));
});
