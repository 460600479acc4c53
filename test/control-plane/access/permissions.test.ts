import test from "ava";
import { operations } from "../../../schemas/operations/index.ts";
import { asKey, newKey, newSession, overWebSocket, post } from "../../support/callers.ts";
import {
  asHost,
  asJoiner,
  board,
  codeOf,
  connack,
  dump,
  enrollHost,
  hostWithDevice,
  newToken,
  random,
  ready,
} from "../../support/raw-client.ts";
import { startServer } from "../../support/server.ts";

const server = await startServer({ args: ["--heartbeat-seconds", "600"] });
const { admin } = server;
const PRIVATE = `private-${random()}`;

// All of this is the admin's, in the pool `lab`. The confined keys have the pool `ci`.
const inLab = { labels: { pool: "lab" } };
const host = await hostWithDevice(server, { name: "lab-host" }, inLab);
const { host_id, device_id } = host;
const spareDevice = (await host.link.call("devices/enroll", board("spare"))).device_id;
await host.link.call("heartbeat", ready(device_id));
const spareHost = (await enrollHost(server, {}, inLab)).host_id;
const submission = { action: "flash", selector: "pool=lab", params: { note: PRIVATE } };
const { task_id } = await admin.request("tasks/submit", submission);
const spareTask = (await admin.request("tasks/submit", submission)).task_id;
const terms = { selector: "pool=lab,board=none", for_ms: 3_600_000 };
const reservation = (await admin.request("reservations/create", terms)).task_id;
const { token_id } = await newToken(server);
const spareKey = await newKey(server, "viewer");
const LAB_IDS = [host_id, device_id, spareDevice, spareHost, task_id, spareTask, reservation, "lab-host"];

const [OK, NO, UNSEEN] = ["ok", "forbidden", "not_found"];
const COLUMNS = ["viewer", "runner", "confined viewer", "confined runner", "admin"];
const anyone = [OK, OK, OK, OK, OK];
const inPool = [OK, OK, UNSEEN, UNSEEN, OK];
const runInPool = [NO, OK, NO, NO, OK];
const ownerOnly = [NO, NO, NO, UNSEEN, OK];
const adminOnly = [NO, NO, NO, NO, OK];
/** The admin gets as far as the reservation, which holds no device yet. */
const holderOnly = [NO, NO, NO, UNSEEN, "conflict"];

/** For each operation: what each of COLUMNS must get, and the request. It is written without a look at `role`. */
const TABLE = {
  "server/info": [anyone, {}],
  "server/release": [anyone, {}],
  "hosts/work": [adminOnly, { host_id }],
  // The admin gets as far as the host, which allows no upgrade.
  "hosts/upgrade": [[NO, NO, NO, NO, "conflict"], { host_id }],
  "hosts/cancel-upgrade": [adminOnly, { host_id }],
  "tokens/create": [adminOnly, {}],
  "tokens/create-many": [adminOnly, { count: 2 }],
  "tokens/import": [adminOnly, { tokens: [{ token: random() }] }],
  "tokens/list": [adminOnly, {}],
  "tokens/resolve": [adminOnly, { reference: token_id }],
  "tokens/cancel": [adminOnly, { token_id }],
  "hosts/list": [anyone, {}],
  "hosts/get": [inPool, { host_id }],
  "hosts/resolve": [inPool, { reference: "lab-host" }],
  "hosts/label": [adminOnly, { host_id, set: { checked: "yes" } }],
  "hosts/approve": [adminOnly, { host_id }],
  "hosts/drain": [adminOnly, { host_id }],
  "hosts/resume": [adminOnly, { host_id }],
  "hosts/revoke": [adminOnly, { host_id: spareHost }],
  "hosts/rotate": [adminOnly, { host_id }],
  "devices/list": [anyone, { host_id }],
  "devices/get": [inPool, { device_id }],
  "devices/resolve": [inPool, { reference: device_id.slice(0, 8) }],
  "devices/label": [adminOnly, { device_id, set: { checked: "yes" } }],
  "devices/quarantine": [ownerOnly, { device_id }],
  "devices/release": [adminOnly, { device_id }],
  "devices/replace": [adminOnly, { device_id: spareDevice, new_device_id: device_id }],
  "devices/retire": [adminOnly, { device_id: spareDevice }],
  "devices/restore": [adminOnly, { device_id: spareDevice }],
  "tasks/submit": [runInPool, { action: "flash", selector: "pool=lab" }],
  "tasks/list": [anyone, { selector: "pool=lab" }],
  "tasks/explain": [inPool, { action: "flash", device_id }],
  "tasks/actions": [inPool, { device_id }],
  "tasks/get": [inPool, { task_id }],
  "tasks/resolve": [inPool, { reference: task_id }],
  "tasks/cancel": [ownerOnly, { task_id: spareTask }],
  "tasks/cancel-matching": [[NO, OK, NO, OK, OK], { selector: "no=match" }],
  "tasks/keepalive": [ownerOnly, { task_id }],
  "tasks/logs": [ownerOnly, { task_id }],
  "files/keep": [[NO, OK, NO, OK, OK], { sha256: "0".repeat(64) }],
  "reservations/create": [runInPool, terms],
  "reservations/get": [inPool, { task_id: reservation }],
  "reservations/list": [anyone, {}],
  "reservations/extend": [holderOnly, { task_id: reservation, for_ms: 1000 }],
  "streams/locate": [holderOnly, { task_id: reservation }],
  "reservations/release": [ownerOnly, { task_id: (await admin.request("reservations/create", terms)).task_id }],
  "keys/create": [
    adminOnly,
    {
      get name() {
        return random();
      },
      role: "viewer",
    },
  ],
  "keys/list": [adminOnly, {}],
  "keys/resolve": [adminOnly, { reference: spareKey.key_id }],
  "keys/revoke": [adminOnly, { key_id: spareKey.key_id }],
  "keys/self": [anyone, {}],
  "ca/rotate": [adminOnly, {}],
  "ca/status": [adminOnly, {}],
  "ca/list": [adminOnly, { kind: "hosts" }],
  // The hosts here never take the new CA.
  "ca/retire": [[NO, NO, NO, NO, "conflict"], {}],
  "ca/report": [anyone, { fingerprint: "0".repeat(64) }],
  "audit/list": [adminOnly, {}],
  "fleet/stats": [anyone, {}],
  "devices/runs": [anyone, { device_ids: [device_id] }],
  "fleet/status": [anyone, {}],
  "fleet/inspect": [inPool, { reference: task_id }],
  "fleet/machines": [anyone, {}],
  "simulation/remove": [adminOnly, {}],
  "dashboard/link": [anyone, {}],
  // Last, since it ends a session.
  "dashboard/logout": [anyone, {}],
};

const keys = {
  viewer: await newKey(server, "viewer"),
  runner: await newKey(server, "runner"),
  "confined viewer": await newKey(server, "viewer", ["ci"]),
  "confined runner": await newKey(server, "runner", ["ci"]),
  admin: admin.profile,
};

async function overMqtt(t, opening) {
  const link = await opening;
  t.teardown(link.end);
  return link.ask;
}

/** Each resolves with the way to ask. */
const TRANSPORTS = {
  MQTT: (t, credential) => overMqtt(t, asKey(server, credential)),
  WebSocket: (t, credential) => overMqtt(t, asKey(overWebSocket(server), credential)),
  HTTP: (_t, credential) => (operation, fields) => post(server, credential, operation, fields),
};

const expecting = (outcome) =>
  Object.fromEntries(Object.entries(TABLE).map(([name, [row]]) => [name, outcome(row, name)]));

async function tryAll(ask, check = (_name, _reply) => {}) {
  const outcomes = {};
  for (const [name, [, fields]] of Object.entries(TABLE)) {
    const reply = await ask(name, fields);
    outcomes[name] = codeOf(reply);
    check(name, reply);
  }
  return outcomes;
}

test.after.always(() => server.dispose());

test.serial("the table has a row for every operation", (t) => {
  t.deepEqual(Object.keys(TABLE).sort(), Object.keys(operations.controller).sort());
});

for (const [transport, open] of Object.entries(TRANSPORTS)) {
  for (const [column, who] of COLUMNS.entries()) {
    const leaksNothing = (t) => (name, reply) => {
      const secrets = [...(who === "admin" ? [] : [PRIVATE]), ...(who.startsWith("confined") ? LAB_IDS : [])];
      const asked = JSON.stringify(TABLE[name][1]);
      const told = JSON.stringify(reply);
      // A refusal may repeat what was asked, and `devices/runs` answers for every id that it is given.
      const echoes = !reply.ok || name === "devices/runs";
      const leaked = secrets.filter((secret) => told.includes(secret) && !(echoes && asked.includes(secret)));
      t.deepEqual(leaked, [], name);
    };

    test.serial(`over ${transport}, the ${who}'s key gets what the table says`, async (t) => {
      t.deepEqual(
        await tryAll(await open(t, keys[who]), leaksNothing(t)),
        expecting((row) => row[column]),
      );
    });

    test.serial(`over ${transport}, the ${who}'s dashboard gets the same, but no further login`, async (t) => {
      const outcomes = await tryAll(await open(t, await newSession(server, keys[who])), leaksNothing(t));
      t.deepEqual(
        outcomes,
        expecting((row, name) => (name === "dashboard/link" ? NO : row[column])),
      );
    });
  }
}

test.serial("over HTTP, those without a key in force get nothing and change nothing", async (t) => {
  const revoked = await newKey(server, "admin");
  const session = await newSession(server, revoked);
  await admin.request("keys/revoke", revoked);
  const token = await newToken(server);
  const before = await dump(server);
  for (const [who, credential, code] of [
    ["nobody", undefined, "invalid_token"],
    ["a wrong secret", { ...admin.profile, secret: keys.viewer.secret }, "invalid_token"],
    ["a joining host", { key_id: token.token_id, secret: token.token }, "invalid_token"],
    ["a host", host, NO],
    ["a revoked key", revoked, "revoked"],
    ["its dashboard", session, "revoked"],
  ]) {
    t.deepEqual(
      await tryAll(TRANSPORTS.HTTP(t, credential)),
      expecting(() => code),
      who,
    );
  }
  t.is(await dump(server), before);
});

for (const [transport, target] of Object.entries({ MQTT: server, WebSocket: overWebSocket(server) })) {
  test.serial(`over ${transport}, a wrong or revoked credential, or a host's, is no controller's`, async (t) => {
    const revoked = await newKey(server, "admin");
    const session = await newSession(server, revoked);
    await admin.request("keys/revoke", revoked);
    const credentials = [
      { ...revoked, secret: "" },
      { ...revoked, secret: "wrong" },
      { key_id: host_id, secret: host.secret },
      revoked,
      session,
    ];
    t.deepEqual(await Promise.all(credentials.map((each) => connack(asKey(target, each)))), [4, 4, 4, 5, 5]);
  });

  test.serial(`over ${transport}, each scope has its own operations and no others`, async (t) => {
    const everyName = new Set(Object.values(operations).flatMap(Object.keys));
    const links = {
      join: await asJoiner(target),
      host: await asHost(target, await enrollHost(server)),
      controller: await asKey(target, admin.profile),
    };
    for (const [scope, link] of Object.entries(links)) {
      for (const name of [...everyName].filter((name) => !(name in operations[scope]))) {
        t.regex((await link.ask(name, TABLE[name]?.[1])).error.message, /There is no operation/, `${scope} ${name}`);
      }
    }
    const before = await server.db.collection("keys").countDocuments();
    for (const { client, closed } of [links.join, links.host]) {
      client.publish(`${links.controller.scope}keys/create`, JSON.stringify(TABLE["keys/create"][1]));
      await closed;
    }
    await links.controller.call("keys/list");
    t.is(await server.db.collection("keys").countDocuments(), before);
    await links.controller.end();
  });
}

test.serial("over HTTP, the operations of hosts do not exist", async (t) => {
  const names = Object.keys({ ...operations.join, ...operations.host }).filter((name) => !(name in TABLE));
  for (const name of names) {
    for (const credential of [admin.profile, host]) t.is((await post(server, credential, name)).status, 404, name);
  }
});
