import { LRUCache } from "lru-cache";
import type { HostRecord, HostStore } from "../model/host.ts";
import type { ErrorHandler } from "../requests/error-handler.ts";
import type { Availability, HostAvailability } from "../tasks/deadlines.ts";
import type { Membership } from "./membership.ts";

const HOSTS_TRACKED = 200_000;
const MOVES_KEPT = 4;

interface Location {
  /** Undefined until the host has been read. Until then it may be on any server. */
  serverId: string | undefined;
  revision: number;
  former: { serverId: string; leftAt: number }[];
}

/** Tracks which servers the hosts with leases connect to, so that a deadline waits only for its own host's servers. */
export class HostLocations implements HostAvailability {
  readonly #membership: Membership;
  readonly #findHost: (id: string) => Promise<HostRecord[]>;
  readonly #handleError: ErrorHandler;
  readonly #locations = new LRUCache<string, Location>({ maxSize: HOSTS_TRACKED, sizeCalculation: () => 1 });

  constructor(membership: Membership, hosts: HostStore, handleError: ErrorHandler) {
    this.#membership = membership;
    this.#findHost = hosts.lookupWithoutHistory("_id");
    this.#handleError = handleError;
    hosts.onChange((host) => this.#observe(host));
  }

  get current(): boolean {
    return this.#membership.current;
  }

  track(hostId: string): Location {
    const known = this.#locations.get(hostId);
    if (known) return known;
    const location: Location = { serverId: undefined, revision: 0, former: [] };
    this.#locations.set(hostId, location);
    this.#findHost(hostId).then(
      ([host]) => host && this.#observe(host),
      (error: unknown) => {
        this.#locations.delete(hostId);
        this.#handleError(error);
      },
    );
    return location;
  }

  availability(hostId: string | undefined, since: number): Availability {
    const location = hostId === undefined ? undefined : this.track(hostId);
    if (!location?.serverId) return this.#membership.availability();
    // A host that has just failed over has yet to renew its leases on the new server.
    const left = location.former.filter(({ leftAt }) => leftAt > since).map(({ serverId }) => serverId);
    return this.#membership.availability([location.serverId, ...left]);
  }

  /** Call it when changes to hosts may have been missed. */
  forget(): void {
    this.#locations.clear();
  }

  #observe({ _id, revision, server_id }: HostRecord): void {
    const location = this.#locations.peek(_id);
    if (!location || revision <= location.revision) return;
    const { serverId, former } = location;
    if (serverId && serverId !== server_id)
      location.former = [...former, { serverId, leftAt: performance.now() }].slice(-MOVES_KEPT);
    location.serverId = server_id;
    location.revision = revision;
  }
}
