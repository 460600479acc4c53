import type { ServerAddress } from "../../schemas/entities/fleet.ts";
import type { LabelInheritance } from "../devices/inheritance.ts";
import { markOffline, serversInUse } from "../hosts/mark-offline.ts";
import type { DeviceStore } from "../model/device.ts";
import type { HostStore } from "../model/host.ts";
import type { Explain } from "../requests/failures.ts";
import { FreshnessGate } from "../requests/freshness-gate.ts";
import type { Database } from "../storage/database.ts";
import { ChangeFeed } from "./change-feed.ts";
import { Membership } from "./membership.ts";
import { ClusterPeers } from "./peers.ts";
import { type CachingParts, cacheSync } from "./sync.ts";

/** How others reach this server. The ports are final only once it listens. */
export type Endpoints = () => { urls: string[]; httpPort: number; plainHttp: boolean };

interface ClusterOptions {
  database: Database;
  hosts: HostStore;
  devices: DeviceStore;
  inheritance: LabelInheritance;
  /** Of the fleet's CA. */
  fingerprint: string;
  whereabouts: Endpoints;
  explain: Explain;
}

/** The servers that share the database. On a standalone MongoDB this is the only one, and there is no `membership`. */
export interface Cluster {
  roll: Membership | undefined;
  peers: ClusterPeers | undefined;
  gate: FreshnessGate;
  /** This server comes first, here and in `urls`. */
  servers(): ServerAddress[];
  urls(): string[];
  /** Cleans up after this server's earlier runs, and starts following the other servers' writes. */
  join(parts: CachingParts): Promise<void>;
  /** Marks this server's hosts offline. If that cannot be stored now, another server or the next start does it. */
  leave(): Promise<void>;
}

export async function openCluster(options: ClusterOptions): Promise<Cluster> {
  const { database, hosts, devices, inheritance, fingerprint, whereabouts, explain } = options;
  const address = (): ServerAddress => ({ urls: whereabouts().urls, http_port: whereabouts().httpPort });
  const release = (serverIds: string[]): Promise<unknown> =>
    Promise.all([markOffline(hosts, devices, "its server is gone", serverIds), inheritance.finishInterrupted()]);
  const roll = database.shared
    ? await Membership.open(database, { fingerprint, address, release, explain })
    : undefined;
  const peers = roll && new ClusterPeers(roll, hosts, explain);
  const servers = (): ServerAddress[] => [address(), ...(roll?.addresses.slice(1) ?? [])];
  const urls = (): string[] => [...new Set(servers().flatMap((server) => server.urls))];
  let changeFeed: ChangeFeed | undefined;

  async function join(parts: CachingParts): Promise<void> {
    if (roll && peers) {
      await roll.evictPredecessors(await serversInUse(hosts, devices));
      changeFeed = new ChangeFeed(database, cacheSync(roll, peers, parts), explain);
      await changeFeed.start();
      await roll.join().catch(async (error: unknown) => {
        await Promise.all([roll.stop(), changeFeed?.stop()]);
        // If this fails, the other servers evict this one.
        await roll.leave().catch(explain);
        throw error;
      });
    } else await markOffline(hosts, devices, "the server restarted");
    await inheritance.finishInterrupted();
  }

  async function leave(): Promise<void> {
    await Promise.all([roll?.stop(), changeFeed?.stop()]);
    if (!(await database.reachable())) return;
    await markOffline(hosts, devices, "the server stopped", [database.serverId])
      .then(() => roll?.leave())
      .catch(explain);
  }

  return { roll, peers, gate: new FreshnessGate(roll), servers, urls, join, leave };
}
