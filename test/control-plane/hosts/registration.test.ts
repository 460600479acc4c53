import test from "ava";
import pLimit from "p-limit";
import { limits } from "../../../schemas/limits.ts";
import { until } from "../../support/process.ts";
import {
  asHost,
  asJoiner,
  board,
  codeOf,
  deviceOf,
  enrollHost,
  hostOf,
  join,
  newIdentity,
  race,
  random,
  ready,
  registerHost,
  tally,
  times,
} from "../../support/raw-client.ts";
import { ownServer, sharedServer } from "../../support/shared-server.ts";

const server = await sharedServer(test);

test.serial(
  "by default a registered host may heartbeat and enroll devices, but is pending until approved",
  async (t) => {
    const host = await registerHost(server, { hostname: "pi-7", hardware_serial: "10000000abcd" });
    const link = await asHost(server, host);
    const { device_id } = await link.call("devices/enroll", board("usb-1"));
    t.is((await link.call("heartbeat", ready(device_id))).state, "pending");
    t.true((await deviceOf(server, device_id)).online);
    const shown = { state: "pending", hostname: "pi-7", hardware_serial: "10000000abcd", address: "127.0.0.1" };
    t.like(await hostOf(server, host), shown);
    await server.admin.request("hosts/approve", host);
    t.is((await link.call("heartbeat", ready(device_id))).state, "active");
    await link.end();
  },
);

test.serial("a pending host cannot be picked by a name that it chose, nor take a real host's", async (t) => {
  const impostor = await registerHost(server, { name: "gateway" });
  const resolve = () => server.admin.request("hosts/resolve", { reference: "gateway" });
  await t.throwsAsync(resolve(), { code: "not_found", message: /pending host calls itself/ });
  const real = await enrollHost(server, { name: "gateway" });
  t.is((await resolve()).host_id, real.host_id);
  await server.admin.request("hosts/revoke", impostor);
  t.is((await resolve()).host_id, real.host_id);
});

test.serial("a pending host's devices are capped until it is approved", async (t) => {
  const host = await registerHost(server);
  const link = await asHost(server, host);
  const replies = await times(limits.devicesPerPendingHost + 5, (n) => link.ask("devices/enroll", board(`usb-${n}`)));
  t.deepEqual(tally(replies.map(codeOf)), { ok: limits.devicesPerPendingHost, rate_limited: 5 });
  t.is(codeOf(await link.ask("devices/enroll", board("usb-0"))), "ok");
  await server.admin.request("hosts/approve", host);
  t.is(codeOf(await link.ask("devices/enroll", board("one more"))), "ok");
  await link.end();
});

test.serial("open registration admits a host at once; closed admits only tokens and known hosts", async (t) => {
  const own = await ownServer(t, server, "--registration", "open");
  const host = await registerHost(own);
  t.is(host.state, "active");
  await own.stop();
  await own.start(["--registration", "closed"]);
  t.is(codeOf(await join(own, "register", newIdentity())), "registration_closed");
  t.is((await join(own, "register", host)).result.host_id, host.host_id);
  t.is((await enrollHost(own)).state, "active");
});

test.serial("1,000 hosts behind one address join at once", async (t) => {
  const { items } = await server.admin.request("tokens/create-many", { count: 500 });
  // On a busy machine, a thousand handshakes that share the CPU would each pass the server's time limit.
  const handshakes = pLimit(50);
  const joiners = await times(1000, () => handshakes(() => asJoiner(server)));
  const replies = await Promise.all(
    joiners.map((joiner, n) =>
      joiner.ask(items[n] ? "enroll" : "register", { ...newIdentity(), token: items[n]?.token }).finally(joiner.end),
    ),
  );
  t.deepEqual(tally(replies.map((reply) => reply.result?.state ?? codeOf(reply))), { active: 500, pending: 500 });
  t.is(new Set(replies.map(({ result }) => result.host_id)).size, 1000);
});

test.serial("failed joins are rate-limited, yet a neighbour with a token gets in", async (t) => {
  const guesser = await asJoiner(server);
  const guess = () => guesser.ask("enroll", { ...newIdentity(), token: random() });
  const replies = await times(limits.failedJoinBurst * 3, guess);
  const counts = tally(replies.map(codeOf));
  t.deepEqual(Object.keys(counts), ["invalid_token", "rate_limited"]);
  t.true(counts.invalid_token >= limits.failedJoinBurst);
  t.true(replies.find((reply) => codeOf(reply) === "rate_limited").error.retry_after_ms > 0);
  t.is((await enrollHost(server)).state, "active");
  await until(async () => codeOf(await guess()) === "invalid_token");
  await guesser.end();
});

test.serial("a flood of registrations stops at the cap, and never keeps out a host with a token", async (t) => {
  const early = await registerHost(server);
  const flooders = await times(50, () => asJoiner(server));
  const flood = Promise.all(flooders.map((each) => times(50, () => each.ask("register", newIdentity()))));
  t.is((await enrollHost(server)).state, "active");
  t.deepEqual(Object.keys(tally((await flood).flat().map(codeOf))).sort(), ["ok", "rate_limited"]);
  await Promise.all(flooders.map((each) => each.end()));
  t.is(await server.db.collection("hosts").countDocuments({ "state.admission": "pending" }), limits.pendingHosts);

  t.is((await enrollHost(server)).state, "active");
  t.is((await join(server, "register", early)).result.host_id, early.host_id);
  t.regex((await join(server, "register", newIdentity())).error.message, /waiting for approval/);
  await server.admin.request("hosts/revoke", early);
  const last = await race(server, "register", await times(10, newIdentity));
  t.deepEqual(tally(last.map(codeOf)), { ok: 1, rate_limited: 9 });
});
