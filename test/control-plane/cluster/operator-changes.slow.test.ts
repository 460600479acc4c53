import test from "ava";
import { startMongoRelay } from "../../support/mongo-relay.ts";
import { codeOf } from "../../support/raw-client.ts";
import { labOn, leaseOf } from "../../support/raw-host.ts";
import { startReplicaSet } from "../../support/replica-set.ts";
import { startServer } from "../../support/server.ts";

const mongo = await startReplicaSet();
const relay = await startMongoRelay(mongo.uri);
const one = await startServer({ mongoUri: mongo.uri });
const server = await startServer({ sibling: one, mongoUri: `${relay.uri}?directConnection=true` });
test.after.always(async () => {
  await Promise.all([one.dispose(), server.dispose()]);
  relay.close();
  await mongo.stop();
});

for (const [collection, operation, fields] of [
  ["hosts", "hosts/drain"],
  ["devices", "devices/quarantine"],
  ["devices", "devices/retire"],
  ["devices", "devices/label", { set: { pool: "elsewhere" } }],
]) {
  const change = (host) => one.admin.request(operation, { host_id: host.host_id, device_id: host.ids[0], ...fields });

  test.serial(`an offer that is open when ${operation} is answered does not start`, async (t) => {
    const lab = labOn(t, server);
    const host = await lab.host();
    const task = await lab.submit();
    const lease = leaseOf(await host.claim());
    await change(host);
    t.not((await one.admin.request("tasks/get", { task_id: task.task_id })).state, "offered");
    t.is(codeOf(await host.link.ask("renew", lease)), "lease_lost");
  });

  test.serial(`a queued task does not start after ${operation}, on a server that has yet to read it`, async (t) => {
    const lab = labOn(t, server);
    const host = await lab.host();
    const task = await lab.submit();
    let release: () => void;
    const released = new Promise<void>((resolve) => (release = resolve));
    relay.delayReads((name) => name === collection && released);
    await change(host);
    const renewal = host.link.ask("renew", leaseOf(await host.claim()));
    // A write takes long enough for a renewal that reads nothing to be stored.
    await server.admin.request("tokens/create", {});
    release();
    t.is(codeOf(await renewal), "lease_lost");
    t.deepEqual((await lab.get(task)).attempts, []);
  });
}
