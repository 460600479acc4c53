import assert from "node:assert/strict";
import { limits } from "../../../schemas/limits.ts";
import { METRICS_PATH } from "../../../schemas/protocol/http.ts";
import { http } from "../../support/raw-host.ts";
import type { Bench } from "../harness/bench.ts";
import { requireOpenFiles } from "../harness/machine.ts";
import type { Figure } from "../harness/meter.ts";
import { type Muster, startMuster } from "../harness/muster.ts";
import { settledKib } from "../harness/programs.ts";
import { lazy } from "../harness/scope.ts";
import { times } from "../harness/times.js";
import { DEVICES_PER_HOST, type Sizes } from "../sizes.ts";
import { Host, planRounds, sendHeartbeats } from "./host.ts";

const SPARE_FILES = 1500;
const PROBED_HOSTS = 100;
const ONLINE = { "state.presence": "online" };

export async function newTokens({ admin }: Muster, count: number): Promise<string[]> {
  const tokens: string[] = [];
  while (tokens.length < count) {
    const batch = Math.min(limits.tokensPerRequest, count - tokens.length);
    const { items } = await admin.request("tokens/create-many", { count: batch });
    tokens.push(...items.map(({ token }) => token));
  }
  return tokens;
}

/**
 * Simulated hosts on a server, and the stages of their life. Each stage runs once, after those that it needs, checks
 * what the server stored, and gives its figure. With an `earlier` fleet, only the hosts beyond it are new.
 * Hosts connect to each of `servers` in turn.
 */
export function newFleet(muster: Muster, sizes: Sizes, size: number, earlier: Host[] = [], servers = [muster]) {
  requireOpenFiles(size + SPARE_FILES);
  const added = Array.from({ length: size - earlier.length }, (_, index) => new Host(earlier.length + index));
  const hosts = [...earlier, ...added];

  const measure = (name: string, count: number, work: () => Promise<unknown>): Promise<Figure> =>
    muster.measure(`${name}-${size}`, { count }, work);
  const measureEach = (name: string, these: Host[], atOnce: number, work: (host: Host) => Promise<unknown>) =>
    measure(name, these.length, () => times(these.length, atOnce, (index) => work(these[index])));
  const connectEach = (name: string, these: Host[]) =>
    measureEach(name, these, sizes.connectingAtOnce, (host) => host.connect(servers[host.index % servers.length].port));
  const attachEach = (name: string, these: Host[]) =>
    measureEach(name, these, sizes.requestsAtOnce / DEVICES_PER_HOST, (host) => host.heartbeat());

  const enrollEach = (these: Host[]) =>
    times(these.length * DEVICES_PER_HOST, sizes.requestsAtOnce, (index) =>
      these[Math.floor(index / DEVICES_PER_HOST)].enrollDevice(index % DEVICES_PER_HOST),
    );

  async function checkStored(collection: string, filter: object, ids: string[]): Promise<void> {
    const stored = new Set(await muster.db.collection<{ _id: string }>(collection).distinct("_id", filter));
    assert.equal(new Set(ids).size, ids.length, `two ${collection} got the same id`);
    assert.equal(ids.filter((id) => !stored.has(id)).length, 0, `${collection} are not stored as they should be`);
  }
  const idsOfDevices = (these: Host[]): string[] => these.flatMap((host) => host.deviceIds);
  const checkHosts = (filter: object) =>
    checkStored(
      "hosts",
      filter,
      hosts.map((host) => host.id),
    );
  const checkDevices = (filter: object, these = hosts) => checkStored("devices", filter, idsOfDevices(these));
  const checkOnline = () => Promise.all([checkHosts(ONLINE), checkDevices(ONLINE)]);

  const enroll = lazy(async () => {
    const tokens = await newTokens(muster, added.length);
    const figure = await measureEach("enroll", added, sizes.connectingAtOnce, (host) =>
      host.enroll(muster.port, tokens.pop()),
    );
    await checkHosts({ "state.admission": "active" });
    return figure;
  });

  const connect = lazy(async () => {
    await enroll();
    const figure = await connectEach("connect", added);
    await checkHosts(ONLINE);
    return figure;
  });

  const enrollDevices = lazy(async () => {
    await connect();
    const figure = await measure("devices", added.length * DEVICES_PER_HOST, () => enrollEach(added));
    await checkDevices({});
    return figure;
  });

  /** The first heartbeat, which brings a host's devices online. */
  const attach = lazy(async () => {
    await enrollDevices();
    const figure = await attachEach("attach", added);
    await checkOnline();
    return figure;
  });

  /** Shows that the server acts on what a heartbeat says. */
  async function checkTracked(): Promise<void> {
    const probed = hosts.slice(-PROBED_HOSTS);
    await Promise.all(probed.map((host) => host.heartbeat("absent")));
    await checkDevices({ "state.presence": "offline" }, probed);
    await Promise.all(probed.map((host) => host.heartbeat()));
  }

  async function heartbeatsHandled(): Promise<number> {
    const metrics = await (await http(muster, "GET", METRICS_PATH)).text();
    return Number(/^muster_requests_total\{scope="host",operation="heartbeat"\} (\d+)/m.exec(metrics)[1]);
  }

  const heartbeats = lazy(async () => {
    await attach();
    const { rounds, warmUp, count } = planRounds(sizes.heartbeats, size);
    const before = await heartbeatsHandled();
    await sendHeartbeats(hosts, warmUp);
    const figure = await measure("heartbeats", count, () => sendHeartbeats(hosts, rounds));
    assert.equal((await heartbeatsHandled()) - before, count + warmUp * size, "some heartbeats were not handled");
    await checkTracked();
    await checkOnline();
    return figure;
  });

  async function restartServer(): Promise<void> {
    await attach();
    await muster.restart();
    assert.equal(await muster.db.collection("hosts").countDocuments(ONLINE), 0, "hosts are online before they return");
  }

  const reconnect = lazy(async () => {
    await restartServer();
    const emptyKib = await settledKib(muster.program);
    const hostsOnline = await connectEach("reconnect", hosts);
    await checkHosts(ONLINE);
    const devicesOnline = await attachEach("reattach", hosts);
    await checkOnline();
    // The agent does this on each connection, and a burst of requests makes a connection's buffers grow.
    await enrollEach(hosts);
    const memoryNow = async (): Promise<Figure> => ({
      value: ((await settledKib(muster.program)) - emptyKib) / size,
      unit: "KiB",
    });
    return { hostsOnline, devicesOnline, memory: await memoryNow(), memoryNow };
  });

  /** An idle agent keeps a claim waiting for each device. These end with their connection. */
  async function parkClaims(): Promise<void> {
    let ended = 0;
    const count = () => ended++;
    await times(hosts.length, sizes.requestsAtOnce / DEVICES_PER_HOST, (index) => {
      const { caller, deviceIds } = hosts[index];
      for (const device_id of deviceIds)
        caller.request("claim", { device_id, wait_ms: limits.longestWaitMs }).then(count, count);
      return caller.request("server/info", {});
    });
    assert.equal(ended, 0, "some claims do not wait");
  }

  const stages = { enroll, connect, enrollDevices, attach, heartbeats, reconnect };
  return { muster, hosts, ...stages, parkClaims, restartServer, checkOnline };
}

export type Fleet = ReturnType<typeof newFleet>;

/** The fleet of this size that the scenarios of a group share; by default the one that peers are compared with. */
export function sharedFleet(bench: Bench, size = bench.sizes.fleets.at(-1)): Promise<Fleet> {
  return bench.shared(`fleet of ${size}`, async (scope) =>
    newFleet(await startMuster(bench, scope), bench.sizes, size),
  );
}
