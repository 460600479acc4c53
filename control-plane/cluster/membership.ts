import { setTimeout as sleep } from "node:timers/promises";
import { LRUCache } from "lru-cache";
import type { Collection } from "mongodb";
import type { ServerAddress } from "../../schemas/entities/fleet.ts";
import { Problem } from "../../schemas/errors.ts";
import { notifyAll } from "../../system/bugs.ts";
import type { Authorities } from "../ca/authorities.ts";
import type { ErrorHandler } from "../requests/error-handler.ts";
import { DATABASE_SILENCE_MS, REVOCATION_MS, type ReplicationProgress } from "../requests/freshness-gate.ts";
import type { Database } from "../storage/database.ts";
import type { Availability } from "../tasks/deadlines.ts";
import type { ForeignChange } from "./change-feed.ts";

const HEARTBEAT_MS = 200;
/** Another server's silence is counted in this one's heartbeats, so no outage or wrong clock can get it evicted. */
const BEATS_UNTIL_QUIET = 8;
const BEATS_UNTIL_DEAD = 50;
/** Time enough for any live server to report. */
const REPORT_MS = 2000;
const ABSENCES_KEPT = 1000;

interface ServerRecord extends ServerAddress {
  _id: string;
  /** The stored name of `Database.installationId`. */
  place: string;
  /** Of the CAs in its data folder. */
  fingerprints: string[];
  beat: number;
  /** False for a server that is starting, is stopping, or can write but not read its change stream. */
  serving: boolean;
  /** It is holding requests back until its change stream catches up. */
  lagging?: boolean;
}

interface Member {
  /** Its last record with `serving` set. */
  record: ServerRecord;
  /** Hosts and clients may be using an `active` server. An `idle` one has not yet been seen to serve. */
  status: "idle" | "active" | "evicted";
  /** When it last reported that it serves. */
  reportedAt: number;
  beatsSinceServing: number;
  beatsSinceWriting: number;
}

function memberFor(record: ServerRecord, reportedAt: number): Member {
  const status = record.serving ? "active" : "idle";
  const beatsSinceServing = record.serving ? 0 : BEATS_UNTIL_QUIET;
  return { record, status, reportedAt, beatsSinceServing, beatsSinceWriting: 0 };
}

export interface MembershipOptions {
  authorities: Pick<Authorities, "saved" | "inForce" | "rotation">;
  address(): ServerAddress;
  /** Marks the hosts of servers that no longer serve as offline. It is repeated until it succeeds. */
  release(serverIds: string[]): Promise<unknown>;
  handleError: ErrorHandler;
}

/**
 * The servers that share the database. Each rewrites its own record several times a second, as a heartbeat (`beat`).
 * When that write comes back through the change stream, the server has received every change stored before it. A server
 * that has not served for ten seconds is evicted, once. Its record is deleted only when it stops writing too, since it
 * would recreate the record at once.
 */
export class Membership implements ReplicationProgress {
  /** Every live server's address, this one's first. The list is replaced whenever it differs. */
  addresses: ServerAddress[] = [];
  caughtUpTo = -Infinity;
  responseCount = 0;
  readonly #database: Database;
  readonly #collection: Collection<ServerRecord>;
  readonly #options: MembershipOptions;
  readonly #members = new Map<string, Member>();
  readonly #beatsSent = new Map<number, number>();
  readonly #listeners: (() => void)[] = [];
  /** When each server was last absent while it was active, and the latest of those times. */
  readonly #absences = new LRUCache<string, number>({ max: ABSENCES_KEPT });
  #lastAbsence = -Infinity;
  #retired = false;
  #evicting = false;
  #beating: Promise<void> | undefined;
  #stopped = false;

  static async open(database: Database, options: MembershipOptions): Promise<Membership> {
    const membership = new Membership(database, await database.collection<ServerRecord>("servers", []), options);
    await membership.#refuseOtherAuthority();
    return membership;
  }

  private constructor(database: Database, collection: Collection<ServerRecord>, options: MembershipOptions) {
    this.#database = database;
    this.#collection = collection;
    this.#options = options;
  }

  /** Whether this server's change stream lags by less than a second. */
  get current(): boolean {
    return performance.now() - this.caughtUpTo < REVOCATION_MS;
  }

  /** While this holds, the FreshnessGate may delay requests but refuses none. */
  get #canServe(): boolean {
    return performance.now() - this.caughtUpTo < REVOCATION_MS + DATABASE_SILENCE_MS;
  }

  /** The address of another server, if its heartbeats are current. */
  live(serverId: string | undefined): ServerAddress | undefined {
    const member = this.#members.get(serverId ?? "");
    return member && member.beatsSinceServing < BEATS_UNTIL_QUIET ? member.record : undefined;
  }

  /** The CAs that each of the other servers has saved, until it is evicted. */
  savedCas(): { url: string; saved: string[] }[] {
    const members = [...this.#members.values()].filter(({ status }) => status !== "evicted");
    return members.map(({ record }) => ({ url: record.urls[0] ?? record._id, saved: record.fingerprints ?? [] }));
  }

  /** Of these servers, or of all others. One that is starting or was evicted does not delay any deadline. */
  availability(serverIds?: string[]): Availability {
    const members = serverIds?.map((id) => this.#members.get(id)) ?? [...this.#members.values()];
    const absences = serverIds?.map((id) => this.#absences.get(id) ?? -Infinity) ?? [this.#lastAbsence];
    return {
      absentAt: Math.max(...absences),
      reportedAt: Math.min(...members.map((member) => (member?.status === "active" ? member.reportedAt : Infinity))),
    };
  }

  /** Evicts this installation's earlier runs, and any of `suspects` that has no record at all. */
  async evictPredecessors(suspects: string[]): Promise<void> {
    const records = await this.#collection.find().toArray();
    const others = records.filter(({ place }) => place !== this.#database.installationId).map(({ _id }) => _id);
    const gone = [...suspects, ...records.map(({ _id }) => _id)].filter((id) => !others.includes(id));
    if (gone.length > 0) await this.#evict(gone, gone);
  }

  async load(): Promise<void> {
    const records = await this.#collection.find({ _id: { $ne: this.#database.serverId } }).toArray();
    const serving = new Set(records.filter((record) => record.serving).map(({ _id }) => _id));
    for (const [id, { status }] of this.#members) if (status === "active" && !serving.has(id)) this.#noteAbsence(id);
    this.#members.clear();
    // A gap in the change stream says nothing about the others, so each one's timeout starts again.
    for (const record of records) this.#members.set(record._id, memberFor(record, -Infinity));
  }

  /** Resolves once this server is registered and caught up. Start the ChangeFeed first. On failure, call `stop`. */
  async join(): Promise<void> {
    this.#beating = this.#beat();
    for (let waited = 0; !this.#canServe && waited < BEATS_UNTIL_DEAD * HEARTBEAT_MS; waited += 20) await sleep(20);
    // Of two servers that start together, the one that registered later sees the other now.
    await this.#refuseOtherAuthority();
  }

  applyChange({ id, document }: ForeignChange): void {
    const record = document as ServerRecord | undefined;
    const member = this.#members.get(id);
    if (id === this.#database.serverId) {
      if (record) this.#onOwnHeartbeat(record.beat);
    } else if (!record) {
      if (member?.status === "active") this.#noteAbsence(id);
      this.#members.delete(id);
    } else if (member && !record.serving) {
      if (member.status === "active") this.#noteAbsence(id);
      member.beatsSinceWriting = 0;
    } else {
      if (record.serving && record.lagging) this.#noteAbsence(id);
      this.#members.set(id, memberFor(record, performance.now()));
    }
  }

  onAddresses(listener: () => void): void {
    this.#listeners.push(listener);
  }

  /** Tells the others that this server's hosts are about to move. */
  retire(): void {
    this.#retired = true;
  }

  async stop(): Promise<void> {
    this.#stopped = true;
    await this.#beating;
  }

  /** Call it once this server's hosts have been marked offline. */
  async leave(): Promise<void> {
    await this.#collection.deleteOne({ _id: this.#database.serverId });
  }

  #ownAddress(): ServerAddress {
    const { urls, http_port } = this.#options.address();
    // Until the server listens, a port that the system is to choose reads 0.
    return { urls: urls.filter((url) => !url.endsWith(":0")), http_port };
  }

  async #beat(): Promise<void> {
    const { serverId: _id, installationId: place } = this.#database;
    const { authorities, handleError } = this.#options;
    for (let beat = 0; !this.#stopped; beat++) {
      this.#beatsSent.set(beat, performance.now()).delete(beat - BEATS_UNTIL_DEAD);
      const serving = this.#canServe && !this.#retired;
      const record = {
        place,
        fingerprints: authorities.saved,
        ...this.#ownAddress(),
        beat,
        serving,
        lagging: !this.current,
      };
      await Promise.all([
        this.#collection.replaceOne({ _id }, record, { upsert: true }).catch(handleError),
        sleep(HEARTBEAT_MS),
      ]);
    }
  }

  #onOwnHeartbeat(beat: number): void {
    this.caughtUpTo = Math.max(this.caughtUpTo, this.#beatsSent.get(beat) ?? -Infinity);
    if (!this.#canServe || this.#retired) return;
    const failed: string[] = [];
    const silent: string[] = [];
    const addresses = [this.#ownAddress()];
    for (const [id, member] of [...this.#members].sort(([one], [other]) => one.localeCompare(other))) {
      const { record, status } = member;
      const active = status === "active";
      if (++member.beatsSinceServing >= BEATS_UNTIL_QUIET && active) this.#noteAbsence(id);
      if (++member.beatsSinceWriting > BEATS_UNTIL_DEAD) silent.push(id);
      if (member.beatsSinceServing <= BEATS_UNTIL_DEAD) {
        if (active) addresses.push({ urls: record.urls, http_port: record.http_port });
      } else if (status !== "evicted" || silent.includes(id)) failed.push(id);
    }
    if (JSON.stringify(addresses) !== JSON.stringify(this.addresses)) {
      this.addresses = addresses;
      notifyAll(this.#listeners);
    }
    if (failed.length === 0 || this.#evicting) return;
    this.#evicting = true;
    // If it fails, a later beat tries again.
    void this.#evict(failed, silent)
      .catch(this.#options.handleError)
      .finally(() => {
        this.#evicting = false;
      });
  }

  #noteAbsence(serverId: string): void {
    this.#lastAbsence = performance.now();
    this.#absences.set(serverId, this.#lastAbsence);
  }

  /** The records of `silent`, a subset of `serverIds`, are deleted too. */
  async #evict(serverIds: string[], silent: string[]): Promise<void> {
    // One that serves again meanwhile is a new member, which this leaves alone.
    const members = serverIds.map((id) => this.#members.get(id));
    await this.#options.release(serverIds);
    for (const member of members) if (member) member.status = "evicted";
    if (silent.length > 0) await this.#collection.deleteMany({ _id: { $in: silent } });
  }

  async #refuseOtherAuthority(): Promise<void> {
    const { inForce, rotation } = this.#options.authorities;
    // A server that has not caught up with the latest rotation is still one of this fleet.
    const known = [...inForce.map(({ fingerprint }) => fingerprint), ...(rotation ? [rotation._id] : [])];
    const others = { fingerprints: { $nin: known }, _id: { $ne: this.#database.serverId } };
    const before = await this.#collection.find(others).toArray();
    if (before.length === 0) return;
    await sleep(REPORT_MS);
    const after = await this.#collection.find(others).toArray();
    const alive = after.find(({ _id, beat }) => !before.some((record) => record._id === _id && record.beat === beat));
    if (!alive) return;
    throw new Problem(
      `The server at ${alive.urls[0]} uses this database with another CA, so its hosts would not trust this one. ` +
        "Start with a new data folder that holds only a copy of that server's ca-key.pem.",
    );
  }
}
