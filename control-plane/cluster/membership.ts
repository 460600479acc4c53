import { setTimeout as sleep } from "node:timers/promises";
import { LRUCache } from "lru-cache";
import type { Collection } from "mongodb";
import type { ServerAddress } from "../../schemas/entities/fleet.ts";
import { Problem } from "../../schemas/errors.ts";
import { notifyAll } from "../../system/bugs.ts";
import type { Explain } from "../requests/failures.ts";
import { REVOCATION_MS, type ReplicationProgress, SILENCE_MS } from "../requests/freshness-gate.ts";
import type { Database } from "../storage/database.ts";
import type { Presence } from "../tasks/deadlines.ts";
import type { ForeignChange } from "./change-feed.ts";

const BEAT_MS = 200;
/** Others' silence is counted in this server's own beats, so no outage and no clock can condemn them. */
const BEATS_UNTIL_QUIET = 8;
const BEATS_UNTIL_DEAD = 50;
/** Time enough for any live server to report. */
const REPORT_MS = 2000;
const ABSENCES_KEPT = 1000;

interface ServerRecord extends ServerAddress {
  _id: string;
  place: string;
  fingerprint: string;
  beat: number;
  /** False for a server that is starting, is stopping, or can write but not read its change stream. */
  serving: boolean;
  /** It is holding requests back until its change stream catches up. */
  lagging?: boolean;
}

interface Member {
  /** As it last was while the server served. */
  record: ServerRecord;
  /** Hosts and clients may be relying on one that is `active`. One that is `idle` has not been seen to serve. */
  status: "idle" | "active" | "evicted";
  /** When it last reported that it serves. */
  heardAt: number;
  beatsSinceServing: number;
  beatsSinceWriting: number;
}

function memberFor(record: ServerRecord, heardAt: number): Member {
  const [status, beatsSinceServing] = record.serving
    ? (["active", 0] as const)
    : (["idle", BEATS_UNTIL_QUIET] as const);
  return { record, status, heardAt, beatsSinceServing, beatsSinceWriting: 0 };
}

export interface MembershipOptions {
  fingerprint: string;
  address(): ServerAddress;
  /** Marks the hosts of servers that no longer serve as offline. It is repeated until it succeeds. */
  release(serverIds: string[]): Promise<unknown>;
  explain: Explain;
}

/**
 * The servers that share the database. Each rewrites its own record several times a second. When its own write comes
 * back through the change stream, a server knows that it has heard of everything stored before it.
 *
 * A server that has not served for ten seconds is evicted, once. Its record is removed only when it stops writing too,
 * since it would put the record straight back.
 */
export class Membership implements ReplicationProgress {
  /** Every live server's address, this one's first. The list is replaced whenever it differs. */
  addresses: ServerAddress[] = [];
  heardUpTo = -Infinity;
  answers = 0;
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
    const roll = new Membership(database, await database.collection<ServerRecord>("servers", []), options);
    await roll.#refuseOtherAuthority();
    return roll;
  }

  private constructor(database: Database, collection: Collection<ServerRecord>, options: MembershipOptions) {
    this.#database = database;
    this.#collection = collection;
    this.#options = options;
  }

  /** Whether this server has heard of everything that was stored up to a moment ago. */
  get current(): boolean {
    return performance.now() - this.heardUpTo < REVOCATION_MS;
  }

  /** The gate refuses nothing while this holds. */
  get #inTouch(): boolean {
    return performance.now() - this.heardUpTo < REVOCATION_MS + SILENCE_MS;
  }

  /** The address of another server, if it has been heard from just now. */
  live(serverId: string | undefined): ServerAddress | undefined {
    const member = this.#members.get(serverId ?? "");
    return member && member.beatsSinceServing < BEATS_UNTIL_QUIET ? member.record : undefined;
  }

  /** Of these servers, or of all the others. One that is starting, or has been evicted, is waited for by nobody. */
  presence(serverIds?: string[]): Presence {
    const members = serverIds?.map((id) => this.#members.get(id)) ?? [...this.#members.values()];
    const absences = serverIds?.map((id) => this.#absences.get(id) ?? -Infinity) ?? [this.#lastAbsence];
    return {
      absentAt: Math.max(...absences),
      heardAt: Math.min(...members.map((member) => (member?.status === "active" ? member.heardAt : Infinity))),
    };
  }

  /** Clears up after this place's earlier runs, and after any of `suspects` that is not on the roll at all. */
  async evictPredecessors(suspects: string[]): Promise<void> {
    const records = await this.#collection.find().toArray();
    const living = records.filter(({ place }) => place !== this.#database.place).map(({ _id }) => _id);
    const gone = [...suspects, ...records.map(({ _id }) => _id)].filter((id) => !living.includes(id));
    if (gone.length > 0) await this.#evict(gone, gone);
  }

  async load(): Promise<void> {
    const records = await this.#collection.find({ _id: { $ne: this.#database.serverId } }).toArray();
    const serving = new Set(records.filter((record) => record.serving).map(({ _id }) => _id));
    for (const [id, { status }] of this.#members) if (status === "active" && !serving.has(id)) this.#noteAbsence(id);
    this.#members.clear();
    // A gap proves nothing against anyone, so each gets its full time to report.
    for (const record of records) this.#members.set(record._id, memberFor(record, -Infinity));
  }

  /** Resolves once this server is on the roll and in touch. The feed must be running. After a failure, stop it. */
  async join(): Promise<void> {
    this.#beating = this.#beat();
    for (let waited = 0; !this.#inTouch && waited < BEATS_UNTIL_DEAD * BEAT_MS; waited += 20) await sleep(20);
    // Of two servers that start together, the later one on the roll sees the other now.
    await this.#refuseOtherAuthority();
  }

  hear({ id, document }: ForeignChange): void {
    const record = document as ServerRecord | undefined;
    const member = this.#members.get(id);
    if (id === this.#database.serverId) {
      if (record) this.#hearOwnBeat(record.beat);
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
    const { serverId: _id, place } = this.#database;
    const { fingerprint, explain } = this.#options;
    for (let beat = 0; !this.#stopped; beat++) {
      this.#beatsSent.set(beat, performance.now()).delete(beat - BEATS_UNTIL_DEAD);
      const serving = this.#inTouch && !this.#retired;
      const record = { place, fingerprint, ...this.#ownAddress(), beat, serving, lagging: !this.current };
      await Promise.all([
        this.#collection.replaceOne({ _id }, record, { upsert: true }).catch(explain),
        sleep(BEAT_MS),
      ]);
    }
  }

  #hearOwnBeat(beat: number): void {
    this.heardUpTo = Math.max(this.heardUpTo, this.#beatsSent.get(beat) ?? -Infinity);
    if (!this.#inTouch || this.#retired) return;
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
      .catch(this.#options.explain)
      .finally(() => {
        this.#evicting = false;
      });
  }

  #noteAbsence(serverId: string): void {
    this.#lastAbsence = performance.now();
    this.#absences.set(serverId, this.#lastAbsence);
  }

  /** `silent` are those among them whose records are to go. */
  async #evict(serverIds: string[], silent: string[]): Promise<void> {
    // One that serves again meanwhile is a new member, which this leaves alone.
    const members = serverIds.map((id) => this.#members.get(id));
    await this.#options.release(serverIds);
    for (const member of members) if (member) member.status = "evicted";
    if (silent.length > 0) await this.#collection.deleteMany({ _id: { $in: silent } });
  }

  async #refuseOtherAuthority(): Promise<void> {
    const others = { fingerprint: { $ne: this.#options.fingerprint } };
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
