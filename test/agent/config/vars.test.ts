import test from "ava";
import { serviceAddress } from "../../../agent/config/device-values.ts";
import { parseConfig } from "../../../agent/config/load.ts";
import { declaredSpec } from "../../../agent/discovery/device-spec.ts";
import { RESERVE } from "../../support/consoles.ts";
import { EXEC, newLab, sh } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";
import { fakeMachine, hardware } from "../../support/sysfs.ts";

const server = await sharedServer(test);
const PASSWORD = "hunter2 $x";

const parse = (device: object) =>
  parseConfig("agent.yaml", JSON.stringify({ devices: [{ name: "imx", driver: "none", ...device }] }));

test("a device with no port gives its vars to the config's commands, and not to the server or to exec", async (t) => {
  const devices = [{ name: "imx", driver: "none", vars: { outlet: 3, password: PASSWORD } }];
  const actions = [
    { name: "check", run: [...sh('[ "$MUSTER_VAR_PASSWORD" = "$1" ] && echo "$2"'), "sh", PASSWORD, "{vars.outlet}"] },
    { name: "lacking", run: ["echo", "{vars.ip}"] },
    { name: "serial", builtin: "serial" },
    EXEC,
    RESERVE,
  ];
  const lab = await newLab(t, server, { config: { devices, actions } });
  t.like(await lab.run("check"), { state: "succeeded", stdout: "3\n" });
  t.regex((await lab.run("lacking")).message, /imx has no \{vars\.ip\}/);
  t.notRegex((await lab.sh("env")).stdout, /MUSTER_VAR/);
  t.like(await lab.run("serial", { params: { send: "x" } }), { cause: "rejected", message: "imx has no serial port." });

  const device = await lab.device();
  t.like(device, { online: true, driver: { type: "none" }, labels: { simulated: undefined } });
  t.notRegex(JSON.stringify(device) + lab.agent.output(), /hunter2/);
  const reservation = await server.admin.reserve({ device_id: lab.deviceId });
  await t.throwsAsync(reservation.console(), { message: /imx has no serial port/ });
  t.is((await reservation.run({ action: "check" })).state, "succeeded");
  await reservation.release();
});

test("the vars of all the rules that match are merged, and later ones win", async (t) => {
  const machine = fakeMachine();
  machine.plug("2", hardware.ft232("A1"));
  const rules = [
    { match: { vendor: "0403" }, vars: { pdu: "a", outlet: 1 } },
    { match: { serial: "A1" }, vars: { outlet: 7 } },
  ];
  const actions = [{ name: "show", run: ["echo", "{vars.pdu}/{vars.outlet}"] }];
  const lab = await newLab(t, server, { machine, config: { devices: [], rules, actions } });
  t.like(await lab.run("show"), { stdout: "a/7\n" });
});

test("a service's address is made from the device's vars, and a bad one is refused without its value", (t) => {
  const config = parse({ vars: { ip: "10.0.0.7" }, services: { ssh: "{vars.ip}:22", web: "[fd00::7]:80" } });
  const [spec] = config.devices.map((device) => declaredSpec(config, device));
  t.deepEqual(
    ["ssh", "web", "constructor"].map((name) => spec && serviceAddress(spec, name)),
    [{ host: "10.0.0.7", port: 22 }, { host: "fd00::7", port: 80 }, undefined],
  );
  const refusals: [object, RegExp][] = [
    [{ services: { ssh: "board" } }, /services\.ssh: expected HOST:PORT/],
    [{ services: { ssh: "{serial}:22" } }, /no placeholders but/],
    [{ services: { ssh: "{vars.ip}:22" } }, /expected ip among the device's vars/],
    [{ services: { ssh: "{vars.ip}:22" }, vars: { ip: PASSWORD } }, /expected its vars to make HOST:PORT/],
    [{ vars: { password: `${PASSWORD}\0` } }, /vars\.password: expected at most/],
    [{ vars: PASSWORD }, /vars: expected keys with values/],
  ];
  for (const [device, message] of refusals) t.notRegex(t.throws(() => parse(device), { message }).message, /hunter2/);
});
