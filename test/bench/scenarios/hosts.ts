import type { Bench, Scenario } from "../harness/bench.ts";
import { type Figure, inSeries, percentile } from "../harness/meter.ts";
import { startScript } from "../harness/programs.ts";
import { whole } from "../harness/table.ts";
import { times } from "../harness/times.js";
import { type Fleet, newFleet, newTokens, sharedFleet } from "../load/fleet.ts";
import { aedesHeartbeats, aedesMemory, aedesWriting, bareTls, nodeFloor } from "../peers/brokers.ts";
import { mosquittoCredentials, mosquittoPasswords } from "../peers/mosquitto.ts";
import { mongoInserts } from "../peers/stores.ts";
import { DEVICES_PER_HOST } from "../sizes.ts";

/** Runs at each size of fleet, with peers at the largest. */
function atEachSize(run: (bench: Bench, fleet: Fleet, hosts: string) => Promise<void>): Scenario {
  return async (bench) => {
    for (const size of bench.sizes.fleets) {
      const peer = size === bench.sizes.fleets.at(-1) ? bench.peer : async () => undefined;
      await run({ ...bench, peer }, await sharedFleet(bench, size), `${whole(size)} hosts`);
    }
  };
}

export const enroll = atEachSize(async ({ report, peer }, fleet, hosts) => {
  report(
    `${hosts} enroll`,
    await fleet.enroll(),
    { with: await peer(mosquittoCredentials(fleet.hosts)), atLeast: 4 },
    { with: await peer(bareTls(fleet.hosts.length)) },
  );
});

export const devices = atEachSize(async ({ report, peer }, fleet) => {
  const count = fleet.hosts.length * DEVICES_PER_HOST;
  report(`${whole(count)} devices enroll`, await fleet.enrollDevices(), {
    with: await peer(mongoInserts(count, fleet.hosts[0].describeDevice(0))),
    atLeast: 2,
  });
});

export const heartbeats = atEachSize(async ({ report, peer }, fleet, hosts) => {
  report(
    `Heartbeats of ${hosts}`,
    await fleet.heartbeats(),
    { with: await peer(aedesHeartbeats(fleet.hosts)), byCpu: true, atMost: 1 },
    { with: await peer(nodeFloor(fleet.hosts)), byCpu: true },
    { with: await peer(aedesWriting(fleet.hosts)), byCpu: true },
  );
});

export const reconnect = atEachSize(async ({ report, peer }, fleet, hosts) => {
  const { hostsOnline, devicesOnline } = await fleet.reconnect();
  const mosquitto = await peer(mosquittoPasswords(fleet.hosts));
  report(`${hosts} reconnect`, hostsOnline, { with: mosquitto });
  report(`${hosts} reconnect, devices online too`, inSeries(hostsOnline, devicesOnline), { with: mosquitto });
});

export const memory: Scenario = async (bench) => {
  const fleet = await sharedFleet(bench);
  const { memory, memoryNow } = await fleet.reconnect();
  await fleet.parkClaims();
  const waiting = await memoryNow();
  const aedes = await bench.peer(aedesMemory(fleet.hosts));
  bench.report("Memory for a connected host", memory, { with: aedes });
  bench.report("The same with a claim waiting for each device", waiting, { with: aedes, atMost: 1.6 });
};

export const storm: Scenario = async (bench, scope) => {
  const { muster, hosts, restartServer, checkOnline } = await sharedFleet(bench);
  await restartServer();
  const [token] = await newTokens(muster, 1);
  const probe = await startScript(scope, "load/latency-probe.ts", { port: muster.port, token });
  const { heartbeats, reads } = await muster.phase("storm", async () => {
    await probe.step("start");
    await times(hosts.length, bench.sizes.stormAtOnce, async (index) => {
      await hosts[index].connect(muster.port);
      await hosts[index].heartbeat();
    });
    return probe.step("stop");
  });
  await checkOnline();
  for (const [request, samples] of Object.entries({ heartbeat: heartbeats, "database read": reads })) {
    const figure = { value: percentile(samples, 99), unit: "ms" };
    bench.report(`A ${request} while ${whole(hosts.length)} hosts reconnect, p99`, figure, { atMost: 250 });
  }
};

export const scale: Scenario = async (bench) => {
  const small = await sharedFleet(bench);
  await small.heartbeats();
  const large = newFleet(small.muster, bench.sizes, bench.sizes.grownFleet, small.hosts);
  const stages: Record<string, (fleet: Fleet) => Promise<Figure>> = {
    "Hosts enroll": (fleet) => fleet.enroll(),
    "Hosts connect": (fleet) => fleet.connect(),
    "Devices enroll": (fleet) => fleet.enrollDevices(),
    "Hosts bring their devices online": (fleet) => fleet.attach(),
    Heartbeats: (fleet) => fleet.heartbeats(),
  };
  for (const [work, stage] of Object.entries(stages)) {
    bench.report(`${work}, at ${whole(large.hosts.length)} hosts`, await stage(large), {
      with: { name: `Muster at ${whole(small.hosts.length)}`, figure: await stage(small) },
      byCpu: true,
    });
  }
};
