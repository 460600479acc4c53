import { chmodSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import test from "ava";
import { parseConfig } from "../../../agent/config/load.ts";
import { newLab } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);

test("a task cannot read other boards' vars from the config, but can read the files beside it", async (t) => {
  const devices = [
    { name: "a", driver: "none" },
    { name: "b", driver: "none", vars: { password: "hunter2" } },
  ];
  const actions = [{ name: "tool", run: ["./tool"] }];
  const lab = await newLab(t, server, { config: { devices, actions, sandbox: {} } });
  writeFileSync(join(lab.home, "tool"), "#!/bin/sh\ncat ~/beside ~/agent.yaml\n");
  chmodSync(join(lab.home, "tool"), 0o755);
  writeFileSync(join(lab.home, "beside"), "readable");
  const { stdout, stderr } = await lab.run("tool");
  t.is(stdout, "readable");
  t.regex(stderr, /agent\.yaml: Permission denied/);
});

test("a value that YAML would misread for want of quotes is refused, and is not quoted in the error", (t) => {
  for (const value of ["!hunter2", "*hunter2", "|hunter2"]) {
    const text = `devices:\n  - name: a\n    driver: none\n    vars:\n      password: ${value}\n`;
    t.notRegex(t.throws(() => parseConfig("agent.yaml", text), { message: /^agent\.yaml:5: / }).message, /hunter2/);
  }
  const selector = "actions:\n  - name: flash\n    on: !fragile\n    run: [make]\n";
  t.throws(() => parseConfig("agent.yaml", selector), { message: /:3: .*Put quotes around/ });
});
