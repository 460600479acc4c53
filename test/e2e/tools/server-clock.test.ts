import test from "ava";
import { FAKE_TIME } from "../../support/faketime.ts";
import { labOn } from "../../support/raw-host.ts";
import { startReplicaSet } from "../../support/replica-set.ts";
import { startServer } from "../../support/server.ts";

const TEN_MINUTES = 600_000;

test("a server whose clock is an hour ahead cuts short no deadline that another has set", async (t) => {
  const mongo = await startReplicaSet();
  const healthy = await startServer({ mongoUri: mongo.uri });
  const ahead = await startServer({ sibling: healthy, env: { ...FAKE_TIME, FAKETIME: "+1h" } });
  t.teardown(() => Promise.all([healthy.dispose(), ahead.stop().then(ahead.dispose)]).then(mongo.stop));
  const lab = labOn(t, healthy);
  const host = await lab.host({ device: { actions: [lab.action, "reserve"] }, count: 2 });
  const running = await lab.submit({ timeout_ms: TEN_MINUTES });
  await host.start();
  const held = await healthy.admin.request("reservations/create", { device_id: host.ids[1], for_ms: TEN_MINUTES });
  await host.start(host.ids[1]);
  const queued = await lab.submit({ start_within_ms: TEN_MINUTES });

  // By the time a later, short deadline has passed, the others would have fired too.
  await lab.reaches(await lab.submit({ client_lease_ms: 3000 }), "cancelled");
  t.like(await lab.get(queued), { state: "queued" });
  t.like(await lab.get(running), { state: "running", stopping: false });
  t.like(await lab.get(held), { state: "running", stopping: false });
});
