import { LRUCache } from "lru-cache";
import type { HostRecord, HostStore } from "../model/host.ts";
import type { Explain } from "../requests/failures.ts";
import type { Peers, Presence } from "../tasks/deadlines.ts";
import type { Membership } from "./membership.ts";

const HOSTS_TRACKED = 200_000;
const MOVES_KEPT = 4;

interface Location {
  /** Undefined until the host has been read. Until then it may be on any server. */
  serverId: string | undefined;
  revision: number;
  former: { serverId: string; leftAt: number }[];
}

/** Tells deadlines whether a host's own servers have been absent. It remembers where the hosts with leases connect. */
export class ClusterPeers implements Peers {
  readonly #roll: Membership;
  readonly #findHost: (id: string) => Promise<HostRecord[]>;
  readonly #explain: Explain;
  readonly #locations = new LRUCache<string, Location>({ maxSize: HOSTS_TRACKED, sizeCalculation: () => 1 });

  constructor(roll: Membership, hosts: HostStore, explain: Explain) {
    this.#roll = roll;
    this.#findHost = hosts.lookupWithoutHistory("_id");
    this.#explain = explain;
    hosts.onChange((host) => this.#follow(host));
  }

  get current(): boolean {
    return this.#roll.current;
  }

  track(hostId: string): Location {
    const known = this.#locations.get(hostId);
    if (known) return known;
    const location: Location = { serverId: undefined, revision: 0, former: [] };
    this.#locations.set(hostId, location);
    this.#findHost(hostId).then(
      ([host]) => host && this.#follow(host),
      (error: unknown) => {
        this.#locations.delete(hostId);
        this.#explain(error);
      },
    );
    return location;
  }

  presence(hostId: string | undefined, since: number): Presence {
    const location = hostId === undefined ? undefined : this.track(hostId);
    if (!location?.serverId) return this.#roll.presence();
    // A host that has just fled a server has yet to renew its leases on the next.
    const left = location.former.filter(({ leftAt }) => leftAt > since).map(({ serverId }) => serverId);
    return this.#roll.presence([location.serverId, ...left]);
  }

  /** Call it when changes to hosts may have been missed. */
  forget(): void {
    this.#locations.clear();
  }

  #follow({ _id, revision, server_id }: HostRecord): void {
    const location = this.#locations.peek(_id);
    if (!location || revision <= location.revision) return;
    const { serverId, former } = location;
    if (serverId && serverId !== server_id)
      location.former = [...former, { serverId, leftAt: performance.now() }].slice(-MOVES_KEPT);
    location.serverId = server_id;
    location.revision = revision;
  }
}
