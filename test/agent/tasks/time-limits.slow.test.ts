import { once } from "node:events";
import { request } from "node:http";
import test from "ava";
import { sha256Of } from "../../support/raw-host.ts";
import { newLab } from "../../support/real-host.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);

test("an after hook that runs past the time limit changes no outcome, and loses no output", async (t) => {
  const lab = await newLab(t, server, { config: { hooks: [{ after: ["sleep", "15"] }] } });
  const ended = await lab.sh("echo ok > out/report", { timeout_ms: 3000, lease_ms: 6000 });
  t.like(ended, { state: "succeeded", late: undefined, files: [{ path: "report" }] });
});

test("the server tells an uploader that its bytes are arriving, so that a slow upload does not look stalled", async (t) => {
  const { key_id, secret } = server.admin.profile;
  const headers = { authorization: `Bearer ${key_id}.${secret}`, expect: "100-continue" };
  const upload = request(`http://127.0.0.1:${server.httpPort}/v1/files/${sha256Of("ab")}`, { method: "PUT", headers });
  upload.flushHeaders();
  await once(upload, "continue");
  upload.write("a");
  for (let statusCode; statusCode !== 102; ) [{ statusCode }] = await once(upload, "information");
  const [response] = await once(upload.end("b"), "response");
  t.is(response.resume().statusCode, 200);
});
