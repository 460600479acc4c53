import test from "ava";
import { asKey, newKey, newSession, post } from "../../support/callers.ts";
import { runMuster, tempDir, until } from "../../support/process.ts";
import { asHost, connack, deviceOf, hostOf, hostWithDevice, ready, watching } from "../../support/raw-client.ts";
import { http, labOn, logOf, part, upload } from "../../support/raw-host.ts";
import { startReplicaSet } from "../../support/replica-set.ts";
import { startServer } from "../../support/server.ts";
import { untilAllListed } from "./support.ts";

const mongo = await startReplicaSet();
const one = await startServer({ mongoUri: mongo.uri });
const other = await startServer({ sibling: one });
test.after.always(() => Promise.all([one.dispose(), other.dispose()]).then(mongo.stop));

test("a revocation on one server closes the host's connection on another", async (t) => {
  const host = await hostWithDevice(one);
  await other.admin.request("hosts/revoke", { host_id: host.host_id });
  await host.link.closed;
  t.is(await connack(asHost(one, host)), 5);
});

test("a task submitted on one server wakes a claim on another, and fleet topics cross", async (t) => {
  const host = await hostWithDevice(one);
  const { device_id, link } = host;
  await link.call("devices/enroll", { local_ref: "usb-1", driver: { type: "serial" }, actions: ["flash"] });
  const watcher = await watching(other, "tasks/+");
  const claim = link.call("claim", { device_id, wait_ms: 60_000 });
  const { task_id } = await other.admin.request("tasks/submit", { action: "flash", device_id });
  const { lease_id } = (await claim).assignment;
  await link.call("renew", { task_id, lease_id });
  await link.call("result", { task_id, lease_id, outcome: "succeeded" });
  t.truthy(
    await until(() => watcher.messages.find(({ body }) => body.task_id === task_id && body.state === "succeeded")),
  );
});

test("beside another server, a new task joins the queue before it is offered, so earlier ones can come first", async (t) => {
  await untilAllListed(one, other);
  const lab = labOn(t, one);
  const host = await lab.host();
  const inserts = one.db.collection("tasks").watch([{ $match: { "fullDocument.action": lab.action } }]);
  t.teardown(() => inserts.close());
  await inserts.tryNext();
  const claim = host.claim(60_000);
  await host.link.call("server/info");
  const { task_id } = await lab.submit();
  t.like(await claim, { task_id });
  t.like(await inserts.next(), { operationType: "insert", fullDocument: { state: "queued" } });
});

test("a duplicate host on another server is refused while the first answers", async (t) => {
  const host = await hostWithDevice(one);
  await host.link.subscribe(`${host.link.scope}event`);
  host.link.client.on(
    "message",
    (topic) => topic.endsWith("event") && void host.link.ask("heartbeat", ready(host.device_id)),
  );
  t.is(await connack(asHost(other, host)), 2);
  t.truthy((await hostOf(other, host)).conflict);
});

test("a logout, and a key's revocation, close their connections on another server", async (t) => {
  const key = await newKey(one, "viewer");
  const [leaving, staying] = [await newSession(one, key), await newSession(one, key)];
  const [left, ...revoked] = await Promise.all([leaving, staying, key].map((each) => asKey(other, each)));
  await post(one, leaving, "dashboard/logout");
  await left.closed;
  for (const link of revoked) t.true((await link.ask("keys/self")).ok);
  await one.admin.request("keys/revoke", { key_id: key.key_id });
  await Promise.all(revoked.map(({ closed }) => closed));
  t.is(await connack(asKey(other, key)), 5);
});

test("a log is followed, and files go both ways, through another server than the host's", async (t) => {
  const lab = labOn(t, one);
  const host = await lab.host();
  const input = await upload(other, "firmware");
  const task = await other.admin.request("tasks/submit", { action: lab.action, selector: "", files: { input } });
  const lease = await host.start();
  const fetched = async (server, { sha256 }, as?) =>
    (await http(server, "GET", `/v1/tasks/${task.task_id}/files/${sha256}`, { as })).text();
  t.is(await fetched(one, input, host), "firmware");

  const live = other.admin.logs(task.task_id, { follow: true }).next();
  await host.link.call("log", { ...lease, offset: 0, parts: [part("so far")] });
  t.is(String((await live).value.data), "so far");
  const output = await upload(one, "report", host, lease);
  await host.finish(lease, { files: [{ path: "report.txt", ...output }] });
  t.is(await logOf(other, task, { follow: true }), "so far");
  t.is(await fetched(other, output), "report");
});

test("a host's label, set on one server, reaches its devices and their waiting claims on another", async (t) => {
  const lab = labOn(t, one);
  const host = await lab.host();
  const { task_id } = await lab.submit({ selector: "rack=7" });
  const claim = host.claim(60_000);
  await other.admin.request("hosts/label", { host_id: host.host_id, set: { rack: "7" } });
  t.is((await claim).task_id, task_id);
  const { device_id } = await host.link.call("devices/enroll", { local_ref: "later", driver: { type: "serial" } });
  t.is((await deviceOf(other, device_id)).labels.rack, "7");
});

test("a server with another CA is refused", async (t) => {
  const place = ["--data-dir", tempDir(), "--port", "0", "--http-port", "0"];
  const { code, stderr } = await runMuster(["server", ...place, "--mongodb-uri", mongo.uri]);
  t.is(code, 1);
  t.regex(stderr, /another CA.*ca-key\.pem/);
});
