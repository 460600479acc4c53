import { setTimeout as sleep } from "node:timers/promises";
import test from "ava";
import { startMongoRelay } from "../../support/mongo-relay.ts";
import { until } from "../../support/process.ts";
import { codeOf } from "../../support/raw-client.ts";
import { labOn, logOf, part } from "../../support/raw-host.ts";
import { anotherDatabase, startServer } from "../../support/server.ts";
import { ownServer, sharedServer } from "../../support/shared-server.ts";

const LEASE_MS = 3000;
const shared = await sharedServer(test);

/**
 * Interrupts the server for longer than a lease. One host comes back only after another lease's time, and must still
 * hold its own. The other never does, and must lose it in the end.
 */
async function outlasts(t, server, interrupt) {
  const lab = labOn(t, server);
  const [back, gone] = [await lab.host(), await lab.host()];
  const [kept, abandoned] = [await lab.submit({ lease_ms: LEASE_MS }), await lab.submit({ lease_ms: LEASE_MS })];
  const queued = await lab.submit({ idempotency_key: "once", client_lease_ms: LEASE_MS });
  const lease = await back.start();
  await gone.start();
  await back.link.call("log", { ...lease, offset: 0, parts: [part("before ")] });

  await interrupt({ host: back, lease });
  await back.link.end();
  await sleep(LEASE_MS + 500);
  await until(() =>
    back.connect().then(
      () => true,
      () => false,
    ),
  );
  t.is(codeOf(await back.link.ask("renew", lease)), "ok");
  t.is(codeOf(await back.link.ask("claim", { device_id: back.ids[0] })), "conflict");
  t.like(await back.link.call("log", { ...lease, offset: 0, parts: [] }), { offset: 7 });
  await back.link.call("log", { ...lease, offset: 0, parts: [part("before after")] });
  t.like(await back.finish(lease), { result: { state: "succeeded" } });
  t.is(await logOf(server, kept), "before after");
  t.is((await lab.submit({ idempotency_key: "once", client_lease_ms: LEASE_MS })).task_id, queued.task_id);
  t.is(await back.work(), queued.task_id);
  await lab.reaches(abandoned, "lost");
}

test("a server that is killed expires no lease, and forgets no task", async (t) => {
  const server = await ownServer(t, shared);
  await outlasts(t, server, async () => {
    await server.stop("SIGKILL");
    await sleep(LEASE_MS);
    await server.start();
  });
});

test("a frozen server expires no lease", async (t) => {
  const server = await ownServer(t, shared);
  await outlasts(t, server, async () => {
    server.process.child.kill("SIGSTOP");
    await sleep(LEASE_MS + 500);
    server.process.child.kill("SIGCONT");
  });
});

for (const outage of ["stop", "freeze"]) {
  test(`a database outage (${outage}) expires no lease`, async (t) => {
    const relay = await startMongoRelay(anotherDatabase(shared));
    const server = await startServer({ mongoUri: relay.uri });
    t.teardown(() => server.dispose().finally(relay.close));
    await outlasts(t, server, async ({ host, lease }) => {
      relay[outage]();
      t.is(codeOf(await host.link.ask("renew", lease)), "unavailable");
      await sleep(LEASE_MS);
      relay.resume();
    });
  });
}

test("a database that answers but takes no writes expires no lease", async (t) => {
  const server = await startServer();
  t.teardown(() => server.dispose());
  const lab = labOn(t, server);
  const host = await lab.host();
  await lab.submit({ lease_ms: LEASE_MS });
  const lease = await host.start();
  await server.db.admin().command({ fsync: 1, lock: true });
  // This write fills the batch, so the renewal behind it fails without ever reaching the database.
  const blocked = lab.submit().catch(() => {});
  await sleep(200);
  t.is(codeOf(await host.link.ask("renew", lease)), "unavailable");
  await server.db.admin().command({ fsyncUnlock: 1 });
  await blocked;
  await sleep(LEASE_MS + 500);
  t.is(codeOf(await host.link.ask("renew", lease)), "ok");
});

test("a single server that crash-loops ends a silent host's lease in the end, and keeps that of one that returns", async (t) => {
  t.timeout(300_000);
  const server = await ownServer(t, shared);
  const lab = labOn(t, server);
  const [back, gone] = [await lab.host(), await lab.host()];
  await lab.submit({ lease_ms: 30_000 });
  const abandoned = await lab.submit({ lease_ms: LEASE_MS });
  const lease = await back.start();
  await gone.start();

  // Each run is too short to see out the time that a restart adds to a lease.
  for (let crashes = 0; (await lab.get(abandoned)).state === "running" && crashes < 9; crashes++) {
    await server.stop("SIGKILL");
    await server.start();
    await back.connect();
    t.is(codeOf(await back.link.ask("renew", lease)), "ok");
    await sleep(12_000);
  }
  t.like(await lab.get(abandoned), { state: "lost" });
});
