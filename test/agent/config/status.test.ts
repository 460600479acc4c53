import { createHash } from "node:crypto";
import { readFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { summaryOf } from "../../../agent/config/config-problem.ts";
import { loadConfig } from "../../../agent/config/load.ts";
import { version } from "../../../system/version.ts";
import { fleetOf } from "../../support/agent.ts";
import { until } from "../../support/process.ts";
import { asHost, enrollHost } from "../../support/raw-client.ts";
import { fileWith, newLab } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);
const fleet = fleetOf(server);
const digestOf = (path) => createHash("sha256").update(readFileSync(path)).digest("hex");

test("a host shows its version, the config in force, and why a newer one is not", async (t) => {
  const lab = await newLab(t, server);
  const file = join(lab.home, "agent.yaml");
  const hostWith = (condition) =>
    until(async () => {
      const host = await fleet.host(lab.hostId);
      return condition(host) && host;
    });
  const first = digestOf(file);
  t.like(await fleet.host(lab.hostId), { agent_version: version, config_digest: first, config_error: null });

  lab.save("# The lab\ndevices: hunter2\n");
  const broken = await hostWith((host) => host.config_error);
  t.like(broken, { config_digest: first, config_error: "A key or value is wrong or missing at line 2." });
  t.regex(lab.agent.output(), /hunter2/);
  const shown = (await server.cli("hosts", "show", lab.hostId)).stdout;
  t.regex(
    shown,
    new RegExp(
      `Agent +${version.replace("+", "\\+")}\nUpgrade +only on the host\nConfig +sha256 ${first}\nConfig error +A key or value`,
    ),
  );
  const inspection = JSON.stringify(await server.admin.request("fleet/inspect", { reference: lab.hostId }));
  t.regex(inspection, /Its config was not reloaded.*line 2/);
  t.notRegex(shown + inspection, /hunter2/);

  rmSync(file);
  await hostWith((host) => /missing, unreadable/.test(host.config_error));
  lab.save({ actions: [] });
  t.is((await hostWith((host) => !host.config_error)).config_digest, digestOf(file));
});

test("a description that changes nothing writes nothing, and what it leaves out is cleared", async (t) => {
  const enrolled = await enrollHost(server);
  const host = await asHost(server, enrolled);
  t.teardown(() => host.end());
  const description = { agent_version: "1.2.3", config_digest: "a".repeat(64), config_error: "It is broken." };
  await host.call("describe", description);
  const before = await fleet.host(enrolled.host_id);
  t.like(before, description);
  await host.call("describe", description);
  t.is((await fleet.host(enrolled.host_id)).revision, before.revision);
  await host.call("describe", { agent_version: "1.2.4" });
  t.like(await fleet.host(enrolled.host_id), { agent_version: "1.2.4", config_digest: null, config_error: null });
});

test("no kind of fault puts any of the file's text in what the server is told", async (t) => {
  const texts = {
    "hunter2: x": "A key or value is wrong or missing at line 1.",
    "\ndevices: hunter2\nactions:\n  - hunter2": "A key or value is wrong or missing at lines 2, 4.",
    "devices:\n  - {name: a, driver: simulated, labels: {hunter2!: x}}":
      "A key or value is wrong or missing at line 2.",
    "a: 1\nb: |hunter2\n  x": "Line 2 is not valid YAML.",
    "devices: *hunter2": "Line 1 is not valid YAML.",
  };
  for (const [text, summary] of Object.entries(texts)) {
    t.is(summaryOf(await t.throwsAsync(loadConfig(fileWith(text)))), summary);
  }
});
