import type { Keys } from "../access/keys.ts";
import type { OpenConnections } from "../access/open-connections.ts";
import type { ConnectedHosts } from "../hosts/connected-hosts.ts";
import type { FleetPublisher } from "../sessions/fleet-publisher.ts";
import type { TaskServices } from "../tasks/index.ts";
import type { FeedReader } from "./change-feed.ts";
import type { Membership } from "./membership.ts";
import type { ClusterPeers } from "./peers.ts";

export interface CachingParts {
  work: TaskServices;
  connectedHosts: ConnectedHosts;
  keys: Keys;
  connections: OpenConnections;
  fleet: FleetPublisher;
}

/**
 * Keeps this server's memory in step with the other servers' writes. They reach `onChange` listeners just like local
 * writes, so the actors, the scheduler and the fleet topics need not know where a change was made.
 */
export function cacheSync(roll: Membership, peers: ClusterPeers, parts: CachingParts): FeedReader {
  const { work, connectedHosts, keys, connections, fleet } = parts;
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
        connections.closeAll(id);
      }
      return beforeTasks(hosts.refresh(id));
    },
    devices: ({ id }) => beforeTasks(devices.refresh(id)),
    tasks: ({ id, removed }) => !removed && fleetRead.then(() => tasks.store.refresh(id)),
    logs: ({ id, removed }) => !removed && logs.wakeReaders(id.split(":")[0] as string),
    keys: ({ id, removed, revokes }) => (removed || revokes) && connections.closeAll(id),
    logins: ({ id, removed }) => removed && keys.cutSession(id),
  };

  async function catchUp(): Promise<void> {
    peers.forget();
    const owners = connections.keys();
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

  return { handlers, catchUp, answered: () => roll.answers++ };
}
