import { createHash } from "node:crypto";
import { writeFileSync } from "node:fs";
import { join as joinPath } from "node:path";
import test from "ava";
import { tempDir, until } from "../../support/process.ts";
import {
  asController,
  asHost,
  asJoiner,
  board,
  codeOf,
  connack,
  deviceOf,
  enrollHost,
  hostOf,
  hostWithDevice,
  join,
  newIdentity,
  newToken,
  race,
  random,
  registerHost,
  tally,
  times,
  tokenOf,
} from "../../support/raw-client.ts";
import { ownServer, sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);
const stored = (host_id) => server.db.collection("hosts").findOne({ _id: host_id });
const hostsWith = (filter) => server.db.collection("hosts").countDocuments(filter);
const digestOf = (secret) => createHash("sha256").update(secret).digest("base64url");
const enroll = (token, identity = newIdentity()) => join(server, "enroll", { ...identity, token });
const idsIn = (replies) => new Set(replies.map((reply) => reply.result.host_id));

test("an unused token makes an active host, and only the secret's digest is stored", async (t) => {
  const made = await newToken(server);
  const identity = newIdentity();
  const { result } = await enroll(made.token, identity);
  t.regex(result.host_id, /^\w{1,64}$/);
  t.is(result.state, "active");
  const record = await stored(result.host_id);
  t.like(record, { instance_id: identity.instance_id, secret_digest: digestOf(identity.secret) });
  t.false(JSON.stringify(record).includes(identity.secret));
  t.like(await tokenOf(server, made), { state: "used", used_by: result.host_id });
});

test("an unknown token is refused, makes no host and spends no token", async (t) => {
  const made = await newToken(server);
  const identity = newIdentity();
  for (const token of [random(), made.token.slice(0, -1), made.token_id, digestOf(made.token)]) {
    t.is(codeOf(await enroll(token, identity)), "invalid_token");
  }
  t.is(await hostsWith({ instance_id: identity.instance_id }), 0);
  t.is((await tokenOf(server, made)).state, "unused");
});

test("a spent token is a conflict for another instance, and the first host stays as it was", async (t) => {
  const first = await enrollHost(server);
  const before = await stored(first.host_id);
  t.is(codeOf(await enroll(first.token)), "token_used");
  t.is(codeOf(await enroll(first.token, { instance_id: random(), secret: first.secret })), "token_used");
  t.deepEqual(await stored(first.host_id), before);
});

test("an identical enrollment gets the same host and changes nothing", async (t) => {
  const host = await enrollHost(server);
  const before = await stored(host.host_id);
  t.deepEqual((await enroll(host.token, host)).result, { host_id: host.host_id, state: "active" });
  t.deepEqual(await stored(host.host_id), before);
  t.is(await hostsWith({ instance_id: host.instance_id }), 1);
});

test("an enrolled instance cannot change its secret by joining again, by either route", async (t) => {
  const host = await enrollHost(server);
  const other = { instance_id: host.instance_id, secret: random(24) };
  const fresh = await newToken(server);
  t.is(codeOf(await enroll(host.token, other)), "credential_mismatch");
  t.is(codeOf(await enroll(fresh.token, other)), "credential_mismatch");
  t.is(codeOf(await join(server, "register", other)), "credential_mismatch");
  t.is(await connack(asHost(server, { ...host, secret: other.secret })), 4);
  t.is(await connack(asHost(server, host)), 0);
  t.is((await tokenOf(server, fresh)).state, "unused");
});

test("a host registers with no shared credential, and only the secret's digest is stored", async (t) => {
  const host = await registerHost(server);
  const record = await stored(host.host_id);
  t.is(record.secret_digest, digestOf(host.secret));
  t.false(JSON.stringify(record).includes(host.secret));
});

test("an identical registration gets the same host", async (t) => {
  const host = await registerHost(server);
  t.is((await join(server, "register", host)).result.host_id, host.host_id);
  t.is(await hostsWith({ instance_id: host.instance_id }), 1);
});

test("50 instances racing on one token make exactly one host", async (t) => {
  const { token } = await newToken(server);
  const requests = await times(50, () => ({ ...newIdentity(), token }));
  t.deepEqual(tally((await race(server, "enroll", requests)).map(codeOf)), { ok: 1, token_used: 49 });
  t.is(await hostsWith({ instance_id: { $in: requests.map(({ instance_id }) => instance_id) } }), 1);
});

for (const operation of ["enroll", "register"]) {
  test(`50 identical ${operation} requests at once get one id`, async (t) => {
    const request = { ...newIdentity(), token: (await newToken(server)).token };
    t.is(idsIn(await race(server, operation, Array(50).fill(request))).size, 1);
    t.is(await hostsWith({ instance_id: request.instance_id }), 1);
  });
}

test("one instance racing with 20 tokens spends one of them", async (t) => {
  const { items } = await server.admin.request("tokens/create-many", { count: 20 });
  const identity = newIdentity();
  t.is(
    idsIn(
      await race(
        server,
        "enroll",
        items.map(({ token }) => ({ ...identity, token })),
      ),
    ).size,
    1,
  );
  const tokens = await Promise.all(items.map((made) => tokenOf(server, made)));
  t.deepEqual(tally(tokens.map(({ state }) => state)), { used: 1, unused: 19 });
});

test("when cancelling races with enrolling, exactly one of them wins", async (t) => {
  const [joiner, operator] = [await asJoiner(server), await asController(server)];
  for (let round = 0; round < 20; round++) {
    const made = await newToken(server);
    const identity = newIdentity();
    const moves = [
      () => joiner.ask("enroll", { ...identity, token: made.token }),
      () => operator.ask("tokens/cancel", { token_id: made.token_id }),
    ];
    const codes = (await Promise.all((round % 2 ? moves : moves.reverse()).map((move) => move()))).map(codeOf).sort();
    const seen = [codes, (await tokenOf(server, made)).state, await hostsWith({ instance_id: identity.instance_id })];
    t.deepEqual(seen, seen[1] === "used" ? [["conflict", "ok"], "used", 1] : [["invalid_token", "ok"], "cancelled", 0]);
  }
  await Promise.all([joiner.end(), operator.end()]);
});

test("a token lasts a day by default, and is never shown again", async (t) => {
  const made = await newToken(server);
  const token = await tokenOf(server, made);
  t.is(Date.parse(token.expires_at) - Date.parse(token.created_at), 86_400_000);
  t.true(made.join.endsWith(`/${made.token}`));
  t.false(JSON.stringify(await server.admin.request("tokens/list", { limit: 1000 })).includes(made.token));
});

test.serial("an expired token admits nobody new, but an identical retry still succeeds", async (t) => {
  const host = await enrollHost(server, {}, { ttl_seconds: 3 });
  const unused = await newToken(server, { ttl_seconds: 3 });
  await until(async () => (await tokenOf(server, unused)).state === "expired");
  t.like((await enroll(unused.token)).error, { code: "invalid_token" });
  t.is((await enroll(host.token, host)).result.host_id, host.host_id);
});

test("a cancelled token admits nobody, and never shows up as a host", async (t) => {
  const made = await newToken(server);
  for (const _ of [1, 2]) t.is((await server.admin.request("tokens/cancel", made)).state, "cancelled");
  t.regex((await enroll(made.token)).error.message, /cancelled/);
  await t.throwsAsync(hostOf(server, { host_id: made.token_id }), { code: "not_found" });
  t.deepEqual((await server.admin.request("hosts/list", { host_id: made.token_id })).items, []);
  t.is(await connack(asHost(server, { host_id: made.token_id, secret: made.token })), 4);
});

test("importing a token again does not revive it or change its terms", async (t) => {
  const tokens = [{ token: random(), labels: { site: "oslo" } }];
  t.deepEqual(await server.admin.request("tokens/import", { tokens }), { added: 1, known: 0 });
  const again = { tokens: [{ ...tokens[0], labels: { site: "rome" } }] };
  t.deepEqual(await server.admin.request("tokens/import", again), { added: 0, known: 1 });
  t.deepEqual((await hostOf(server, (await enroll(tokens[0].token)).result)).labels, { site: "oslo" });
  await server.admin.request("tokens/import", again);
  t.is(codeOf(await enroll(tokens[0].token)), "token_used");
});

test("tokens from the server's file work once, across restarts", async (t) => {
  const [first, second] = [random(), random()];
  const file = joinPath(tempDir(), "tokens.txt");
  writeFileSync(file, `# first batch\n${first} pool=ci\n${second}\n`);
  const own = await ownServer(t, server, "--tokens-file", file, "--tokens-ttl", "2h");
  const host = await enrollHost(own, { token: first });
  await own.stop("SIGKILL");
  await own.start();
  t.deepEqual((await hostOf(own, host)).labels, { pool: "ci" });
  t.is(codeOf(await join(own, "enroll", { ...newIdentity(), token: first })), "token_used");
  t.is(codeOf(await join(own, "enroll", { ...newIdentity(), token: second })), "ok");
  const { items } = await own.admin.request("tokens/list", {});
  t.deepEqual(
    items
      .filter(({ created_by }) => created_by === "server")
      .map(({ created_at, expires_at }) => Date.parse(expires_at) - Date.parse(created_at)),
    [7_200_000, 7_200_000],
  );
});

test("a pending host becomes active with a token, and an active one leaves a token unspent", async (t) => {
  const host = await registerHost(server);
  const [first, second] = [await newToken(server, { labels: { pool: "ci" } }), await newToken(server)];
  t.deepEqual((await enroll(first.token, host)).result, { host_id: host.host_id, state: "active" });
  t.is(codeOf(await enroll(second.token, host)), "ok");
  t.deepEqual((await hostOf(server, host)).labels, { pool: "ci" });
  t.deepEqual([(await tokenOf(server, first)).state, (await tokenOf(server, second)).state], ["used", "unused"]);
});

test("a recovery token hands over the host's id and device ids, and ends the old secret", async (t) => {
  const old = await hostWithDevice(server, { name: "bench" });
  const replacement = await enrollHost(server, {}, { recovers: old.host_id });
  t.is(replacement.host_id, old.host_id);
  await old.link.closed;
  await until(async () => !(await deviceOf(server, old.device_id)).online);
  t.is(await connack(asHost(server, old)), 4);
  t.is(codeOf(await enroll(old.token, old)), "token_used");
  t.is((await enroll(replacement.token, replacement)).result.host_id, old.host_id);
  const link = await asHost(server, replacement);
  t.is((await link.call("devices/enroll", board("usb-1"))).device_id, old.device_id);
  t.is((await hostOf(server, replacement)).name, "bench");
  await link.end();
});

test("50 instances racing on one recovery token leave one working secret", async (t) => {
  const { host_id } = await enrollHost(server);
  const { token } = await newToken(server, { recovers: host_id });
  const requests = await times(50, () => ({ ...newIdentity(), token }));
  const replies = await race(server, "enroll", requests);
  t.deepEqual(tally(replies.map(codeOf)), { ok: 1, token_used: 49 });
  const winner = requests[replies.findIndex(({ ok }) => ok)];
  t.is((await stored(host_id)).secret_digest, digestOf(winner.secret));
});

test("a recovery token neither revives a revoked host nor merges two hosts", async (t) => {
  const [lost, other] = [await enrollHost(server), await enrollHost(server)];
  const { token } = await newToken(server, { recovers: lost.host_id });
  t.is(codeOf(await enroll(token, other)), "conflict");
  await server.admin.request("hosts/revoke", lost);
  t.is(codeOf(await enroll(token)), "revoked");
  await t.throwsAsync(newToken(server, { recovers: lost.host_id }), { code: "revoked" });
});
