import { setTimeout as sleep } from "node:timers/promises";
import test from "ava";
import { firstAnswer } from "../../../client/transport/first-answer.ts";
import { serverUrlOf, untilAllListed } from "../../control-plane/cluster/support.ts";
import { runMuster } from "../../support/process.ts";
import { startReplicaSet } from "../../support/replica-set.ts";
import { startServer } from "../../support/server.ts";
import { newLink, newLoopbackAddress } from "../../support/shaped-link.ts";
import { useWholeRoute } from "../../support/whole-route.ts";

const mongo = await startReplicaSet();
const first = await startServer({ mongoUri: mongo.uri });
const servers = [first, await startServer({ sibling: first })];
await untilAllListed(...servers);
test.after.always(() => Promise.all(servers.map((server) => server.dispose())).then(mongo.stop));

/** One port at an address of its own, whose connections go to each target port in turn. */
async function balancer(t, ports: number[]) {
  const [link, host] = [newLink(), newLoopbackAddress()];
  t.teardown(link.close);
  const target = {
    host: "127.0.0.1",
    get port() {
      return ports[link.connections % ports.length];
    },
  };
  return `${host}:${await link.listen(target, { host })}`;
}

test("everything works through one HTTPS port that leads to each of several servers in turn", async (t) => {
  const ports = servers.map(({ httpPort }) => httpPort);
  const address = await balancer(t, ports);
  const { env, lab } = await useWholeRoute(t, first, { flags: ["--websocket", address] });
  t.true((await runMuster(["dashboard"], { env })).stdout.startsWith(`https://${address}/#login=`));

  const hostsServer = await serverUrlOf(first, lab.hostId);
  ports.splice(
    servers.findIndex(({ url }) => url === hostsServer),
    1,
  );
  const board = await first.admin.reserve({ device_id: lab.deviceId });
  const serial = await board.console();
  serial.write("the host's stream reached the other server");
  await serial.expect("the other server", { timeoutMs: 60_000 });
  await board.release();
});

test("everything works through one remapped MQTT port, but the dashboard, whose command says why", async (t) => {
  const { env } = await useWholeRoute(t, first, { address: await balancer(t, [first.port]) });
  t.regex((await runMuster(["dashboard"], { env })).stderr, /TCP: ECONNREFUSED.*needs the server's HTTP port/s);
});

test("the given address is tried again while addresses that the servers advertise hang", async (t) => {
  let tries = 0;
  async function reach(url: string, signal: AbortSignal): Promise<void> {
    if (url === "advertised") await sleep(3_600_000, undefined, { signal });
    else if (++tries < 3) throw new Error("The server is restarting.");
  }
  const timing = { headStartMs: 10, timeoutMs: 3_600_000 };
  t.like(await firstAnswer(["given", "advertised"], new Map(), { ...timing, reach }), { url: "given" });
});
