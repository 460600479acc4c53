import assert from "node:assert/strict";
import { once } from "node:events";
import { Authority, newAuthorityPem } from "../../../control-plane/access/authority.ts";
import { scopePrefix } from "../../../schemas/protocol/topics.ts";
import { freePort, until } from "../../support/process.ts";
import type { Peer } from "../harness/bench.ts";
import { type Figure, measure } from "../harness/meter.ts";
import { settledKib, startScript } from "../harness/programs.ts";
import { lazy, type Scope } from "../harness/scope.ts";
import { times } from "../harness/times.js";
import { type Host, heartbeatRounds, planRounds } from "../load/host.ts";
import { dialTls, Wire } from "../load/wire.ts";
import type { Sizes } from "../sizes.ts";

export const ALL_HEARTBEATS = `${scopePrefix("host", "+")}heartbeat`;

/** The same kind of key, chain and curves as Muster serves. */
export const peerTls = lazy(async () => (await new Authority(await newAuthorityPem()).issue([])).tls);

/** Connects and subscribes as each host does with Muster. */
export async function connectHosts(port: number, hosts: Host[], sizes: Sizes): Promise<Wire[]> {
  const wires: Wire[] = [];
  await times(hosts.length, sizes.connectingAtOnce, async (index) => {
    wires[index] = await Wire.open(port, hosts[index].login, hosts[index].topic("reply"));
  });
  return wires;
}

interface Broker {
  pid: number;
  port: number;
  /** How many heartbeats have reached its subscriber. */
  handled(): number | Promise<number>;
}

export async function measureHeartbeats({ pid, port, handled }: Broker, hosts: Host[], sizes: Sizes): Promise<Figure> {
  const { rounds, warmUp, count } = planRounds(sizes.heartbeats, hosts.length);
  const sendRounds = heartbeatRounds(hosts, await connectHosts(port, hosts, sizes));
  await sendRounds(warmUp);
  const figure = await measure({ broker: pid }, { count }, () => sendRounds(rounds));
  await until(async () => (await handled()) === count + warmUp * hosts.length, "every heartbeat to be delivered");
  return figure;
}

async function startNodeBroker(scope: Scope, kind: string, uri?: string) {
  const port = await freePort();
  const settings = { kind, port, uri, filter: ALL_HEARTBEATS, tls: await peerTls() };
  const script = await startScript(scope, "peers/node-broker.js", settings);
  return { ...script, port, handled: () => script.step("handled") };
}

export const aedesHeartbeats = (hosts: Host[]): Peer => ({
  name: "Stock Aedes, parsing",
  run: async ({ sizes }, scope) => measureHeartbeats(await startNodeBroker(scope, "parsing"), hosts, sizes),
});

export const nodeFloor = (hosts: Host[]): Peer => ({
  name: "Node's floor: TLS and parsing",
  run: async ({ sizes }, scope) => measureHeartbeats(await startNodeBroker(scope, "floor"), hosts, sizes),
});

/** The clock runs until the last write is stored. The first round, which inserts, is the warm-up. */
export const aedesWriting = (hosts: Host[]): Peer => ({
  name: "Stock Aedes, a MongoDB write each",
  async run({ sizes, mongod }, scope) {
    const { pid, port, handled } = await startNodeBroker(scope, "writing", mongod.newDatabase(scope).uri);
    const sendRounds = heartbeatRounds(hosts, await connectHosts(port, hosts, sizes));
    let sent = 0;
    async function store(rounds: number): Promise<void> {
      sent += rounds * hosts.length;
      await sendRounds(rounds);
      await until(async () => (await handled()) === sent, "every heartbeat to be stored");
    }
    await store(1);
    const rounds = planRounds(sizes.heartbeats, hosts.length).warmUp;
    return measure({ broker: pid, mongod: mongod.pid }, { count: rounds * hosts.length }, () => store(rounds));
  },
});

export const aedesMemory = (hosts: Host[]): Peer => ({
  name: "Stock Aedes",
  async run({ sizes }, scope) {
    const { program, port, handled } = await startNodeBroker(scope, "parsing");
    // What the first connection sets up is not a cost for each host. Muster has its admin's by then.
    await Wire.open(port, { clientId: "first" }, "first");
    const emptyKib = await settledKib(program);
    await heartbeatRounds(hosts, await connectHosts(port, hosts, sizes))(1);
    await until(async () => (await handled()) === hosts.length, "every heartbeat to be delivered");
    return { value: ((await settledKib(program)) - emptyKib) / hosts.length, unit: "KiB" };
  },
});

export const bareTls = (count: number): Peer => ({
  name: "Bare TLS accepts",
  async run({ sizes }, scope) {
    const { pid, port, handled } = await startNodeBroker(scope, "bare");
    const figure = await measure({ node: pid }, { count }, () =>
      times(count, sizes.connectingAtOnce, async () => {
        const socket = await dialTls(port);
        await once(socket, "data");
        socket.destroy();
      }),
    );
    assert.equal(await handled(), count);
    return figure;
  },
});
