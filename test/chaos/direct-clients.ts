// Clients that put to the servers what no agent would: races, a second claim, requests after a revocation. They go
// round the relays, and judge nothing. The checker reads what they saw.
import { setTimeout as sleep } from "node:timers/promises";
import { Connection } from "../../client/transport/connection.ts";
import { board, newIdentity, random, ready } from "../support/raw-client.ts";
import { leaseOf } from "../support/raw-host.ts";
import { DEADLINE_TIMEOUT_MS, eventually } from "./history.ts";
import { seededRandom } from "./seeded-random.ts";

const REPLY_MS = 15_000;
const PROBE_MS = 100;
/** Longer than any jump of a clock. */
const TOKEN_SECONDS = 365 * 86_400;
const ignore = () => {};

export function directClientsOn({ seed, nodes, profile, db }) {
  const rng = seededRandom(seed, "direct clients");
  const open = ({ server }, scope, credential?) =>
    Connection.open({ url: server.url, ca: profile.ca, scope, credential, connectTimeoutMs: REPLY_MS });
  const spared = () => rng.pick(nodes.filter((node) => !node.hasFault));
  const asHost = (node, { host_id, secret }) => open(node, "host", { id: host_id, secret });

  async function once(opening, operation, fields) {
    const link = await opening;
    return link.request(operation, fields, REPLY_MS).finally(() => link.close());
  }
  const askAt = (node, operation, fields) =>
    once(open(node, "controller", { id: profile.key_id, secret: profile.secret }), operation, fields);
  /** Repeats a controller's request until it is granted, by a server that no fault is on. */
  const ask = (operation, fields) => eventually(`${operation} is answered`, () => askAt(spared(), operation, fields));
  const newTokens = async (count: number, labels?) =>
    (await ask("tokens/create-many", { count, labels, ttl_seconds: TOKEN_SECONDS })).items;
  const enrollAt = (node, fields) => once(open(node, "join"), "enroll", fields);

  async function newHost() {
    const fields = { ...newIdentity(), token: (await newTokens(1))[0].token };
    return { ...fields, ...(await eventually("a direct client enrolls", () => enrollAt(spared(), fields))) };
  }

  /** Sends heartbeats without waiting for replies, for as long as the connection lasts. */
  async function probe(node, host) {
    const link = await eventually(`${node.name} serves a direct client`, async () => {
      const opened = await asHost(node, host);
      const served = await opened.request("heartbeat", ready(), REPLY_MS).catch(() => opened.close());
      return served && opened;
    });
    const timer = setInterval(() => link.request("heartbeat", ready()).catch(ignore), PROBE_MS);
    void link.closed.then(() => clearInterval(timer));
    return link;
  }

  /** Every server at once gets one token from different machines, and one machine with different tokens. */
  async function race() {
    const [shared, ...own] = await newTokens(1 + nodes.length);
    const machine = newIdentity();
    await Promise.allSettled(
      nodes.flatMap((node, index) => [
        enrollAt(node, { ...newIdentity(), token: shared.token }),
        enrollAt(node, { ...machine, token: own[index].token }),
      ]),
    );
  }

  /** A host that moves from server to server, enrolling its devices anew and claiming while it holds a lease. */
  async function greedyHost() {
    const host = await newHost();
    const leases = new Map();
    let visits = 0;
    async function work(link) {
      const enroll = (reference) => link.request("devices/enroll", board(reference, { actions: ["hold"] }), REPLY_MS);
      const [{ device_id }] = await Promise.all([0, visits, visits + 1].map((number) => enroll(`usb-${number}`)));
      visits++;
      await link.request("heartbeat", ready(device_id), REPLY_MS);
      const terms = { action: "hold", device_id, lease_ms: 4000, idempotency_key: random() };
      await askAt(rng.pick(nodes), "tasks/submit", terms);
      for (const _ of [1, 2]) {
        const claim = await link.request("claim", { device_id, wait_ms: 200 }, REPLY_MS).catch(ignore);
        if (claim?.assignment) leases.set(claim.assignment.lease_id, leaseOf(claim.assignment));
        await Promise.allSettled([...leases.values()].map((lease) => link.request("renew", lease, REPLY_MS)));
      }
      for (const [id, lease] of leases) {
        if (rng.below(2) === 0) continue;
        leases.delete(id);
        await link.request("result", { ...lease, outcome: "failed", exit_code: 1 }, REPLY_MS);
      }
    }
    return async () => {
      const link = await asHost(rng.pick(nodes), host);
      await work(link).finally(() => link.close());
    };
  }

  /** Connects a host to a faulty server. The function returned revokes it through another, while it goes on asking. */
  async function hostToRevokeOn(node) {
    const host = await newHost();
    await probe(node, host);
    return async () => {
      await ask("hosts/revoke", { host_id: host.host_id });
      await sleep(1000 + 3 * PROBE_MS);
      for (const each of nodes) void once(asHost(each, host), "heartbeat", ready()).catch(ignore);
    };
  }

  /** A host takes a lease through a server that no fault is on, and leaves. Resolves once that lease has lapsed. */
  async function abandonLease() {
    const host = await newHost();
    async function take(link) {
      const { device_id } = await link.request("devices/enroll", board("usb-0", { actions: ["hold"] }), REPLY_MS);
      await link.request("heartbeat", ready(device_id), REPLY_MS);
      // A try that fails leaves its task in the queue, so the next need not wait for one to arrive.
      await ask("tasks/submit", { action: "hold", device_id, lease_ms: 2000, idempotency_key: random() });
      const lease = leaseOf((await link.request("claim", { device_id, wait_ms: 5000 }, REPLY_MS)).assignment);
      await link.request("renew", lease, REPLY_MS);
      return lease.task_id;
    }
    const _id = await eventually("a direct client takes a lease", async () => {
      const link = await asHost(spared(), host);
      return take(link).finally(() => link.close());
    });
    const lapsed = () => db.collection("tasks").findOne({ _id, state: "lost" });
    await eventually("an abandoned lease lapses", lapsed, DEADLINE_TIMEOUT_MS);
  }

  return { abandonLease, ask, askAt, newTokens, newHost, probe, race, greedyHost, hostToRevokeOn };
}
