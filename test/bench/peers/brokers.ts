import assert from "node:assert/strict";
import { once } from "node:events";
import { Authority, newAuthorityPem } from "../../../control-plane/access/certificate-authority.ts";
import { scopePrefix } from "../../../schemas/protocol/topics.ts";
import { freePort } from "../../support/process.ts";
import type { Peer } from "../harness/bench.ts";
import { type Figure, measure } from "../harness/meter.ts";
import { settledKib, startScript } from "../harness/programs.ts";
import { lazy, type Scope } from "../harness/scope.ts";
import { times } from "../harness/times.js";
import { Caller } from "../load/caller.ts";
import { type Host, planRounds, sendHeartbeats } from "../load/host.ts";
import { dialTls, Wire } from "../load/wire.ts";
import type { Sizes } from "../sizes.ts";

export const ALL_HEARTBEATS = `${scopePrefix("host", "+")}heartbeat`;

/** The same kind of key, chain and curves as Muster serves. */
export const peerTls = lazy(async () => (await new Authority(await newAuthorityPem()).issue([])).tls);

/** Connects and subscribes as each host does with Muster. */
export async function connectHosts(port: number, hosts: Host[], sizes: Sizes): Promise<Caller[]> {
  const callers: Caller[] = [];
  await times(hosts.length, sizes.connectingAtOnce, async (index) => {
    callers[index] = await Caller.open(port, "host", hosts[index].login);
  });
  return callers;
}

interface Broker {
  pid: number;
  port: number;
  /** How many heartbeats it has parsed. */
  handled(): Promise<number>;
}

async function measureHeartbeats({ pid, port, handled }: Broker, hosts: Host[], sizes: Sizes): Promise<Figure> {
  const { rounds, warmUp, count } = planRounds(sizes.heartbeats, hosts.length);
  const callers = await connectHosts(port, hosts, sizes);
  await sendHeartbeats(hosts, warmUp, callers);
  const figure = await measure({ broker: pid }, { count }, () => sendHeartbeats(hosts, rounds, callers));
  assert.equal(await handled(), count + warmUp * hosts.length);
  return figure;
}

async function startNodeBroker(scope: Scope, kind: string, uri?: string) {
  const port = await freePort();
  const settings = { kind, port, uri, filter: ALL_HEARTBEATS, tls: await peerTls() };
  const script = await startScript(scope, "peers/node-broker.js", settings);
  return { ...script, port, handled: () => script.step("handled") };
}

export const aedesHeartbeats = (hosts: Host[]): Peer => ({
  name: "Stock Aedes, answering",
  run: async ({ sizes }, scope) => measureHeartbeats(await startNodeBroker(scope, "answering"), hosts, sizes),
});

export const nodeFloor = (hosts: Host[]): Peer => ({
  name: "Node's floor: TLS, parsing and answering",
  run: async ({ sizes }, scope) => measureHeartbeats(await startNodeBroker(scope, "floor"), hosts, sizes),
});

/** Each heartbeat is answered once it is stored. The first round, which inserts, is the warm-up. */
export const aedesWriting = (hosts: Host[]): Peer => ({
  name: "Stock Aedes, a MongoDB write each",
  async run({ sizes, mongod }, scope) {
    const { pid, port, handled } = await startNodeBroker(scope, "writing", mongod.newDatabase(scope).uri);
    const callers = await connectHosts(port, hosts, sizes);
    await sendHeartbeats(hosts, 1, callers);
    const rounds = planRounds(sizes.heartbeats, hosts.length).warmUp;
    const count = rounds * hosts.length;
    const figure = await measure({ broker: pid, mongod: mongod.pid }, { count }, () =>
      sendHeartbeats(hosts, rounds, callers),
    );
    assert.equal(await handled(), count + hosts.length);
    return figure;
  },
});

export const aedesMemory = (hosts: Host[]): Peer => ({
  name: "Stock Aedes",
  async run({ sizes }, scope) {
    const { program, port, handled } = await startNodeBroker(scope, "answering");
    // What the first connection sets up is not a cost for each host. Muster has its admin's by then.
    await Wire.open(port, { clientId: "first" }, "first");
    const emptyKib = await settledKib(program);
    await sendHeartbeats(hosts, 1, await connectHosts(port, hosts, sizes));
    assert.equal(await handled(), hosts.length);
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
