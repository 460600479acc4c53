import test from "ava";
import { startMongo } from "../../support/mongo.ts";
import { startMongoRelay } from "../../support/mongo-relay.ts";
import { until } from "../../support/process.ts";
import {
  asController,
  asHost,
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
  ready,
  times,
} from "../../support/raw-client.ts";
import { startServer } from "../../support/server.ts";

const mongo = await startMongo();
test.after.always(() => mongo.stop());

for (const outage of ["stop", "freeze"]) {
  test(`when MongoDB ${outage}s, callers are told so, and everything recovers once it is back`, async (t) => {
    const relay = await startMongoRelay(`${mongo.uri}_${outage}`);
    const server = await startServer({ mongoUri: relay.uri, args: ["--heartbeat-seconds", "600"] });
    t.teardown(() => server.dispose().finally(relay.close));
    const [steady, leaver] = await times(2, () => hostWithDevice(server));
    const [away, operator] = [await enrollHost(server), await asController(server)];
    const applicant = { ...newIdentity(), token: (await newToken(server)).token };
    const readiness = async () => (await fetch(`http://127.0.0.1:${server.httpPort}/readyz`)).status;

    relay[outage]();
    await leaver.link.end();
    const outcomes = await Promise.all([
      connack(asHost(server, away)),
      connack(asController(server)),
      join(server, "enroll", applicant).then(codeOf),
      steady.link.ask("devices/enroll", board("usb-2")).then(codeOf),
      steady.link.ask("heartbeat", ready(steady.device_id)).then(codeOf),
      operator.ask("hosts/list").then(codeOf),
      server.cli("hosts", "list").then(({ code }) => code),
      readiness(),
    ]);
    t.deepEqual(outcomes, [3, 3, "unavailable", "unavailable", "ok", "unavailable", 3, 503]);

    relay.resume();
    await until(async () => (await readiness()) === 200 && (await operator.ask("hosts/list")).ok);
    await until(async () => (await join(server, "enroll", applicant)).ok);
    await until(async () => (await steady.link.ask("devices/enroll", board("usb-2"))).ok);
    t.is(await connack(asHost(server, away)), 0);
    await until(
      async () => !(await hostOf(server, leaver)).online && !(await deviceOf(server, leaver.device_id)).online,
    );
    t.true((await hostOf(server, steady)).online);
    t.is((await operator.call("hosts/list")).items.length, 4);
    t.is((await steady.link.call("devices/list")).items.length, 2);
  });
}
