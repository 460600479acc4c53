import test from "ava";
import { connect } from "../../client/index.ts";
import { newId, newOrderedId } from "../../control-plane/storage/ids.ts";
import { limits } from "../../schemas/limits.ts";
import { runMuster } from "../support/process.ts";
import { board, enrollHost, hostWithDevice, registerHost } from "../support/raw-client.ts";
import { sharedServer } from "../support/shared-server.ts";

const server = await sharedServer(test, { args: ["--heartbeat-seconds", "600"] });
const { admin, db } = server;

async function newKey(t, terms) {
  const client = await connect((await admin.request("keys/create", terms)).profile);
  t.teardown(() => client.close());
  return client;
}

async function newHost(t, name, labels = {}, fields = {}) {
  const host = await hostWithDevice(server, { name, ...fields }, { labels });
  t.teardown(host.link.end);
  return host;
}

/** Every item of a list, by pages of this size. */
async function all(operation, fields, { as = admin, limit = 100 } = {}) {
  const items = [];
  for (let cursor; cursor !== null; ) {
    const page = await as.request(operation, { ...fields, limit, cursor });
    items.push(...page.items);
    cursor = page.cursor;
  }
  return items;
}

const found = async (kind, fields, options?) =>
  (await all(`${kind}/list`, fields, options)).map((item) => item.name ?? item.action ?? item.operation);

/** Has the host take the next task for its device. */
async function start({ link, device_id }) {
  const { task_id, lease_id } = (await link.call("claim", { device_id })).assignment;
  await link.call("renew", { task_id, lease_id });
}

async function boardOn({ link }, name, fields = {}) {
  const { device_id } = await link.call("devices/enroll", board(name, { name, ...fields }));
  await link.call("heartbeat", { devices: [{ device_id, status: "ready" }] });
  return { link, device_id };
}

test.serial("a host is found by name, serial, id or label, and a device by those of its own or its host", async (t) => {
  const host = await newHost(t, "Ångström-7", { site: "oslo" }, { hardware_serial: "10000000c0ffee" });
  await newHost(t, "other");
  const driver = { type: "board", metadata: { usb: [{ serial: "E6614C" }] } };
  const { device_id } = await boardOn(host, "pico", { driver });
  for (const search of ["ångSTRÖM", "C0FFEE", host.host_id, host.host_id.slice(0, 7), "site=os", " oslo\tström "]) {
    t.deepEqual(await found("hosts", { search }), ["Ångström-7"], search);
  }
  for (const search of ["PICO", "6614c", device_id.slice(-8), "ström pico", "ström-7/pi", `${host.host_id} pico`]) {
    t.deepEqual(await found("devices", { search }), ["pico"], search);
  }
  for (const search of ["oslo other", "default", "ström-/"])
    t.deepEqual(await found("devices", { search }), [], search);
  const { stdout } = await server.cli("hosts", "list", "--search", "c0ffee", "--json");
  t.like(JSON.parse(stdout), [{ host_id: host.host_id }, undefined]);
});

test.serial("what is typed is only text, and a search is bounded", async (t) => {
  await newHost(t, String.raw`(a+)+$[\E.*`);
  for (const search of ["(a+)+$", "[", "\\E", ".*"]) t.is((await found("hosts", { search })).length, 1, search);
  for (const kind of ["hosts", "devices", "tasks", "audit"]) {
    for (const search of ["^.", "\0", "\\Q", '{"$ne":1}', "😀", "é".repeat(limits.searchLength)]) {
      t.deepEqual(await found(kind, { search }), [], search);
    }
    for (const search of ["a b c d e f g h i", "a".repeat(limits.searchLength + 1), "\ud800", { $ne: 1 }]) {
      await t.throwsAsync(admin.request(`${kind}/list`, { search }), { code: "invalid_request" });
    }
  }
});

test.serial("tasks are found by their target, device, host and submitter, but not by what is private", async (t) => {
  const nightly = await newKey(t, { name: "nightly", role: "runner" });
  const device = await boardOn(await newHost(t, "bench-4"), "nucleo", { actions: ["flash"], labels: { chip: "f4" } });
  await nightly.request("tasks/submit", { action: "flash", selector: "chip = f4", params: { password: "hunter2" } });
  await start(device);
  await admin.request("tasks/submit", { action: "either", selector: 'chip in (f4, "h7, dual")' });
  await admin.request("tasks/submit", { action: "unlike", selector: "chip!=f4", labels: { job: "12" } });
  await admin.request("tasks/submit", { action: "labelled", selector: "subchip=f4", labels: { chip: "f4" } });

  for (const [selector, actions] of Object.entries({
    "chip=f4": ["labelled", "either", "flash"],
    'chip="h7, dual"': ["either"],
    "chip!=f4": ["unlike"],
    "chip,subchip": ["labelled"],
    "!chip,job=12": ["unlike"],
  })) {
    t.deepEqual(await found("tasks", { selector }), actions, selector);
  }
  for (const search of ["NUCLEO", "bench-4", "night", device.device_id, "f4 flash"]) {
    t.deepEqual(await found("tasks", { search }), ["flash"], search);
  }
  t.deepEqual(await found("tasks", { search: "hunter2" }), []);
  const { stdout } = await server.cli("tasks", "list", "--search", "nightly");
  t.regex(stdout, /^TASK.*\n.* flash .*\n$/);

  const holder = nightly.profile.key_id;
  for (const fields of [{ held: true }, { holder }, { search: "nightly" }]) {
    t.deepEqual(await found("devices", fields), ["nucleo"]);
  }
  t.false((await found("devices", { held: false })).includes("nucleo"));
  t.deepEqual(await found("devices", { holder: admin.profile.key_id }), []);
});

test.serial("the audit log is searched by names and details, and gives the names", async (t) => {
  const { host_id } = await enrollHost(server, { name: "audited" });
  await admin.request("hosts/drain", { host_id });
  await admin.request("hosts/label", { host_id, set: { shelf: "top" } });
  const aboutHost = ["hosts/label", "hosts/drain", "tokens/create"];
  t.deepEqual(await found("audit", { search: "audited" }, { limit: 1 }), aboutHost);
  t.deepEqual(await found("audit", { search: "shelf admin" }), ["hosts/label"]);
  t.deepEqual(await found("audit", { search: "nightly" }), ["tasks/submit", "keys/create"]);
  t.deepEqual(await found("audit", { search: "submit unlike" }), ["tasks/submit"]);
  const { stdout } = await server.cli("audit", "--search", "audited drain");
  t.regex(stdout, new RegExp(`^TIME.*\n.*\\(admin.*\\).*hosts/drain +${host_id} \\(audited\\).*\n$`));
});

test.serial("a confined key finds nothing by what is outside its pools, and gets none of their names", async (t) => {
  const guest = await newKey(t, { name: "guest", role: "viewer", pools: ["1"] });
  const hidden = await newHost(t, "secret-host", { pool: "01" });
  const lent = await boardOn(hidden, "lent");
  const gone = await boardOn(hidden, "secret-board", { actions: ["probe"] });
  for (const { device_id } of [lent, gone]) await admin.request("devices/label", { device_id, set: { pool: "1" } });
  await admin.request("tasks/submit", { action: "probe", selector: "pool=1" });
  await start(gone);
  await admin.request("devices/label", { device_id: gone.device_id, remove: ["pool"] });

  for (const [kind, visible] of Object.entries({ hosts: [], devices: ["lent"], tasks: ["probe"] })) {
    const order = kind === "tasks" ? {} : { order: "name" };
    t.deepEqual(await found(kind, order, { as: guest }), visible);
    t.notRegex(JSON.stringify(await guest.request(`${kind}/list`, { ...order, names: true })), /secret/);
    for (const search of ["secret", "secret-host/"]) t.deepEqual(await found(kind, { search }, { as: guest }), []);
    t.not((await found(kind, { search: "secret" })).length, 0);
  }
  for (const cursor of [hidden.host_id, "h_none"]) {
    await t.throwsAsync(guest.request("hosts/list", { order: "name", cursor }), { message: /first page/ });
  }
});

test.serial("a pending host's name finds the host, but is not given for its id", async (t) => {
  const { host_id } = await registerHost(server, { name: "unchecked" });
  await admin.request("hosts/label", { host_id, set: { seen: "yes" } });
  t.deepEqual(await found("hosts", { search: "unchecked" }), ["unchecked"]);
  t.false(host_id in (await admin.request("audit/list", { target: host_id, names: true })).names);
});

test.serial("pages in the order of names hold each once, whether few match or many", async (t) => {
  const { host_id, device_id } = await newHost(t, "copied", { batch: "many" });
  const [host, device] = [
    await db.collection("hosts").findOne({ _id: host_id }),
    await db.collection("devices").findOne({ _id: device_id }),
  ];
  const count = limits.pageItems + 100;
  // The ids are in another order than the names, and each name is shared by two hosts.
  const hosts = Array.from({ length: count }, (_, index) => {
    const name = `${index % 4 < 2 ? "Rack" : "rack"}-${index >> 1}`;
    return {
      ...host,
      _id: `h_${count - (index >> 1)}x${index % 2}`,
      name,
      instance_id: `${index}`,
      tokens: [`${index}`],
    };
  });
  const devices = hosts
    .slice(0, 120)
    .flatMap(({ _id }, index) => Array.from({ length: index === 70 ? 150 : 8 }, (_, port) => [_id, `port-${port}`]))
    .map(([host_id, name], index) => ({ ...device, _id: `d_${9999 - index}`, host_id, name, local_ref: name }));
  await db.collection("hosts").insertMany(hosts);
  await db.collection("devices").insertMany(devices);

  const fields = { order: "name", history: false, selector: "batch=many" };
  const ids = async (kind, search) =>
    (await all(`${kind}s/list`, { ...fields, search })).map((row) => row[`${kind}_id`]);
  const having = (rows, word) => rows.filter(({ name }) => name.includes(word)).map(({ _id }) => _id);
  for (const word of ["ack-", "ack-1"]) t.deepEqual(await ids("host", word), having(hosts, word));
  for (const word of ["port-", "port-1"]) t.deepEqual(await ids("device", word), having(devices, word));
  t.is((await admin.request("hosts/list", { ...fields, search: "rack-549" })).matches, 2);
  t.is((await admin.request("hosts/list", fields)).matches, undefined);
});

test.serial("the command lists each of several thousand devices once, with its host's name", async (t) => {
  const { device_id } = await newHost(t, "crowded", { batch: "thousands" });
  const device = await db.collection("devices").findOne({ _id: device_id });
  const ids = ["d_b", "d_p", ...Array.from({ length: 4500 }, () => newId("d"))];
  await db.collection("devices").insertMany(ids.map((_id) => ({ ...device, _id, local_ref: _id })));
  const { stdout } = await runMuster(["devices", "list", "-l", "batch=thousands", "--profile", server.profilePath]);
  t.deepEqual(stdout.match(/^d_\w+(?= .* crowded )/gm), [device_id, ...ids].sort());
  await db.collection("devices").deleteMany({ _id: { $in: ids } });
});

test.serial("a list without details has the rest of each device", async (t) => {
  const host = await newHost(t, "brief");
  await admin.request("devices/label", { device_id: host.device_id, set: { shelf: "1" } });
  const [whole] = await all("devices/list", { host_id: host.host_id });
  const empty = { actions: [], recovery_actions: [], services: [], removable_labels: [] };
  for (const order of ["id", "name"]) {
    const brief = await all("devices/list", { host_id: host.host_id, details: false, order });
    t.deepEqual(brief, [{ ...whole, ...empty, driver: { type: whole.driver.type } }]);
  }
});

test.serial("one request searches only so many tasks, and its cursor goes on from there", async (t) => {
  const { task_id } = await admin.request("tasks/submit", { action: "ancient", selector: "" });
  const filler = { state: "cancelled", action: "filler", tags: ["pool=default"] };
  await db
    .collection("tasks")
    .insertMany(Array.from({ length: limits.searchReach }, () => ({ ...filler, _id: newOrderedId("t") })));
  for (const kind of ["tasks", "audit"]) {
    const first = await admin.request(`${kind}/list`, { search: "ancient" });
    t.deepEqual(first.items, []);
    t.is((await admin.request(`${kind}/list`, { search: "ancient", cursor: first.cursor })).items.length, 1);
  }
  t.like(await admin.request("tasks/list", { search: task_id }), { items: [{ task_id }], cursor: null });
  const guest = await newKey(t, { name: "elsewhere", role: "viewer", pools: ["1"] });
  t.is((await guest.request("tasks/list", { search: "ancient" })).cursor, null);
});
