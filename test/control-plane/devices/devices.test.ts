import test from "ava";
import {
  asHost,
  board,
  codeOf,
  deviceOf,
  enrollHost,
  hostOf,
  hostWithDevice,
  random,
  ready,
  registerHost,
  times,
} from "../../support/raw-client.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);
const { admin } = server;
const countOf = ({ host_id }) => server.db.collection("devices").countDocuments({ host_id });

test("a new local reference becomes a device that its host owns and heartbeats", async (t) => {
  const host = await enrollHost(server);
  const link = await asHost(server, host);
  const description = { local_ref: "usb:1-1.2/$é\u0000 ", driver: { type: "serial", metadata: { "a.b": [1, null] } } };
  const { device_id } = await link.call("devices/enroll", description);
  t.like(await deviceOf(server, device_id), {
    ...description,
    host_id: host.host_id,
    state: "enrolled",
    online: false,
  });
  await link.call("heartbeat", ready(device_id));
  t.true((await deviceOf(server, device_id)).online);
});

test("the same reference gets the same device, on a later connection too, and updates its description", async (t) => {
  const host = await hostWithDevice(server);
  const before = await deviceOf(server, host.device_id);
  t.is((await host.link.call("devices/enroll", board("usb-1"))).device_id, host.device_id);
  t.deepEqual(await deviceOf(server, host.device_id), before);
  await host.link.end();
  const link = await asHost(server, host);
  t.is((await link.call("devices/enroll", board("usb-1", { actions: ["flash"] }))).device_id, host.device_id);
  t.deepEqual((await deviceOf(server, host.device_id)).actions, ["flash"]);
  t.is(await countOf(host), 1);
});

test("50 identical device enrollments at once get one id", async (t) => {
  const host = await enrollHost(server);
  const link = await asHost(server, host);
  const results = await times(50, () => link.call("devices/enroll", board("usb-1")));
  t.is(new Set(results.map(({ device_id }) => device_id)).size, 1);
  t.is(await countOf(host), 1);
});

test("50 hosts that send an identical reference at once each get a device of their own", async (t) => {
  const hosts = await times(50, () => enrollHost(server));
  const links = await Promise.all(hosts.map((host) => asHost(server, host)));
  const results = await Promise.all(links.map((link) => link.call("devices/enroll", board("usb-1"))));
  const devices = await Promise.all(results.map(({ device_id }) => deviceOf(server, device_id)));
  t.deepEqual(
    devices.map(({ host_id }) => host_id),
    hosts.map(({ host_id }) => host_id),
  );
});

test("to a host, another host's device looks like one that does not exist", async (t) => {
  const [mine, theirs] = await times(2, () => hostWithDevice(server));
  const before = await deviceOf(server, theirs.device_id);
  const refusal = async (id) => JSON.stringify((await mine.link.ask("heartbeat", ready(id))).error).replace(id, "ID");
  t.is(await refusal(theirs.device_id), await refusal("d_none"));
  t.regex(await refusal("d_none"), /not_found/);
  const { items } = await mine.link.call("devices/list", { host_id: theirs.host_id });
  t.deepEqual(
    items.map(({ device_id }) => device_id),
    [mine.device_id],
  );
  t.deepEqual(await deviceOf(server, theirs.device_id), before);
});

test("a heartbeat is the full list: absent and omitted devices are offline, and a fault is shown", async (t) => {
  const { link, device_id } = await hostWithDevice(server);
  for (const [devices, expected] of [
    [[{ device_id, status: "absent" }], { online: false, fault: null }],
    [[{ device_id, status: "fault", fault: "no permission" }], { online: true, fault: "no permission" }],
    [[{ device_id, status: "busy" }], { online: true, fault: null }],
    [[], { online: false, fault: null }],
  ]) {
    await link.call("heartbeat", { devices });
    t.like(await deviceOf(server, device_id), expected);
  }
});

test("an operator's labels outrank a token's, which outrank the host's and the device's own", async (t) => {
  const own = { a: "host", b: "host", c: "host", d: "host" };
  const host = await hostWithDevice(server, { labels: own }, { labels: { a: "token", b: "token" } });
  const description = board("usb-1", { labels: { a: "device", b: "device", c: "device" } });
  await host.link.call("devices/enroll", description);
  await admin.request("hosts/label", { host_id: host.host_id, set: { a: "operator" } });
  t.deepEqual((await hostOf(server, host)).labels, { ...own, a: "operator", b: "token" });
  t.deepEqual((await deviceOf(server, host.device_id)).labels, { a: "operator", b: "token", c: "device", d: "host" });

  await admin.request("devices/label", { device_id: host.device_id, set: { b: "operator" } });
  await admin.request("hosts/label", { host_id: host.host_id, remove: ["a"] });
  await host.link.call("devices/enroll", { ...description, name: "renamed" });
  t.deepEqual((await deviceOf(server, host.device_id)).labels, { a: "token", b: "operator", c: "device", d: "host" });
  await t.throwsAsync(admin.request("hosts/label", { host_id: host.host_id, remove: ["b"] }), { code: "conflict" });
});

test("only an operator or a token sets the pool, of a host or of a device", async (t) => {
  const pool = random(4);
  const inPool = async (kind) => (await admin.request(`${kind}/list`, { selector: `pool=${pool}` })).items.length;
  const host = await registerHost(server, { labels: { pool } });
  const { device_id } = await (await asHost(server, host)).call("devices/enroll", board("a", { labels: { pool } }));
  t.deepEqual([await inPool("hosts"), await inPool("devices")], [0, 0]);
  t.is((await admin.request("devices/list", { host_id: host.host_id, selector: "pool=default" })).items.length, 1);
  await admin.request("devices/label", { device_id, set: { pool } });
  t.deepEqual([await inPool("hosts"), await inPool("devices")], [0, 1]);
  await hostWithDevice(server, { labels: { pool: "mine" } }, { labels: { pool } });
  t.deepEqual([await inPool("hosts"), await inPool("devices")], [1, 2]);
});

test("devices that are enrolled while their host is relabelled all end with its last labels", async (t) => {
  const { host_id, link } = await hostWithDevice(server);
  for (let round = 0; round < 10; round++) {
    await Promise.all([
      times(5, (n) => link.call("devices/enroll", board(`${round % 5}-${n}`, { name: `round ${round}` }))),
      admin.request("hosts/label", { host_id, set: { round: `${round}` } }),
    ]);
    t.deepEqual((await admin.request("devices/list", { host_id, selector: `round!=${round}` })).items, []);
  }
});

test("labels whose keys are also names in JavaScript or BSON are just labels", async (t) => {
  const labels = { constructor: "a", toString: "b", toJSON: "c", toBSON: "d", length: "1", "x.y/z": "$e" };
  const host = await hostWithDevice(server, { labels });
  t.deepEqual(Object.entries((await deviceOf(server, host.device_id)).labels), Object.entries(labels));
});

test("a retired device stays retired when its host enrolls it again", async (t) => {
  const { link, device_id } = await hostWithDevice(server);
  await admin.request("devices/retire", { device_id });
  t.is(codeOf(await link.ask("devices/enroll", board("usb-1"))), "ok");
  t.is((await deviceOf(server, device_id)).state, "retired");
  t.is((await admin.request("devices/restore", { device_id })).state, "enrolled");
});

test("paging gives every device once, even when large ones cut a page short", async (t) => {
  const { host_id, link } = await hostWithDevice(server);
  const driver = { type: "serial", metadata: { note: "x".repeat(8000) } };
  await times(600, (n) => link.call("devices/enroll", { local_ref: `${n}`, driver }));
  t.true((await admin.request("devices/list", { host_id, limit: 1000 })).items.length < 601);
  const ids = [];
  for await (const { device_id } of admin.list("devices/list", { host_id })) ids.push(device_id);
  t.deepEqual([ids.length, new Set(ids).size], [601, 601]);
});
