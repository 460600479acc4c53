import { readFileSync } from "node:fs";
import test from "ava";
import { limits } from "../../schemas/limits.ts";
import { finished, spawnProgram } from "../support/process.ts";
import { hostWithDevice } from "../support/raw-client.ts";
import { sharedServer } from "../support/shared-server.ts";

const server = await sharedServer(test);

test("the library's example runs as the docs give it, and ends by itself", async (t) => {
  await hostWithDevice(server, { name: "lab-1" });
  const [, example] = /^```js\n(.*?)^```/ms.exec(readFileSync("docs/library.md", "utf8"));
  const env = { MUSTER_PROFILE: server.profilePath };
  const run = await finished(spawnProgram(process.execPath, ["--input-type=module", "--eval", example], { env }));
  t.is(run.code, 0, run.stderr);
  t.regex(run.stdout, /^muster agent --join \S+\nlab-1 true\nhosts lab-1 \d+\ndevices usb-1 \d+\n$/);
});

test("a request over the size limit is refused before it can cost the connection", async (t) => {
  const [oversize, small] = ["x".repeat(limits.packetBytes), "pool=none"].map((selector) =>
    server.admin.request("hosts/list", { selector }),
  );
  await t.throwsAsync(oversize, { code: "invalid_request" });
  t.deepEqual((await small).items, []);
});
