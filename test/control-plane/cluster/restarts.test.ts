import { once } from "node:events";
import { request } from "node:http";
import test from "ava";
import { until } from "../../support/process.ts";
import { asController, codeOf, times } from "../../support/raw-client.ts";
import { http, labOn, sha256Of } from "../../support/raw-host.ts";
import { startReplicaSet } from "../../support/replica-set.ts";
import { startServer } from "../../support/server.ts";
import { controllerOf, serverUrlOf, siblingOf } from "./support.ts";

const mongo = await startReplicaSet();
const first = await startServer({ mongoUri: mongo.uri });
test.after.always(() => first.dispose().then(mongo.stop));

test("a stopping server turns /readyz, finishes what it has begun, and refuses the rest as not begun", async (t) => {
  const server = await siblingOf(t, first);
  const lab = labOn(t, server);
  const [host, link] = await Promise.all([lab.host(), asController(server)]);
  const claim = host.link.ask("claim", { device_id: host.ids[0], wait_ms: 60_000 });
  const { key_id, secret } = server.admin.profile;
  const upload = request(`http://127.0.0.1:${server.httpPort}/v1/files/${sha256Of("halves")}`, {
    method: "PUT",
    headers: { authorization: `Bearer ${key_id}.${secret}`, expect: "100-continue" },
  });
  await once(upload, "continue");
  upload.write("hal");
  const action = `${lab.action}-unclaimed`;
  const submitting = times(20, async () => {
    const replies = [];
    do replies.push(await link.ask("tasks/submit", { action, selector: "" }));
    while (replies.at(-1).ok);
    return replies;
  });
  await until(() => server.db.collection("tasks").findOne({ action }));

  const exited = server.stop();
  const replies = (await submitting).flat();
  t.is((await http(server, "GET", "/readyz")).status, 503);
  t.like(await claim, { error: { code: "unavailable", try_elsewhere: true } });
  t.like(link.messages.at(-1).body, { request_id: null, error: { try_elsewhere: true } });
  t.is((await once(upload.end("ves"), "response"))[0].resume().statusCode, 200);
  t.is(await exited, 0);
  const stored = await first.db.collection("tasks").countDocuments({ action });
  t.is(replies.filter((reply) => codeOf(reply) === "ok").length, stored);
  t.is(await serverUrlOf(first, host.host_id), undefined);
});

test("a controller's requests all succeed across a stop, each exactly once, with no retries asked for", async (t) => {
  const server = await siblingOf(t, first);
  const controller = await controllerOf(t, server, first);
  const action = "across-a-stop";
  let answered = 0;
  const submitting = times(10, async () => {
    for (; controller.url === server.url; answered++)
      await controller.request("tasks/submit", { action, selector: "" });
  });
  await until(() => answered > 0);
  await Promise.all([server.stop(), submitting]);
  t.is(await first.db.collection("tasks").countDocuments({ action }), answered);
});
