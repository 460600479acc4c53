import { setTimeout as sleep } from "node:timers/promises";
import type { Collection } from "mongodb";
import type { ServerAddress } from "../../schemas/entities.ts";
import { Problem } from "../../schemas/errors.ts";
import { notifyAll } from "../../system/bugs.ts";
import { type News, REVOCATION_MS, SILENCE_MS } from "../requests/gate.ts";
import type { Database } from "../storage/database.ts";
import type { ForeignChange } from "./feed.ts";

const BEAT_MS = 200;
/** Others' silence is counted in this server's own beats, so no outage and no clock can condemn them. */
const BEATS_UNTIL_QUIET = 8;
const BEATS_UNTIL_DEAD = 50;
const ROLL_CALL_MS = 2000;

interface ServerRecord extends ServerAddress {
  _id: string;
  place: string;
  fingerprint: string;
  beat: number;
  /** A server that can write but not hear, or is stopping, counts as silent: its hosts get no answers from it. */
  serving: boolean;
}

interface Member {
  record: ServerRecord;
  heardAt: number;
  beatsMissed: number;
}

export interface RollOptions {
  fingerprint: string;
  address(): ServerAddress;
  /** Clears up after servers that are gone. They stay on the roll until this has succeeded. */
  bury(serverIds: string[]): Promise<unknown>;
}

/**
 * The servers that share the database. Each rewrites its own record several times a second. When its own write comes
 * back through the change stream, a server knows that it has heard of everything stored before it.
 */
export class Roll implements News {
  /** Every live server's address, this one's first. The list is replaced whenever it differs. */
  addresses: ServerAddress[] = [];
  heardUpTo = -Infinity;
  answers = 0;
  readonly #database: Database;
  readonly #collection: Collection<ServerRecord>;
  readonly #options: RollOptions;
  readonly #members = new Map<string, Member>();
  readonly #beatsSent = new Map<number, number>();
  readonly #listeners: (() => void)[] = [];
  #retired = false;
  #departedAt = -Infinity;
  #burying = false;
  #beating: Promise<void> | undefined;
  #stopped = false;

  static async open(database: Database, options: RollOptions): Promise<Roll> {
    const roll = new Roll(database, await database.collection<ServerRecord>("servers", []), options);
    await roll.#refuseOtherAuthority();
    return roll;
  }

  private constructor(database: Database, collection: Collection<ServerRecord>, options: RollOptions) {
    this.#database = database;
    this.#collection = collection;
    this.#options = options;
  }

  /** Whether this server has heard of everything that was stored up to a moment ago. */
  get current(): boolean {
    return performance.now() - this.heardUpTo < REVOCATION_MS;
  }

  get alone(): boolean {
    return this.#members.size === 0;
  }

  /** The gate refuses nothing while this holds. */
  get #inTouch(): boolean {
    return performance.now() - this.heardUpTo < REVOCATION_MS + SILENCE_MS;
  }

  /** The address of another server, if it has been heard from just now. */
  live(serverId: string | undefined): ServerAddress | undefined {
    const member = this.#members.get(serverId ?? "");
    return member && member.beatsMissed < BEATS_UNTIL_QUIET ? member.record : undefined;
  }

  /** Whether every other server is still there, and none has left lately. If not, their hosts may be on the move. */
  async allPresent(): Promise<boolean> {
    const asked = performance.now();
    const answered = (): boolean => [...this.#members.values()].every(({ heardAt }) => heardAt > asked);
    while (!answered() && performance.now() - asked < ROLL_CALL_MS) await sleep(BEAT_MS / 4, undefined, { ref: false });
    return answered() && this.current && asked - this.#departedAt > ROLL_CALL_MS;
  }

  /** Clears up after this place's earlier runs, and after any of `suspects` that is not on the roll at all. */
  async buryPredecessors(suspects: string[]): Promise<void> {
    const records = await this.#collection.find().toArray();
    const living = records.filter(({ place }) => place !== this.#database.place).map(({ _id }) => _id);
    await this.#bury([...suspects, ...records.map(({ _id }) => _id)].filter((id) => !living.includes(id)));
  }

  async load(): Promise<void> {
    const records = await this.#collection.find({ _id: { $ne: this.#database.serverId } }).toArray();
    this.#members.clear();
    // A gap proves nothing against anyone, so each counts as serving until it has had time to speak.
    for (const record of records) this.#members.set(record._id, { record, heardAt: -Infinity, beatsMissed: 0 });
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
    if (id === this.#database.serverId) {
      if (record) this.#hearOwnBeat(record.beat);
    } else if (!record) {
      if (this.#members.delete(id)) this.#departedAt = performance.now();
    } else if (record.serving) this.#members.set(id, { record, heardAt: performance.now(), beatsMissed: 0 });
    // Nobody waits for a newcomer, but it is buried like any other if it never gets to serve.
    else if (!this.#members.has(id))
      this.#members.set(id, { record, heardAt: Infinity, beatsMissed: BEATS_UNTIL_QUIET });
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
    for (let beat = 0; !this.#stopped; beat++) {
      this.#beatsSent.set(beat, performance.now()).delete(beat - BEATS_UNTIL_DEAD);
      const serving = this.#inTouch && !this.#retired;
      const record = { place, fingerprint: this.#options.fingerprint, ...this.#ownAddress(), beat, serving };
      await Promise.all([
        this.#collection.replaceOne({ _id }, record, { upsert: true }).catch(() => {}),
        sleep(BEAT_MS),
      ]);
    }
  }

  #hearOwnBeat(beat: number): void {
    this.heardUpTo = Math.max(this.heardUpTo, this.#beatsSent.get(beat) ?? -Infinity);
    if (!this.#inTouch || this.#retired) return;
    const dead: string[] = [];
    const addresses = [this.#ownAddress()];
    for (const [id, member] of [...this.#members].sort(([one], [other]) => one.localeCompare(other))) {
      if (++member.beatsMissed > BEATS_UNTIL_DEAD) dead.push(id);
      else if (member.heardAt < Infinity)
        addresses.push({ urls: member.record.urls, http_port: member.record.http_port });
    }
    if (JSON.stringify(addresses) !== JSON.stringify(this.addresses)) {
      this.addresses = addresses;
      notifyAll(this.#listeners);
    }
    if (dead.length === 0 || this.#burying) return;
    this.#burying = true;
    // If it fails, a later beat tries again.
    void this.#bury(dead)
      .catch(() => {})
      .finally(() => {
        this.#burying = false;
      });
  }

  async #bury(serverIds: string[]): Promise<void> {
    if (serverIds.length === 0) return;
    await this.#options.bury(serverIds);
    await this.#collection.deleteMany({ _id: { $in: serverIds } });
  }

  async #refuseOtherAuthority(): Promise<void> {
    const others = { fingerprint: { $ne: this.#options.fingerprint } };
    const before = await this.#collection.find(others).toArray();
    if (before.length === 0) return;
    await sleep(ROLL_CALL_MS);
    const after = await this.#collection.find(others).toArray();
    const alive = after.find(({ _id, beat }) => !before.some((record) => record._id === _id && record.beat === beat));
    if (!alive) return;
    throw new Problem(
      `The server at ${alive.urls[0]} uses this database with another CA, so its hosts would not trust this one. ` +
        "Start with a new data folder that holds only a copy of that server's ca-key.pem.",
    );
  }
}
