import type { Keys } from "../access/keys.ts";
import type { OpenConnections } from "../access/open-connections.ts";
import type { ConnectedHosts } from "../hosts/connected-hosts.ts";
import { serversInUse } from "../hosts/mark-offline.ts";
import type { Explain } from "../requests/failures.ts";
import type { FleetPublisher } from "../sessions/fleet-publisher.ts";
import type { Database } from "../storage/database.ts";
import type { TaskServices } from "../tasks/index.ts";
import { ChangeFeed, type FeedReader } from "./change-feed.ts";
import type { Membership } from "./membership.ts";
import type { ClusterPeers } from "./peers.ts";

interface Parts {
  database: Database;
  roll: Membership;
  peers: ClusterPeers;
  work: TaskServices;
  connectedHosts: ConnectedHosts;
  keys: Keys;
  connections: OpenConnections;
  fleet: FleetPublisher;
  explain: Explain;
}

/**
 * Makes this server one of several. Another server's change is announced here just like one of its own, so the
 * actors, the scheduler and the fleet topics need not know where it was made. Returns the way to stop.
 */
export async function joinCluster(parts: Parts): Promise<() => Promise<void>> {
  const { database, roll, peers, work, connectedHosts, keys, connections, fleet, explain } = parts;
  const { hosts, devices, tasks, logs } = work;

  // Tasks wait for the news that came before them, or one could go to a device that was quarantined before it was sent.
  let fleetRead: Promise<unknown> = Promise.resolve();
  function beforeTasks(read: Promise<unknown>): Promise<unknown> {
    fleetRead = Promise.allSettled([fleetRead, read]).then(() => {});
    return read;
  }

  const handlers: FeedReader["handlers"] = {
    servers: (change) => roll.hear(change),
    hosts({ id, revokes }) {
      // This cannot wait for the read: the roll takes the stream's progress to mean that revocations have bitten.
      if (revokes) {
        connectedHosts.actorOf(id)?.close("the host was revoked");
        connections.cut(id);
      }
      return beforeTasks(hosts.refresh(id));
    },
    devices: ({ id }) => beforeTasks(devices.refresh(id)),
    tasks: ({ id, removed }) => !removed && fleetRead.then(() => tasks.store.refresh(id)),
    logs: ({ id, removed }) => !removed && logs.wakeReaders(id.split(":")[0] as string),
    keys: ({ id, removed, revokes }) => (removed || revokes) && connections.cut(id),
    logins: ({ id, removed }) => removed && keys.cutSession(id),
  };

  async function catchUp(): Promise<void> {
    peers.forget();
    const owners = connections.owners();
    // Who has been revoked comes first, so that nothing below is offered to them.
    await Promise.all([
      roll.load(),
      connectedHosts.reload(),
      keys.cutIfEnded(owners),
      ...owners.filter((id) => id.startsWith("h_")).map((id) => hosts.refresh(id)),
    ]);
    await tasks.reload();
    for (const { _id } of tasks.values()) logs.wakeReaders(_id);
    fleet.resend();
  }

  await roll.evictPredecessors(await serversInUse(hosts, devices));
  const feed = new ChangeFeed(database, { handlers, catchUp, answered: () => roll.answers++ }, explain);
  await feed.start();
  async function stop(): Promise<void> {
    await Promise.all([roll.stop(), feed.stop()]);
  }
  try {
    await roll.join();
  } catch (error) {
    await stop();
    // If this fails, the others evict it.
    await roll.leave().catch(explain);
    throw error;
  }
  return stop;
}
