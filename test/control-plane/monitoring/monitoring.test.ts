import test from "ava";
import { bearer, httpUrl, newKey } from "../../support/callers.ts";
import { startMongo } from "../../support/mongo.ts";
import { startMongoRelay } from "../../support/mongo-relay.ts";
import { finished, spawnScript, until } from "../../support/process.ts";
import { asHost, connack, ready } from "../../support/raw-client.ts";
import { labOn } from "../../support/raw-host.ts";
import { startServer } from "../../support/server.ts";

const mongo = await startMongo();
const relay = await startMongoRelay(mongo.uri);
const server = await startServer({ mongoUri: relay.uri, args: ["--heartbeat-seconds", "600"] });
test.after.always(() => server.dispose().finally(relay.close).finally(mongo.stop));

const get = (path, key?) => fetch(httpUrl(server, path), { headers: key && bearer(key) });

async function scrape(key) {
  const lines = (await (await get("/metrics", key)).text()).match(/^\w.*/gm);
  return Object.fromEntries(lines.map((line) => line.split(" ")).map(([series, value]) => [series, Number(value)]));
}

test.serial("metrics need a key that sees every pool, for as long as it is in force", async (t) => {
  const [key, confined] = [await newKey(server, "viewer"), await newKey(server, "viewer", ["ci"])];
  const statuses = [];
  for (const each of [key, undefined, { ...key, secret: "wrong" }, confined, confined]) {
    statuses.push((await get("/metrics", each)).status);
  }
  await server.admin.request("keys/revoke", key);
  t.deepEqual([...statuses, (await get("/metrics", key)).status], [200, 401, 401, 403, 403, 403]);
});

test.serial("metrics count what happened, and name no host, device or task", async (t) => {
  const lab = labOn(t, server);
  const host = await lab.host({ count: 2 });
  const heartbeats = 'muster_requests_total{scope="host",operation="heartbeat"}';
  const before = await scrape(server.admin.profile);
  for (const _ of [1, 2, 3]) await host.link.call("heartbeat", ready(...host.ids));
  await Promise.all([lab.submit(), lab.submit()]);
  await host.work({ outcome: "failed" });
  await host.link.ask("renew", { task_id: "t_none", lease_id: "l_none" });
  await connack(asHost(server, { ...host, secret: "wrong" }));
  const after = await scrape(server.admin.profile);
  t.like(after, {
    [heartbeats]: before[heartbeats] + 3,
    muster_database_up: 1,
    muster_hosts_online: 1,
    'muster_devices{state="enrolled"}': 2,
    'muster_tasks{state="queued"}': 1,
    'muster_tasks_ended_total{state="failed",cause="action"}': 1,
    'muster_request_failures_total{scope="host",operation="renew",code="not_found"}': 1,
    'muster_request_duration_seconds_count{scope="controller",operation="tasks/submit"}': 2,
    'muster_connections_total{scope="host",outcome="bad_credential"}': 1,
  });
  t.notRegex(Object.keys(after).join(), /"[hdtk]_|act-/);
});

test.serial("with MongoDB gone, the server is alive but not ready, and its scraper can still see that", async (t) => {
  const key = await newKey(server, "viewer");
  const health = async () => [(await get("/healthz")).status, (await get("/readyz")).status];
  await scrape(key);
  t.deepEqual(await health(), [200, 200]);
  relay.stop();
  const [during, metrics] = await Promise.all([health(), scrape(key)]);
  t.deepEqual([during, metrics.muster_database_up, metrics.muster_hosts_online], [[200, 503], 0, undefined]);
  relay.resume();
  await until(async () => (await get("/readyz")).ok);
});

test("a log is JSON lines, or readable on a terminal, and in both a host's text stays text", async (t) => {
  const text = "a\u001b]0;title\u0007\u009b\u202e\nforged";
  const logOn = (isTTY) => {
    const program = `process.stderr.isTTY = ${isTTY};
      const { createLogger } = await source("cli/logger.ts");
      const text = ${JSON.stringify(text)};
      createLogger().warn({ name: text, detail: { text } }, text);`;
    return finished(spawnScript(program, { env: { NO_COLOR: "1" } }));
  };
  const [piped, terminal] = await Promise.all([logOn(false), logOn(true)]);
  t.like(JSON.parse(piped.stderr), { level: 40, msg: text, detail: { text } });
  t.regex(terminal.stderr, /^\[\d\d:\d\d:\d\d\] WARN.*a\\u001b\]0;title/);
  for (const { stderr } of [piped, terminal]) t.notRegex(stderr.slice(0, -1), /[\p{Cc}\u202e]/u);
});
