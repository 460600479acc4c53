import test from "ava";
import { runMuster, tempDir, until } from "../support/process.ts";
import { asHost, connack, deviceOf, hostOf, hostWithDevice, ready, watching } from "../support/raw-client.ts";
import { startReplicaSet } from "../support/replica-set.ts";
import { startServer } from "../support/server.ts";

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

test("a twin on another server is refused while the first answers", async (t) => {
  const host = await hostWithDevice(one);
  await host.link.subscribe(`${host.link.scope}event`);
  host.link.client.on(
    "message",
    (topic) => topic.endsWith("event") && void host.link.ask("heartbeat", ready(host.device_id)),
  );
  t.is(await connack(asHost(other, host)), 2);
  t.truthy((await hostOf(other, host)).conflict);
});

test("a dead server's hosts show offline until they reappear elsewhere", async (t) => {
  const doomed = await startServer({ sibling: one });
  t.teardown(() => doomed.dispose());
  const host = await hostWithDevice(doomed);
  await doomed.stop("SIGKILL");
  await until(async () => !(await hostOf(one, host)).online && !(await deviceOf(one, host.device_id)).online);
  await (await asHost(other, host)).call("heartbeat", ready(host.device_id));
  t.true((await deviceOf(one, host.device_id)).online);
});

test("a server with another CA is refused", async (t) => {
  const place = ["--data-dir", tempDir(), "--port", "0", "--http-port", "0"];
  const { code, stderr } = await runMuster(["server", ...place, "--mongodb-uri", mongo.uri]);
  t.is(code, 1);
  t.regex(stderr, /another CA.*ca-key\.pem/);
});
