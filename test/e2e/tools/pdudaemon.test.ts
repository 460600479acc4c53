import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { parseConfig } from "../../../agent/config/load.ts";
import { freePort, runMuster, spawnProgram } from "../../support/process.ts";
import { fileWith, newLab } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);
const EXAMPLES = join(import.meta.dirname, "../../../examples/power");
const example = (name) => readFileSync(join(EXAMPLES, name), "utf8");

test("every example of power is a valid config", (t) => {
  for (const name of readdirSync(EXAMPLES)) t.truthy(parseConfig(name, example(name)).devices[0]?.power, name);
});

test("the example for pdudaemon switches an outlet through the real daemon", async (t) => {
  const [port, switched] = [await freePort(), fileWith("")];
  const rack = { driver: "localcmdline", cmd_on: `echo on %d >> ${switched}`, cmd_off: `echo off %d >> ${switched}` };
  const config = { daemon: { hostname: "127.0.0.1", port, listener: "http" }, pdus: { "rack-1": rack } };
  const daemon = spawnProgram("/usr/sbin/pdudaemon", ["--conf", fileWith(JSON.stringify(config))]);
  t.teardown(() => daemon.stop());
  await daemon.waitFor("Listening on");
  await newLab(t, server, { config: example("pdudaemon.yaml").replace("16421", `${port}`) });
  const power = (...args) => runMuster(["power", ...args], { env: { MUSTER_PROFILE: server.profilePath } });

  t.like(await power("cycle", "imx-1"), { code: 0, stdout: "on\n" });
  t.is(readFileSync(switched, "utf8"), "off 3\non 3\n");
  t.like(await power("status", "identity=config"), { code: 0, stdout: "unknown\n" });
  await daemon.stop();
  const failed = await power("off", "imx-1");
  t.is(failed.code, 125);
  t.regex(failed.stderr, /imx-1 was not switched off.*ECONNREFUSED/);
  t.notRegex(failed.stderr, /127\.0\.0\.1/);
});
