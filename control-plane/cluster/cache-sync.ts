import type { Keys } from "../access/keys.ts";
import type { OpenConnections } from "../access/open-connections.ts";
import { type Authorities, ROTATIONS } from "../ca/authorities.ts";
import type { ConnectedHosts } from "../hosts/connected-hosts.ts";
import type { FleetPublisher } from "../sessions/fleet-publisher.ts";
import type { TaskServices } from "../tasks/index.ts";
import { CarriedChanges } from "./carried-changes.ts";
import type { ChangeSubscriber } from "./change-feed.ts";
import type { Membership } from "./membership.ts";
import type { OnDemandSubscriber } from "./on-demand-feed.ts";

export interface CachingParts {
  work: TaskServices;
  connectedHosts: ConnectedHosts;
  keys: Keys;
  authorities: Authorities;
  connections: OpenConnections;
  publisher: FleetPublisher;
}

/**
 * Keeps this server's memory in step with the other servers' writes. They reach `onChange` listeners just like local
 * writes, so the actors, the scheduler and the fleet topics need not know where a change was made.
 */
export function cacheSync(membership: Membership, parts: CachingParts): ChangeSubscriber {
  const { work, connectedHosts, keys, authorities, connections, publisher } = parts;
  const { hosts, devices, tasks, logs } = work;
  const taskChanges = new CarriedChanges(tasks.store, (id) => tasks.cached(id));
  tasks.shareWith(membership);

  // A task waits for earlier host and device changes, or it could be offered to a device that was quarantined first.
  let earlierReads: Promise<unknown> = Promise.resolve();
  function beforeTasks(read: Promise<unknown>): Promise<unknown> {
    earlierReads = Promise.allSettled([earlierReads, read]).then(() => {});
    return read;
  }

  const handlers: ChangeSubscriber["handlers"] = {
    servers: (change) => membership.applyChange(change),
    hosts({ id, revokes }) {
      // This cannot wait for the read: once the stream has advanced, membership assumes that revocations are in force.
      if (revokes) {
        connectedHosts.actorOf(id)?.close("the host was revoked");
        connections.closeAll(id);
      }
      return beforeTasks(hosts.refresh(id));
    },
    devices: ({ id }) => beforeTasks(devices.refresh(id)),
    tasks: (change) => taskChanges.add(change, () => earlierReads),
    keys: ({ id, removed, revokes }) => (removed || revokes) && connections.closeAll(id),
    [ROTATIONS]: () => authorities.keepUp(),
    logins: ({ id, removed }) => removed && keys.closeSession(id),
  };

  async function catchUp(): Promise<void> {
    taskChanges.dropPending();
    const owners = connections.keys();
    // Revocations are loaded first, so that nothing below is sent to a revoked host or key.
    await Promise.all([
      membership.load(),
      authorities.keepUp(),
      connectedHosts.reload(),
      keys.closeIfRevoked(owners),
      ...owners.filter((id) => id.startsWith("h_")).map((id) => hosts.refresh(id)),
    ]);
    await tasks.reload();
    logs.wakeAllReaders();
    publisher.resend({ tasksMissed: true });
  }

  return { handlers, changes: "addressed", catchUp, answered: () => membership.responseCount++ };
}

/** For subscribers to fleet topics: the changes to other servers' hosts and devices. */
export function fleetSync({ work: { hosts, devices }, publisher }: CachingParts): OnDemandSubscriber {
  return {
    handlers: { hosts: ({ id }) => hosts.refresh(id), devices: ({ id }) => devices.refresh(id) },
    changes: "unaddressed",
    onOpen: (again) => again && publisher.resend({ tasksMissed: false }),
  };
}

/** For those who follow a log. */
export function logSync({ work: { logs } }: CachingParts): OnDemandSubscriber {
  return {
    handlers: { logs: ({ id }) => logs.wakeReaders(id.split(":")[0] as string) },
    changes: "inserted",
    onOpen: () => logs.wakeAllReaders(),
  };
}
