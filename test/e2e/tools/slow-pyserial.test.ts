import test from "ava";
import { runMuster } from "../../support/process.ts";
import { fileWith, newLab } from "../../support/real-host.ts";
import { SLOW, startShapedLink } from "../../support/shaped-link.ts";
import { sharedServer } from "../../support/shared-server.ts";

const OPEN = `
import os, serial
port = serial.serial_for_url(os.environ["MUSTER_SERIAL_URL"], timeout=30)
port.write(b"hello\\n")
assert port.readline() == b"hello\\n"
`;

const server = await sharedServer(test, { args: ["--advertise", "127.0.0.1:1"] });

test("pyserial opens MUSTER_SERIAL_URL when both ends are on slow links", async (t) => {
  const [far, near] = [await startShapedLink(t, server), await startShapedLink(t, server)];
  const lab = await newLab(t, server, { link: far });
  for (const link of [far, near]) Object.assign(link, SLOW);
  const env = { MUSTER_PROFILE: fileWith(JSON.stringify(near.profile())) };
  const { code, stderr } = await runMuster(["reserve", lab.deviceId, "--", "/usr/bin/python3", "-c", OPEN], { env });
  t.is(code, 0, stderr);
});
