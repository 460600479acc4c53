import test from "ava";
import { rawStream, watched } from "../../support/consoles.ts";
import { until } from "../../support/process.ts";
import { newLab } from "../../support/real-host.ts";
import { startReplicaSet } from "../../support/replica-set.ts";
import { startServer } from "../../support/server.ts";

const mongo = await startReplicaSet();
const first = await startServer({ mongoUri: mongo.uri });
const servers = [first, await startServer({ sibling: first })];
test.after.always(() => Promise.all(servers.map((server) => server.dispose())).then(mongo.stop));

test("a reservation works through a server that does not have its host, for a client and for a browser", async (t) => {
  const lab = await newLab(t, first);
  const { server_id } = await first.db.collection("hosts").findOne({ _id: lab.hostId });
  const { http_port } = await first.db.collection("servers").findOne({ _id: server_id });
  const [near, far] = first.httpPort === http_port ? servers : servers.toReversed();
  const board = await far.admin.reserve({ device_id: lab.deviceId });
  const { places } = await far.admin.request("streams/locate", { task_id: board.id });
  t.deepEqual(places.at(-1), { host: null, http_port: far.httpPort });
  t.is(places[0].http_port, near.httpPort);
  const direct = await watched(board);
  t.is((await board.run({ action: "power-cycle" })).state, "succeeded");

  const { key_id, secret } = far.admin.profile;
  const open = { type: "console", viewer: "browser", offset: 0 };
  const browser = await rawStream(far, { key_id, secret, task_id: board.id, open });
  await until(() => browser.messages.length > 0);
  browser.socket.send(Buffer.from("from afar"));
  await direct.serial.expect("from afar");
  await until(() => String(Buffer.concat(browser.messages.filter(Buffer.isBuffer))) === direct.text());

  await far.admin.request("reservations/release", { task_id: board.id });
  t.like(await browser.closed, { type: "end", code: "lease_lost" });
  t.is((await direct.closed).code, "lease_lost");
  t.is((await lab.ended({ task_id: board.id })).state, "succeeded");
});
