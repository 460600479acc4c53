import { setTimeout as sleep } from "node:timers/promises";
import test from "ava";
import { until } from "../../support/process.ts";
import { asHost, codeOf, hostOf, random } from "../../support/raw-client.ts";
import { labOn } from "../../support/raw-host.ts";
import { startReplicaSet } from "../../support/replica-set.ts";
import { startServer } from "../../support/server.ts";
import { relayedSiblingOf, siblingOf, untilAllListed } from "./support.ts";

const LEASE_MS = 3000;
/** A server that lags postpones deadlines, so on a loaded machine they can take until the cap. */
const DEADLINE_TIMEOUT_MS = 240_000;
const mongo = await startReplicaSet();
test.after.always(() => mongo.stop());

/** A server with a database of its own, so that no test sees another's absences. */
async function firstServer(t) {
  const server = await startServer({ mongoUri: `${mongo.uri}_${random(4)}` });
  t.teardown(() => server.dispose());
  return server;
}

/** A running task whose host and client say nothing more. The client's lease is the first to be due. */
async function silentHolders(lab) {
  const host = await lab.host();
  const running = await lab.submit({ lease_ms: 2 * LEASE_MS });
  const queued = await lab.submit({ client_lease_ms: LEASE_MS, selector: "no=match" });
  await host.start();
  return { running, queued };
}

test("a server that cannot read its change stream postpones clients' leases once, and no other server's hosts'", async (t) => {
  const healthy = await firstServer(t);
  const { relay, server: faulty } = await relayedSiblingOf(t, healthy);
  await untilAllListed(healthy, faulty);
  const lab = labOn(t, healthy);
  const stranded = await labOn(t, faulty).host();
  const evictions = healthy.db.collection("servers").watch([{ $match: { operationType: "delete" } }]);
  t.teardown(() => evictions.close());
  await evictions.tryNext();

  relay.blockChangeStreams();
  await until(() => healthy.db.collection("servers").findOne({ urls: faulty.url, serving: false }));
  const { running, queued } = await silentHolders(lab);
  await lab.reaches(running, "lost", DEADLINE_TIMEOUT_MS);
  t.like(await lab.get(queued), { state: "queued" });
  t.like(await lab.reaches(queued, "cancelled", DEADLINE_TIMEOUT_MS), { cause: "client_gone" });
  t.false((await hostOf(healthy, stranded)).online);
  t.false((await healthy.admin.request("server/info", {})).urls.includes(faulty.url));
  t.is(await evictions.tryNext(), null);

  relay.resume();
  await untilAllListed(healthy, faulty);
});

test("a server that crash-loops postpones no other server's hosts' leases, and clients' only up to a cap", async (t) => {
  t.timeout(240_000);
  const healthy = await firstServer(t);
  const faulty = await siblingOf(t, healthy);
  await untilAllListed(healthy, faulty);
  const lab = labOn(t, healthy);
  const { running, queued } = await silentHolders(lab);

  let crashes = 0;
  for (; (await lab.get(queued)).state === "queued" && crashes < 25; crashes++) {
    await faulty.stop("SIGKILL");
    await faulty.start();
    await sleep(4000);
  }
  const [lost, cancelled] = [await lab.get(running), await lab.get(queued)];
  t.deepEqual([lost.state, cancelled.cause], ["lost", "client_gone"]);
  t.true(lost.ended_at < cancelled.ended_at, "Only the client can have been on the server that crashed.");
});

for (const [fault, inflict] of Object.entries({
  "is killed": ({ server }) => server.stop("SIGKILL"),
  freezes: ({ server }) => server.process.child.kill("SIGSTOP"),
  "cannot read its change stream": ({ relay }) => relay.blockChangeStreams(),
})) {
  test(`a host whose server ${fault} has time to move and to renew its lease`, async (t) => {
    const healthy = await firstServer(t);
    const faulty = await relayedSiblingOf(t, healthy);
    await untilAllListed(healthy, faulty.server);
    const lab = labOn(t, faulty.server);
    const [late, early, gone] = [await lab.host(), await lab.host(), await lab.host()];
    const leases = [];
    for (const host of [late, early, gone]) {
      await lab.submit({ lease_ms: 2 * LEASE_MS });
      leases.push(await host.start());
    }
    // The other server now hears of each renewal by itself, and so has no reason of its own to wait.
    await Promise.all([late, early, gone].map((host, index) => host.link.call("renew", leases[index])));

    await inflict(faulty);
    await early.link.end();
    const moved = await until(() => asHost(healthy, early).catch(() => undefined));
    await until(async () => !(await hostOf(healthy, late)).online);
    t.is(codeOf(await moved.ask("renew", leases[1])), "ok");
    t.is(codeOf(await (await asHost(healthy, late)).ask("renew", leases[0])), "ok");
    await labOn(t, healthy).reaches(leases[2], "lost", DEADLINE_TIMEOUT_MS);
  });
}
