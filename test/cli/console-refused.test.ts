import test from "ava";
import { RESERVE } from "../support/consoles.ts";
import { runMuster } from "../support/process.ts";
import { newLab } from "../support/real-host.ts";
import { sharedServer } from "../support/shared-server.ts";

const server = await sharedServer(test);

test("a console that its host refuses says why, and gives the device back", async (t) => {
  const lab = await newLab(t, server, { config: { devices: [{ name: "imx", driver: "none" }], actions: [RESERVE] } });
  const { code, stderr } = await runMuster(["console", lab.deviceId, "--profile", server.profilePath]);
  t.is(code, 125);
  t.regex(stderr, /^muster: imx has no serial port\.$/m);
  const { items } = await server.admin.request("reservations/list", { device_id: lab.deviceId });
  t.false(items.some(({ state }) => state === "held"));
});
