import type { ServerAddress } from "../../schemas/entities/fleet.ts";
import type { Authorities } from "../ca/authorities.ts";
import type { LabelInheritance } from "../devices/label-inheritance.ts";
import type { LastHeard } from "../hosts/last-heard.ts";
import { markOffline, serversInUse } from "../hosts/mark-offline.ts";
import type { DeviceStore } from "../model/device.ts";
import type { HostStore } from "../model/host.ts";
import type { ErrorHandler } from "../requests/error-handler.ts";
import { FreshnessGate } from "../requests/freshness-gate.ts";
import type { Database } from "../storage/database.ts";
import type { OtherServers } from "../tasks/deadlines.ts";
import { type CachingParts, cacheSync, fleetSync, logSync } from "./cache-sync.ts";
import { ChangeFeed } from "./change-feed.ts";
import { Membership } from "./membership.ts";
import { OnDemandFeed } from "./on-demand-feed.ts";

/** How others reach this server. The ports are final only once it listens. */
export type Endpoints = () => { urls: string[]; httpPort: number; plainHttp: boolean };

interface ClusterOptions {
  database: Database;
  hosts: HostStore;
  devices: DeviceStore;
  lastHeard: LastHeard;
  inheritance: LabelInheritance;
  authorities: Authorities;
  endpoints: Endpoints;
  handleError: ErrorHandler;
}

/** The servers that share the database. On a standalone MongoDB this is the only one, and there is no `membership`. */
export interface Cluster {
  membership: Membership | undefined;
  otherServers: OtherServers | undefined;
  freshness: FreshnessGate;
  /** This server comes first, here and in `urls`. */
  servers(): ServerAddress[];
  urls(): string[];
  /** Cleans up after this server's earlier runs, and starts following the other servers' writes. */
  join(parts: CachingParts): Promise<void>;
  /** Marks this server's hosts offline. If that cannot be stored now, another server or the next start does it. */
  leave(): Promise<void>;
}

export async function openCluster(options: ClusterOptions): Promise<Cluster> {
  const { database, hosts, devices, lastHeard, inheritance, authorities, endpoints, handleError } = options;
  const address = (): ServerAddress => ({ urls: endpoints().urls, http_port: endpoints().httpPort });
  const release = (serverIds: string[]): Promise<unknown> =>
    Promise.all([
      markOffline(hosts, devices, "its server is gone", serverIds, lastHeard),
      inheritance.finishInterrupted(),
    ]);
  const membership = database.shared
    ? await Membership.open(database, { authorities, address, release, handleError })
    : undefined;
  const findHost = hosts.lookupWithoutHistory("_id");
  const otherServers: OtherServers | undefined = membership && {
    isCurrent: () => membership.current,
    isLive: (serverId) => membership.live(serverId) !== undefined,
    availability: (serverIds) => membership.availability(serverIds),
    serverOf: async (hostId) => (await findHost(hostId))[0]?.server_id,
  };
  const servers = (): ServerAddress[] => [address(), ...(membership?.addresses.slice(1) ?? [])];
  const urls = (): string[] => [...new Set(servers().flatMap((server) => server.urls))];
  const feeds: { stop(): Promise<void> }[] = [];
  const stopFollowing = (): Promise<unknown> => Promise.all([membership?.stop(), ...feeds.map((feed) => feed.stop())]);

  async function join(parts: CachingParts): Promise<void> {
    if (membership) {
      await membership.evictPredecessors(await serversInUse(hosts, devices));
      const changeFeed = new ChangeFeed(database, cacheSync(membership, parts), handleError);
      const fleetFeed = new OnDemandFeed(database, fleetSync(parts), handleError);
      const logFeed = new OnDemandFeed(database, logSync(parts), handleError);
      feeds.push(changeFeed, fleetFeed, logFeed);
      parts.publisher.followOthersWith(fleetFeed.hold);
      parts.work.logs.followOthersWith(logFeed.hold);
      await changeFeed.start();
      await membership.join().catch(async (error: unknown) => {
        await stopFollowing();
        // If this fails, the other servers evict this one.
        await membership.leave().catch(handleError);
        throw error;
      });
    } else await markOffline(hosts, devices, "the server restarted", undefined, lastHeard);
    await inheritance.finishInterrupted();
  }

  async function leave(): Promise<void> {
    await stopFollowing();
    if (!(await database.reachable())) return;
    await markOffline(hosts, devices, "the server stopped", [database.serverId], lastHeard)
      .then(() => membership?.leave())
      .catch(handleError);
  }

  return { membership, otherServers, freshness: new FreshnessGate(membership), servers, urls, join, leave };
}
