import { createHash } from "node:crypto";
import { once } from "node:events";
import { chmodSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import test from "ava";
import { VarMask } from "../../../agent/actions/mask-vars.ts";
import { parseConfig } from "../../../agent/config/load.ts";
import { newKey, RESERVE, watched } from "../../support/consoles.ts";
import { runMuster, tempDir, until } from "../../support/process.ts";
import { BOARD, EXEC, newLab, sh } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";
import { fakeMachine, hardware } from "../../support/sysfs.ts";

const server = await sharedServer(test);
const PASSWORD = 'se&cret"#1';

/** A relay that is the file ~/state, with a record in ~/switched. */
const relay = {
  on: sh("echo on | tee ~/state >> ~/switched"),
  off: sh("echo off | tee ~/state >> ~/switched"),
  status: sh("grep -qsx on ~/state || exit 1"),
};

/** An outlet that asks for a SHA-256 digest, as a Shelly does. */
async function newOutlet(t) {
  const outlet = { on: true, stuck: false, requests: [], address: "" };
  const hash = (text) => createHash("sha256").update(text).digest("hex");
  const http = createServer(async (request, response) => {
    const body = String(Buffer.concat(await request.toArray()));
    const field = (name) => new RegExp(`\\b${name}="?([^",]+)`).exec(request.headers.authorization ?? "")?.[1];
    const [user, target] = [hash(`admin:pdu:${PASSWORD}`), hash(`${request.method}:${request.url}`)];
    if (field("response") !== hash(`${user}:n1:${field("nc")}:${field("cnonce")}:auth:${target}`)) {
      const challenge = 'Digest qop="auth", realm="pdu", nonce="n1", algorithm=SHA-256';
      return response.writeHead(401, { "www-authenticate": challenge }).end();
    }
    if (request.url !== "/status") {
      outlet.requests.push([request.method, request.url, request.headers["content-type"], body]);
      if (!outlet.stuck) outlet.on = request.url.startsWith("/on");
    }
    response.end(JSON.stringify({ output: outlet.on }));
  }).listen(0, "127.0.0.1");
  await once(http, "listening");
  t.teardown(() => http.close());
  outlet.address = `127.0.0.1:${http.address().port}`;
  return outlet;
}

test("an HTTP switch gets escaped vars and a digest, and no failure shows a var", async (t) => {
  const outlet = await newOutlet(t);
  const power = {
    http: {
      on: "http://{vars.pdu}/on?key={vars.password}",
      off: { url: "http://{vars.pdu}/off", body: '{"key": "{vars.password}"}' },
      status: "http://{vars.pdu}/status",
      username: "admin",
      password: "{vars.password}",
    },
    on_pattern: '"output":true',
    off_time: 0,
  };
  const vars = { pdu: outlet.address, password: PASSWORD };
  const devices = [
    { name: "good", driver: "none", vars, power },
    { name: "impatient", driver: "none", vars, power: { ...power, timeout: "2s" } },
    { name: "locked-out", driver: "none", vars: { ...vars, password: "wrong-secret" }, power },
    { name: "loud", driver: "none", vars, power: { run: { ...relay, on: sh('echo "$MUSTER_VAR_PASSWORD"; exit 3') } } },
  ];
  const lab = await newLab(t, server, { config: { devices, actions: [] } });
  const ids = Object.fromEntries((await lab.devices()).map(({ name, device_id }) => [name, device_id]));
  t.is(await server.admin.power(ids.good, "cycle"), "on");
  t.deepEqual(outlet.requests, [
    ["POST", "/off", "application/json", `{"key": ${JSON.stringify(PASSWORD)}}`],
    ["GET", `/on?key=${encodeURIComponent(PASSWORD)}`, undefined, ""],
  ]);
  outlet.stuck = true;
  await t.throwsAsync(server.admin.power(ids.impatient, "off"), { message: /was not switched off.* within 2s/ });
  await t.throwsAsync(server.admin.power(ids["locked-out"], "on"), { message: /HTTP 401\. Check its username/ });
  await t.throwsAsync(server.admin.power(ids.loud, "on"), { message: /exited with 3\. \{vars\.password\}$/ });
  t.notRegex(JSON.stringify(await lab.devices()) + lab.agent.output(), /cret/);
});

test("a holder switches its board with the console open, and nobody else can", async (t) => {
  const devices = [{ ...BOARD, name: "held-board", power: { run: relay, off_time: 0 } }];
  const lab = await newLab(t, server, { config: { devices, actions: [RESERVE] } });
  const [alice, bob] = [await newKey(t, server, "alice"), await newKey(t, server, "bob")];
  const power = (key, ...args) => runMuster(["power", ...args, "--profile", key.profilePath]);
  const board = await alice.client.reserve({ device_id: lab.deviceId });
  const { serial, notices, text } = await watched(board);
  await serial.expect("ready");
  const earlier = notices.length;
  t.is(await board.power("cycle"), "on");
  t.like(await power(alice, "off", board.id), { code: 0, stdout: "off\n" });
  const refused = await power(bob, "on", "held-board");
  t.is(refused.code, 125);
  t.regex(refused.stderr, /alice.* holds held-board/);
  await t.throwsAsync(bob.client.power({ reservation: board.id }, "on"), { code: "forbidden" });
  serial.write("still here");
  await serial.expect("still here");
  t.deepEqual([notices.slice(earlier), text().match(/boot: ok/g).length], [[], 1]);
  t.is(lab.read("switched"), "off\non\noff\n");
  await board.release();
  t.is(await bob.client.power(lab.deviceId, "status"), "off");
});

test("a board that is off on purpose is not checked or quarantined, even by a restarted agent", async (t) => {
  const devices = [{ ...BOARD, power: { run: relay, boot_time: 0 } }];
  const hooks = [{ before: sh("! grep -qs off ~/state"), health: sh("printf . >> ~/checks; ! grep -qs off ~/state") }];
  const lab = await newLab(t, server, { config: { devices, hooks, actions: [EXEC] } });
  t.is(await server.admin.power(lab.deviceId, "off"), "off");
  await until(async () => (await lab.device()).labels.switched_off);
  const checks = lab.read("checks");
  await lab.agent.stop();
  await lab.launch().online();
  for (const _ of [1, 2, 3]) t.regex((await lab.sh("true")).message, /has been switched off/);
  t.like(await lab.device(), { state: "enrolled", labels: { switched_off: "true" } });
  t.is(lab.read("checks"), checks);

  t.is(await server.admin.power(lab.deviceId, "on"), "on");
  await until(async () => lab.read("checks") !== checks && !(await lab.device()).labels.switched_off);
});

test("a cycle that is cancelled while the board is off switches it on", async (t) => {
  const lab = await newLab(t, server, { config: { devices: [{ ...BOARD, power: { run: relay, off_time: "5m" } }] } });
  const cycle = await lab.submit("power", { params: { do: "cycle" } });
  await until(() => lab.read("switched"));
  await lab.cancel(cycle);
  t.like(await lab.ended(cycle), { state: "cancelled" });
  t.is(lab.read("switched"), "off\non\n");
});

test("uhubctl switches a socket whose board has never been seen, and a board with parts missing is not faulty", async (t) => {
  const [machine, bin] = [fakeMachine(), tempDir()];
  machine.plug("8", hardware.hub());
  machine.plug("3", hardware.ft232("A1"));
  const standIn = `#!/bin/sh
    [ -z "$6" ] || { echo "$*" >> ~/switched; echo "$6" > ~/state; }
    if grep -qx on ~/state; then echo "  Port $4: 0100 power"; else echo "  Port $4: 0000 off"; fi`;
  writeFileSync(join(bin, "uhubctl"), standIn);
  chmodSync(join(bin, "uhubctl"), 0o755);
  const parts = { console: { match: { serial: "A1" } }, usb: { match: { usb_port: "8.4" } } };
  const devices = [
    { name: "slot", match: { usb_port: "8.2" }, power: { uhubctl: true } },
    { name: "two-parts", parts, power: { uhubctl: { location: "{usb.hub}", port: "{usb.hub_port}" } } },
  ];
  const lab = await newLab(t, server, { machine, config: { devices }, env: { PATH: `${bin}:${process.env.PATH}` } });
  const named = async (name) => (await lab.devices()).find((device) => device.name === name);
  t.is(await server.admin.power((await named("slot")).device_id, "on"), "on");
  t.truthy((await named("two-parts")).fault);
  t.is(await server.admin.power((await named("two-parts")).device_id, "off"), "off");
  t.is(lab.read("switched"), "--location 1-8 --ports 2 --action on\n--location 1-8 --ports 4 --action off\n");
  await until(async () => !(await named("two-parts")).fault);
});

test("a mistake in `power` is named, without quoting what may be a password", (t) => {
  const url = "http://pdu/?password=hunter2";
  const refusals: [object, RegExp][] = [
    [{}, /exactly one of http, run, uhubctl/],
    [{ http: { on: url, off: "pdu/hunter2" } }, /power\.http\.off\.url: expected a URL/],
    [{ http: { on: url, off: url, status: url } }, /expected `on_pattern`/],
    [{ http: { on: url, off: "http://{vars.pdu}/" } }, /expected pdu among the device's vars/],
    [{ run: { on: ["relay", "{params.x}"], off: ["relay", "hunter2"] } }, /\{params\.x\} is unknown/],
  ];
  for (const [power, message] of refusals) {
    const text = JSON.stringify({ devices: [{ ...BOARD, power }] });
    t.notRegex(t.throws(() => parseConfig("agent.yaml", text), { message }).message, /hunter2/);
  }
});

test("a var's value is masked in output, wherever that is cut", (t) => {
  const output = Buffer.from("outlet 3 of pässword, pässword-2 and pässw");
  for (let cut = 0; cut <= output.length; cut++) {
    const chunks = [];
    const mask = new VarMask({ outlet: "3", one: "pässword", two: "pässword-2" }, (data) => chunks.push(data));
    mask.write(output.subarray(0, cut));
    mask.write(output.subarray(cut));
    mask.end();
    t.is(String(Buffer.concat(chunks)), "outlet 3 of {vars.one}, {vars.two} and pässw");
  }
});
