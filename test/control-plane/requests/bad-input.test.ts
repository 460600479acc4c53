import test from "ava";
import { limits } from "../../../schemas/limits.ts";
import { operations } from "../../../schemas/operations/index.ts";
import {
  asController,
  asHost,
  asJoiner,
  board,
  codeOf,
  connack,
  dump,
  enrollHost,
  hostWithDevice,
  join,
  newIdentity,
  newToken,
  random,
  ready,
  watching,
} from "../../support/raw-client.ts";
import { sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test, { args: ["--heartbeat-seconds", "600"], env: { MUSTER_LOG_LEVEL: "debug" } });
let host;
let links;
let token;
test.before(async () => {
  host = await hostWithDevice(server);
  links = { join: await asJoiner(server), host: host.link, controller: await asController(server) };
  ({ token } = await newToken(server));
});
const nested = (depth) => `${'{"a":'.repeat(depth)}1${"}".repeat(depth)}`;

/** Runs the body, and checks that it changed nothing and that the server saw no failure of its own. */
const harmless = test.macro(async (t, body) => {
  const before = await dump(server);
  await body(t);
  t.is(await dump(server), before);
  t.notRegex(server.process.output(), /unexpectedly/);
});

test.serial("a payload that is not one JSON object gets a named error", harmless, async (t) => {
  const payloads = [
    "",
    "{",
    "null",
    "[]",
    '"text"',
    "1",
    "{}{}",
    Buffer.from('{"a":"\xff"}', "latin1"),
    "[".repeat(60_000),
  ];
  for (const [scope, link] of Object.entries(links)) {
    const [operation] = Object.keys(operations[scope]);
    for (const payload of [...payloads, '{"request_id":{}}', `{"request_id":"${"x".repeat(129)}"}`]) {
      t.like(await link.send(operation, payload), { request_id: null, ok: false, error: { code: "invalid_request" } });
    }
  }
});

test.serial("an unknown operation gets a named error", harmless, async (t) => {
  for (const link of Object.values(links)) {
    for (const operation of ["", "nope", "reply", "event", "__proto__", "constructor", "../x"]) {
      t.is(codeOf(await link.ask(operation)), "invalid_request", operation);
    }
  }
});

test.serial("a query operator in any field of any operation is refused", harmless, async (t) => {
  for (const [scope, link] of Object.entries(links)) {
    for (const [operation, { request }] of Object.entries(operations[scope])) {
      // A task's output may be any JSON at all.
      for (const field of Object.keys(request.shape).filter((name) => name !== "output")) {
        const valid = { ...newIdentity(), token, ...board("new"), host_id: host.host_id, device_id: host.device_id };
        const { error } = await link.ask(operation, { ...valid, [field]: { $ne: null } });
        t.is(error?.code, "invalid_request", `${operation} ${field}`);
        t.false(request.shape[field].safeParse({ $ne: null }).success, `${operation} ${field}`);
      }
    }
  }
});

test.serial("fields of the wrong type, size or alphabet spend no token", harmless, async (t) => {
  const tooManyLabels = Object.fromEntries(Array.from({ length: limits.labels + 1 }, (_, n) => [`k${n}`, ""]));
  const faults = {
    instance_id: [undefined, null, 12345678, "short", "x".repeat(129), "12345678\ud800", [random()]],
    secret: [undefined, "x".repeat(31), "x".repeat(129), true],
    token: [undefined, null, "", "x".repeat(257)],
    name: ["", "a\u001b[2J", "a\nb", "x".repeat(129)],
    labels: [
      [],
      "a=b",
      { a: 1 },
      { "": "a" },
      { "a=b": "c" },
      { $where: "1" },
      { a: "\0" },
      tooManyLabels,
      JSON.parse('{"__proto__":"a"}'),
    ],
  };
  for (const [field, values] of Object.entries(faults)) {
    for (const value of values) {
      const { error } = await links.join.ask("enroll", { ...newIdentity(), token, [field]: value });
      t.is(error?.code, "invalid_request", `${field}: ${JSON.stringify(value)}`);
      t.true(error.message.startsWith(field));
    }
  }
});

test.serial("driver metadata is bounded, and holds no operator or prototype", harmless, async (t) => {
  const large = JSON.stringify({ a: "x".repeat(limits.metadataBytes) });
  const wide = `{"a":[${"0,".repeat(400_000)}0]}`;
  for (const metadata of [
    '{"a":[{"$gt":1}]}',
    '{"a":{"__proto__":{}}}',
    "[]",
    "null",
    large,
    wide,
    nested(17),
    nested(100_000),
  ]) {
    const payload = `{"request_id":"m","local_ref":"new","driver":{"type":"serial","metadata":${metadata}}}`;
    const { error } = await links.host.send("devices/enroll", payload, "m");
    t.regex(`${error?.code} ${error?.message}`, /^invalid_request driver\.metadata/, metadata.slice(0, 30));
  }
});

test.serial("an overlong list is refused for its length, before its items are looked at", harmless, async (t) => {
  const zeros = Array(400_000).fill(0);
  t.regex((await links.host.ask("heartbeat", { devices: zeros })).error.message, /^devices: Too big/);
  t.regex((await links.host.ask("devices/enroll", board("a", { actions: zeros }))).error.message, /^actions: Too big/);
  t.is(codeOf(await links.host.ask("devices/enroll", board("a", { name: "😀".repeat(250_000) }))), "invalid_request");
});

test.serial("a long list of faulty items is refused at the first", harmless, async (t) => {
  const { error } = await links.host.ask("heartbeat", { devices: Array(limits.devicesPerHost).fill({}) });
  t.regex(error.message, /^devices\.0\.device_id: [^;]*$/);
});

test.serial("a top-level __proto__ supplies no field, and unknown fields are ignored", harmless, async (t) => {
  const payload = `{"request_id":"p","__proto__":${JSON.stringify(newIdentity())}}`;
  t.is(codeOf(await links.join.send("register", payload, "p")), "invalid_request");
  const { result } = await links.host.ask("heartbeat", { ...ready(host.device_id), state: "revoked", $set: { a: 1 } });
  t.is(result.state, "active");
});

test.serial("a request without an id is answered only if it fails", harmless, async (t) => {
  links.host.client.publish(`${links.host.scope}heartbeat`, JSON.stringify(ready(host.device_id)));
  t.is(codeOf(await links.host.send("heartbeat", "{}")), "invalid_request");
  t.deepEqual(links.host.messages, []);
});

test.serial("odd text in a selector or a reference is only text", harmless, async (t) => {
  for (const selector of ["a=\0", "a=\ud800", 'a="$ne"', "a.b", "a=.*"]) {
    t.deepEqual((await links.controller.call("hosts/list", { selector })).items, []);
  }
  t.is(codeOf(await links.controller.ask("hosts/list", { selector: "a in (" })), "invalid_request");
  for (const kind of ["hosts", "devices", "tokens"]) {
    for (const reference of [".*", "$ne", "^", "a/b"]) {
      t.is(codeOf(await links.controller.ask(`${kind}/resolve`, { reference })), "not_found");
    }
  }
});

test.serial("no secret or token reaches MongoDB, the log, a fleet message or an error", async (t) => {
  const watcher = await watching(server, "hosts/+", "devices/+");
  const first = await hostWithDevice(server);
  const [rotated, imported, guess] = [random(24), random(), random(24)];
  await first.link.call("rotate", { secret: rotated });
  await server.admin.request("tokens/import", { tokens: [{ token: imported }] });
  const replacement = await enrollHost(server, {}, { recovers: first.host_id });
  const errors = [
    await join(server, "enroll", { ...newIdentity(), token: first.token }),
    await join(server, "enroll", { ...replacement, secret: guess, token: imported }),
    await join(server, "enroll", { ...newIdentity(), token: guess }),
    await join(server, "register", { instance_id: random(), secret: guess.repeat(9) }),
    await links.join.send("enroll", `{"token":"${guess}" oops`),
    await connack(asHost(server, { host_id: guess, secret: guess })),
  ];
  await watcher.call("server/info");
  const everything = [await dump(server), server.process.output(), JSON.stringify([watcher.messages, errors])];
  t.true(everything.every((text) => text.includes(first.host_id)));
  for (const secret of [
    first.secret,
    first.token,
    replacement.secret,
    replacement.token,
    rotated,
    imported,
    guess,
    server.admin.profile.secret,
  ]) {
    t.false(everything.join().includes(secret));
  }
  t.notRegex(JSON.stringify(watcher.messages), /secret_digest|instance_id/);
});
