import type { Collection } from "mongodb";
import type { HostRecord } from "../model/host.ts";
import type { Database } from "../storage/database.ts";
import { reportUnlessOutage } from "../storage/outages.ts";

const SAVE_EVERY_MS = 10_000;
const KEPT_SECONDS = 30 * 86_400;

/** Every host that is online through this server has been heard at this time or later. */
interface HeardRecord {
  _id: string;
  at: Date;
}

/** The times of the hosts that are online through this server, in milliseconds. */
export interface HeardTimes {
  of(hostId: string): number | undefined;
  oldest(): number | undefined;
}

/**
 * When online hosts were last heard. A heartbeat writes nothing, so each server stores one time for all its hosts. That
 * is what other servers know, and what is left after a crash: up to a few heartbeats too early, and never too late.
 */
export class LastHeard {
  readonly #database: Database;
  readonly #collection: Collection<HeardRecord>;
  #times: HeardTimes | undefined;
  #own: Date | undefined;
  #timer: NodeJS.Timeout | undefined;

  static async open(database: Database): Promise<LastHeard> {
    const indexes = [{ key: { at: 1 }, expireAfterSeconds: KEPT_SECONDS }];
    return new LastHeard(database, await database.collection<HeardRecord>("heard", indexes));
  }

  private constructor(database: Database, collection: Collection<HeardRecord>) {
    this.#database = database;
    this.#collection = collection;
  }

  follow(times: HeardTimes): void {
    this.#times = times;
    this.#timer = setInterval(() => void this.#save().catch(reportUnlessOutage), SAVE_EVERY_MS).unref();
  }

  /** Call it before the hosts are disconnected. */
  stop(): void {
    clearInterval(this.#timer);
    this.#measure();
  }

  /** By server id: the time since which all its online hosts have been heard, if that is known. */
  async byServer(): Promise<Map<string, Date>> {
    const found = new Map((await this.#collection.find().toArray()).map(({ _id, at }) => [_id, at]));
    return this.#own ? found.set(this.#database.serverId, this.#own) : found;
  }

  /** The hosts, with `last_seen_at` brought up to date for those that are online. */
  async update(hosts: HostRecord[]): Promise<HostRecord[]> {
    const { serverId } = this.#database;
    const online = hosts.filter(({ state }) => state.presence === "online");
    const elsewhere = online.some(({ server_id }) => server_id !== serverId) ? await this.byServer() : undefined;
    return hosts.map((host) => {
      if (host.state.presence === "offline") return host;
      const at = this.#times?.of(host._id) ?? elsewhere?.get(host.server_id as string)?.getTime() ?? 0;
      return at > (host.last_seen_at?.getTime() ?? 0) ? { ...host, last_seen_at: new Date(at) } : host;
    });
  }

  #measure(): Date | undefined {
    const oldest = this.#times?.oldest();
    if (oldest === undefined || oldest === this.#own?.getTime()) return undefined;
    this.#own = new Date(oldest);
    return this.#own;
  }

  async #save(): Promise<void> {
    const at = this.#measure();
    if (at) await this.#collection.updateOne({ _id: this.#database.serverId }, { $set: { at } }, { upsert: true });
  }
}
