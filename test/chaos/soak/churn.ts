// The load of the soak. The number of things alive stays level, so whatever a server gathers is a leak.
import { setTimeout as sleep } from "node:timers/promises";
import { asHost, board, codeOf, enrollHost, random, ready, watching } from "../../support/raw-client.ts";
import { leaseOf, logOf, part } from "../../support/raw-host.ts";

const RESIDENTS = 20;
const LINE = `${"soak ".repeat(200)}\n`;
const TOPICS = ["hosts/+", "devices/+", "tasks/+"];

/** Makes a link repeat what was answered `unavailable`, as an agent does. On a busy machine that is common. */
function withRetries(link) {
  async function ask(operation, fields) {
    for (;;) {
      const reply = await link.ask(operation, fields);
      if (codeOf(reply) !== "unavailable") return reply;
      await sleep(250);
    }
  }
  async function call(operation, fields) {
    const reply = await ask(operation, fields);
    if (!reply.ok) throw new Error(`${operation}: ${codeOf(reply)}`);
    return reply.result;
  }
  return { ...link, ask, call };
}

/** Keeps the servers busy until the signal aborts. Resolves with how often each thing was done, and what failed. */
export async function churn(servers, signal: AbortSignal) {
  const done: Record<string, number> = {};
  const failures: string[] = [];
  const count = (what: string) => (done[what] = (done[what] ?? 0) + 1);
  const anyServer = () => servers[Math.floor(Math.random() * servers.length)];
  const ask = (operation, fields) => anyServer().admin.request(operation, fields, { retryMs: 30_000 });

  async function every(ms: number, step: () => Promise<unknown>) {
    while (!signal.aborted) await Promise.all([step().catch((error) => failures.push(error.message)), sleep(ms)]);
  }

  async function visit(host, work) {
    const link = withRetries(await asHost(anyServer(), host));
    try {
      const enroll = async (reference) =>
        (await link.call("devices/enroll", board(reference, { actions: ["work"] }))).device_id;
      const ids = await Promise.all(["usb-1", "usb-2"].map(enroll));
      count("connections");
      await work(link, ids);
    } finally {
      link.client.stream.destroy();
    }
  }

  async function flap(link, ids) {
    await link.call("heartbeat", ready(ids[0]));
    await link.call("heartbeat", ready(...ids));
    count("device flaps");
  }

  async function startTask(link, device_id, lease_ms) {
    const claim = link.ask("claim", { device_id, wait_ms: 10_000 });
    const terms = { lease_ms, start_within_ms: 10_000, idempotency_key: random() };
    await ask("tasks/submit", { action: "work", device_id, ...terms });
    const { result } = await claim;
    if (!result?.assignment) throw new Error("A claim got no task.");
    const lease = leaseOf(result.assignment);
    await link.call("renew", lease);
    count("tasks");
    return lease;
  }

  async function runTask(link, device_id) {
    const lease = await startTask(link, device_id, 10_000);
    const followed = logOf(anyServer(), lease, { follow: true }).catch((error) => error.message);
    for (const index of [0, 1]) await link.call("log", { ...lease, offset: index * LINE.length, parts: [part(LINE)] });
    await link.call("result", { ...lease, outcome: "succeeded" });
    if (!(await followed).includes(LINE + LINE)) throw new Error("A log came back incomplete.");
    count("logs followed");
  }

  /** Drops once with a task running and a claim waiting, comes back, and is revoked while connected. */
  async function passThrough() {
    const host = await enrollHost(anyServer());
    count("hosts joined");
    await visit(host, async (link, ids) => {
      await flap(link, ids);
      void link.ask("claim", { device_id: ids[1], wait_ms: 300_000 });
      await startTask(link, ids[0], 2000);
    });
    await sleep(500);
    await visit(host, async (link, ids) => {
      await flap(link, ids);
      await runTask(link, ids[1]);
      await ask("hosts/revoke", { host_id: host.host_id });
      await link.closed;
      count("hosts revoked");
    });
  }

  /** Stays on one connection, so that what a connection gathers shows too. */
  async function reside(index: number) {
    await sleep(index * 500);
    let host: object | undefined;
    await every(1000, async () => {
      host ??= await enrollHost(anyServer());
      await visit(host, async (link, ids) => {
        while (!signal.aborted) {
          await flap(link, ids);
          await Promise.all([runTask(link, ids[0]), sleep(RESIDENTS * 500)]);
        }
      });
    });
  }

  let subscribers = 0;
  async function subscribe() {
    const watcher = await watching(anyServer(), TOPICS[subscribers++ % TOPICS.length]);
    await sleep(3000);
    await watcher.end();
    count("subscribers");
  }

  async function watchThroughout(server) {
    for await (const _ of server.admin.watch(["hosts", "devices", "tasks"], { signal })) count("fleet events");
  }

  await Promise.all([
    every(2000, passThrough),
    every(5000, subscribe),
    ...servers.map(watchThroughout),
    ...Array.from({ length: RESIDENTS }, (_, index) => reside(index)),
  ]);
  return { done, failures };
}
